"""In half precision, a product's rounding depends on its shape, and it is coarse enough to change answers."""

from typing import Any

import torch
from transformers import GenerationConfig

from hf_fastgen.kernels import matmul
from hf_fastgen.planning.call import Call


def half_precision_of(model: Any) -> str | None:
    """The name of the type that the model computes in, if it is narrower than float32."""
    if not isinstance(getattr(model, "dtype", None), torch.dtype):
        return None
    device_type = model.device.type
    is_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if is_autocast else model.dtype
    return str(dtype).removeprefix("torch.") if dtype.itemsize < 4 else None


def keeps_bits(call: Call, config: GenerationConfig) -> bool:
    """Whether stock would run this call one row at a time in half precision, and no other rounding is allowed."""
    if call.speed_option("exact") is False or not half_precision_of(call.model):
        return False
    if (config.num_beams or 1) > 1 or (config.num_return_sequences or 1) > 1:
        return False
    names = "inputs", "input_ids", call.model.main_input_name, "inputs_embeds", "attention_mask"
    rows = next((len(call.arguments[name]) for name in names if torch.is_tensor(call.arguments.get(name))), 1)
    return rows == 1 or bool(call.mode.prompts and call.mode.prompts.are_separate)


def rowwise_fallback(call: Call, against_replay: str | None) -> str | None:
    """Against giving several tokens one pass in which each has the bits that it has alone."""
    if call.model.device.type != "cpu":
        return "a wider pass rounds differently in half precision on this device"
    if reason := call.paths.get("fast_matmul") or against_replay:
        return f"in half precision a wider pass keeps stock's bits only with `fast_matmul` and `replay`, and {reason}"
    return None


def products_fallback(call: Call, config: GenerationConfig) -> tuple[str | None, bool]:
    """The reason against `fast_matmul`, and whether it closes that for all layers."""
    level, is_asked = call.settings.level, call.settings.options.get("fast_matmul")
    if level is not True and not is_asked:
        return f"`fastgen` is {level!r}", True
    if reason := matmul.fallback_reason(call.model, call.speed_option("fast_matmul")) or call.foreign_code:
        return reason, True
    return (matmul.other_bits(module for _, module in call.modules) if keeps_bits(call, config) else None), False
