"""What each model type's code was found to bear. `python -m tests.sweep --write` measures it."""

import functools
from pathlib import Path

from hf_fastgen.utils import compat

ROWS = "rows"  # all of a row's state is in the cache, which can select rows. Asked of unusual caches and of encoders
POOLED = "pooled"  # it reaches keys and values through the cache's `update` alone
POOL_ATTENTION = "pool-attention"  # it hands both straight to `sdpa`, under no mask but padding and a window
DIRECT = "direct"  # `forward` takes any number of tokens after a cache, with a mask and positions alone
UNPADDED = "unpadded"  # padding changes no answer: at the left of a prompt, or at the right of an encoder's input
REPLAY = "replay"  # a step can be recorded, and its replay has the same bits
TRAITS = (ROWS, POOLED, POOL_ATTENTION, DIRECT, UNPADDED, REPLAY)
TABLE = Path(__file__).with_name("tested.json")  # transformers version, traits, model classes


@functools.cache
def _traits_of(name: str) -> frozenset[str]:
    found = (
        {trait for traits, names in table.items() if name in names for trait in traits.split()}
        for table in compat.nearest_tables(TABLE)
    )
    return frozenset(set.intersection(*found))


def traits_of(model: object) -> frozenset[str]:
    """A subclass has its base's. Whether it adds code of its own is checked elsewhere."""
    bases = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    return _traits_of(next(bases, object).__name__)
