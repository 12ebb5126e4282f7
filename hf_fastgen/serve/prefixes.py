"""`CallersCache`: one request's view of the server's prefix cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hf_fastgen.runtime.cache.prefix_cache import Hit, PrefixCache
from hf_fastgen.serve.ticket import Ticket


class CallersCache(PrefixCache):
    """It finds only what the same caller has stored. It reads no weights, since nothing changes a server's."""

    def __init__(self, shared: PrefixCache, ticket: Ticket) -> None:
        super().__init__(shared.size)
        self._shared, self._ticket = shared, ticket
        self._question: tuple | None = None  # of its look-up
        self._seen = 0  # the tokens that matched then

    def tokens_gained(self) -> int:
        """How many more of the prompt's tokens a look-up would match now."""
        return 0 if self._question is None else self._ask(*self._question)[1][0].seen - self._seen

    def _ask(self, model: Any, prompts: list[np.ndarray], is_recurrent: bool) -> tuple[Callable, list[Hit]]:
        found = self._shared._find(model, None, self._ticket.caller, prompts, is_recurrent)
        self._shared._unclaim()  # the worker alone computes prompts, so nobody need wait for one
        return found

    def _look_up(
        self, modules: list[torch.nn.Module], prompts: list[np.ndarray], is_recurrent: bool
    ) -> tuple[Callable, list[Hit]]:
        self._question = modules[0], prompts, is_recurrent
        store, hits = self._ask(*self._question)
        self._seen = hits[0].seen

        def store_or_stop(*entries: Any) -> None:
            """Follows each pass over a long prompt, between which the scheduler cannot cancel a job."""
            store(*entries)
            if self._ticket.is_closed:
                raise ConnectionAbortedError

        return store_or_stop, hits
