"""What each model type's code was found to bear. `python -m tests.sweep --write` measures it."""

import functools
from pathlib import Path
from typing import Any

from hf_fastgen.utils import compat

ROWS = "rows"  # all of a row's state is in the cache, which can select rows. Asked of unusual caches and of encoders
POOLED = "pooled"  # it reaches keys and values through the cache's `update` alone
POOL_ATTENTION = "pool-attention"  # it hands both straight to `sdpa`, under no mask but padding and a window
DIRECT = "direct"  # `forward` takes any number of tokens after a cache, with a mask and positions alone
UNPADDED = "unpadded"  # padding changes no answer: at the left of a prompt, or at the right of an encoder's input
REPLAY = "replay"  # a step can be recorded, and its replay has the same bits
TRAITS = (ROWS, POOLED, POOL_ATTENTION, DIRECT, UNPADDED, REPLAY)
TABLE = Path(__file__).with_name("tested.json")  # transformers version, traits, model classes
# The sweep has no images, so tests/engine/test_media.py runs each of these.
IMAGE_DECODERS = {"TrOCRForCausalLM", "GPT2LMHeadModel", "MBartForCausalLM"}  # behind an image's encoder
# After a first pass with images, their steps need only tokens, a mask and positions.
LIKE_TEXT = {f"{name}ForConditionalGeneration" for name in ("Llava", "Idefics3", "SmolVLM", "Gemma3", "Qwen3VL")}


@functools.cache
def _traits_of(name: str) -> frozenset[str]:
    found = (
        {trait for traits, names in table.items() if name in names for trait in traits.split()}
        for table in compat.nearest_tables(TABLE)
    )
    return frozenset(set.intersection(*found))


def _stock_name(model: object) -> str:
    """A subclass goes by its base. Whether it adds code of its own is checked elsewhere."""
    bases = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    return next(bases, object).__name__


def traits_of(model: Any) -> frozenset[str]:
    if _stock_name(model) == "VisionEncoderDecoderModel" and _stock_name(model.decoder) in IMAGE_DECODERS:
        return traits_of(model.decoder) - {POOL_ATTENTION, UNPADDED}
    return _traits_of(_stock_name(model))


def decodes_like_text(model: object) -> bool:
    return _stock_name(model) in LIKE_TEXT
