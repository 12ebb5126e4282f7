"""In half precision, a product's rounding depends on its shape, and it is coarse enough to change answers."""

from typing import Any

import torch
from transformers import GenerationConfig

from hf_fastgen.kernels import matmul
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.fallbacks import level_fallback
from hf_fastgen.planning.known_code import Modules, modules_of
from hf_fastgen.planning.quantization import narrower_type
from hf_fastgen.utils.reason import ALLOW_ROUNDING, Reason


def half_precision_of(model: Any, modules: Modules | None = None) -> str | None:
    """The name of the type that the model computes in, if it is narrower than float32."""
    if not isinstance(getattr(model, "dtype", None), torch.dtype):
        return None
    device_type = model.device.type
    is_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if is_autocast else model.dtype
    if dtype.itemsize >= 4:
        dtype = narrower_type(module for _, module in modules or modules_of(model)) or dtype
    return str(dtype).removeprefix("torch.") if dtype.itemsize < 4 else None


def may_round(call: Call) -> bool:
    """Whether passes of other shapes than stock's are allowed."""
    return call.speed_option("exact") is False or not half_precision_of(call.model, call.modules)


def keeps_bits(call: Call, config: GenerationConfig) -> bool:
    """Whether stock would run this call one row at a time in half precision, and no other rounding is allowed."""
    if may_round(call):
        return False
    if (config.num_beams or 1) > 1 or (config.num_return_sequences or 1) > 1:
        return False
    has_one_row = not call.inputs or len(call.inputs[0]) == 1
    return has_one_row or bool(call.mode.prompts and call.mode.prompts.are_separate)


def rowwise_fallback(call: Call, against_replay: Reason | None) -> Reason | None:
    """Against giving several tokens one pass in which each has the bits that it has alone."""
    if call.model.device.type != "cpu":
        return Reason("a wider pass rounds differently in half precision on this device", ALLOW_ROUNDING)
    if reason := call.paths.get("fast_matmul") or against_replay:
        need = "in half precision a wider pass keeps stock's bits only with `fast_matmul` and `replay`"
        return Reason(f"{need}, and {reason}", reason.advice or ALLOW_ROUNDING)
    return None


def products_fallback(call: Call, config: GenerationConfig) -> tuple[Reason | None, bool]:
    """The reason against `fast_matmul`, and whether it closes that for all layers."""
    if call.settings.level is not True and not call.settings.options.get("fast_matmul"):
        return level_fallback(call.settings), True
    if reason := matmul.fallback_reason(call.model, call.speed_option("fast_matmul")) or call.foreign_code:
        return reason, True
    if keeps_bits(call, config):
        return matmul.other_bits(module for _, module in call.modules), False
    return None, False
