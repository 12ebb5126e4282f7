"""The reasons against moving the entries of the caller's own cache into ours for the time of a call."""

from typing import Any

from transformers import DynamicCache

from hf_fastgen.planning.call import Call
from hf_fastgen.runtime.cache.layers import POOLED_KINDS
from hf_fastgen.utils import compat
from hf_fastgen.utils.reason import Reason

USE_PREFIX_CACHE = "Pass no cache. `prefix_cache=`, or `--prefix-cache 2GiB` on the command line, reuses earlier turns."
HAS_OWN_CACHE = Reason("the caller supplied the cache", USE_PREFIX_CACHE)


def why_not_take_over(call: Call, rows: int) -> Reason | None:
    why = _why_not_this_call(call, rows) or _why_not_this_cache(call, call.inputs[0].shape[1])
    return None if why is None else Reason(f"{HAS_OWN_CACHE}, and {why}", USE_PREFIX_CACHE)


def _why_not_this_call(call: Call, rows: int) -> str | None:
    if call.model.config.is_encoder_decoder:
        return "the model has an encoder"
    if rows > 1:
        return "the call has several rows"
    mask = call.arguments.get("attention_mask")
    has_ids = bool(call.inputs) and call.arguments.get("inputs_embeds") is None
    if not has_ids or (mask is not None and (mask.shape != call.inputs[0].shape or not mask.all())):
        return "the prompt is not the whole text as token ids, without padding"
    callbacks = [item for name in ("logits_processor", "stopping_criteria") for item in call.arguments.get(name) or ()]
    packages = {type(item).__module__.partition(".")[0] for item in callbacks}
    if packages - {"transformers", "hf_fastgen"} or call.arguments.get("prefix_allowed_tokens_fn"):
        return "the caller's code may read it between two steps"
    return None


def _why_not_this_cache(call: Call, prompt_length: int) -> str | None:
    cache: Any = call.arguments.get(compat.CACHE)
    if type(cache) is not DynamicCache or cache.offloading:
        return "it is no plain `DynamicCache`"
    usual = _layout(DynamicCache(config=call.facts.text_config))
    # One that was made without a config adds its layers as they are written, and none of them has a window.
    found = _layout(cache) or [(kind, None) for kind, _ in usual]
    if found != usual or not all(kind in POOLED_KINDS for kind, _ in usual):
        return "its layers are not the model's usual ones for keys and values"
    length = cache.get_seq_length()
    if not all(_holds(layer, length) for layer in cache.layers):
        return "its layers hold different numbers of tokens"
    return "it holds the whole prompt" if length >= prompt_length else None


def _holds(layer: Any, length: int) -> bool:
    """Whether the layer has what `length` tokens leave in it, and has not been pruned."""
    held = layer.keys.shape[2] if layer.keys is not None and layer.keys.numel() else 0
    expected = min(length, layer.sliding_window - 1) if layer.is_sliding else length
    return (layer.get_seq_length(), held) == (length, expected)


def _layout(cache: DynamicCache) -> list[tuple[type, int | None]]:
    return [(type(layer), getattr(layer, "sliding_window", None)) for layer in cache.layers]
