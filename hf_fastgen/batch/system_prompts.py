"""Computes a long system prompt once, without making an answer depend on other requests.

In half precision, a prompt's bits depend on where it is split into passes. A `PrefixCache` splits it where it parts
from whatever came before. Here it is split after its own system prompt, whether or not another request has the same.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hf_fastgen.api.plugin import install
from hf_fastgen.protocol.requests import Ids
from hf_fastgen.runtime.cache.prefix_cache import MISS, Hit, PrefixCache

_ANY_SIZE = 2**62  # the caller bounds the tokens


class SystemPrompts(PrefixCache):
    """Serves the prompts that it was last given, each from its own system prompt. It learns nothing from a call."""

    def __init__(self, model: Any) -> None:
        super().__init__(_ANY_SIZE)
        self._model = model
        self._caches: dict[Ids, PrefixCache] = {}  # one for each, since a common cache would share their first tokens
        self._hits: dict[Ids, Hit] = {}
        self._prefixes: dict[Ids, Ids] = {}  # each whole prompt's system prompt

    def serve(self, prefixes: dict[Ids, Ids]) -> None:
        """Computes the system prompts that are new, and drops the others. `prefixes` has that of each whole prompt."""
        wanted = set(prefixes.values())
        self._prefixes = prefixes
        self._caches = {prefix: cache for prefix, cache in self._caches.items() if prefix in wanted}
        self._hits = {prefix: hit for prefix, hit in self._hits.items() if prefix in wanted}
        for prefix in wanted - self._caches.keys():
            self._caches[prefix] = self._computed(prefix)

    def _computed(self, prefix: Ids) -> PrefixCache:
        cache = PrefixCache(_ANY_SIZE)
        ids = torch.tensor([prefix], device=self._model.device)
        options = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_new_tokens": 1}
        with install(prefix_cache=cache, speculate=False):
            self._model.generate(ids, attention_mask=torch.ones_like(ids), stop_strings=None, **options)
        return cache

    def _look_up(
        self, modules: list[torch.nn.Module], prompts: list[np.ndarray], is_recurrent: bool
    ) -> tuple[Callable, list[Hit]]:
        prefixes = [self._prefixes.get(tuple(prompt.tolist()), ()) for prompt in prompts]
        for prefix in set(filter(None, prefixes)) - self._hits.keys():
            # A look-up reads all weights, so its hit is kept. It ignores a prompt's last token, so one is added.
            _, hits = self._caches[prefix]._look_up(modules, [np.array([*prefix, 0])], is_recurrent)
            self._hits[prefix] = hits[0]
        return lambda *_: None, [self._hits.get(prefix, MISS) for prefix in prefixes]
