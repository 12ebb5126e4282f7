"""Layers that make one row's answer depend on the others in its batch."""

import torch

from hf_fastgen.utils.reason import Reason


def coupling_of(module: torch.nn.Module) -> Reason | None:
    """How this module, without its children, couples rows."""
    rope_type = str(vars(module).get("rope_type", ""))
    if "dynamic" in rope_type or "longrope" in rope_type:
        return Reason("RoPE depends on the longest row, so rows influence each other")
    if "quantized.dynamic" in type(module).__module__:
        return Reason("`torch.ao` quantizes activations by their range, so rows influence each other")
    return None
