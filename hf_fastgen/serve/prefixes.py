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

    def _look_up(
        self, modules: list[torch.nn.Module], prompts: list[np.ndarray], is_recurrent: bool
    ) -> tuple[Callable, list[Hit]]:
        store, hits = self._shared._find(modules[0], None, self._ticket.caller, prompts, is_recurrent)
        self._shared._unclaim()  # another thread computes the prompt

        def store_or_stop(*entries: Any) -> None:
            """Follows each pass over a long prompt, between which the scheduler cannot cancel a job."""
            store(*entries)
            if self._ticket.is_closed:
                raise ConnectionAbortedError

        return store_or_stop, hits
