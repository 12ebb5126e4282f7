"""The records that tell a runner how to feed the model. The planner fills them in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_fastgen.runtime.cache.prefix_cache import Hit
from hf_fastgen.utils.adapters import NO_ADAPTERS, RowAdapters


@dataclass(frozen=True)
class Node:
    """Tokens that some prompts have in common, after all that comes before them."""

    prompts: list[int]
    start: int
    end: int


@dataclass(frozen=True)
class Prefill:
    """The passes over a call's prompts."""

    prompts: list[np.ndarray]  # the distinct ones, without padding
    passes: list[list[Node]]  # each node comes after its parent
    hits: list[Hit]  # of a `PrefixCache`, or empty
    adapters: RowAdapters = NO_ADAPTERS  # of the prompts
    store: Callable | None = None  # puts keys and values into that `PrefixCache`

    @property
    def tokens(self) -> int:
        return sum(len(nodes) * max(node.end - node.start for node in nodes) for nodes in self.passes)

    @property
    def shares_prefix(self) -> bool:
        return any(len(node.prompts) > 1 for nodes in self.passes for node in nodes)


@dataclass(frozen=True)
class Feeding:
    max_new_tokens: int
    selects_rows: bool  # the model may be fed other rows than stock feeds it
    prompt_of_row: list[int]  # the number of each row's distinct prompt
    adapters: RowAdapters  # each pass has to name its rows to them
    ids: np.ndarray | None  # [distinct prompts, length], unless they are embeddings
    mask: np.ndarray | None  # [distinct prompts, length] for a `SharedCache`. Without one, the cache stays stock's
    attends_pools: bool  # rows may attend over a pool of that cache, under our mask
    is_direct: bool  # we make the model's inputs, and not `prepare_inputs_for_generation`
    is_ragged: bool  # rows may be of different lengths
    prefill: Prefill | None  # without one, the distinct prompts go through stock's first pass
    media: dict[str, Any]  # the images and audio of the distinct prompts
    wants_prompt_logprobs: bool
    has_custom_cache: bool


@dataclass
class Tally:
    """The tokens that have gone through the decoder, and those that stock would have fed it."""

    fed: int = 0
    stock: int = 0
