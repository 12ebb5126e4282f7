"""In half precision, a product's rounding depends on its shape, and it is coarse enough to change answers."""

from typing import Any

import torch


def half_precision_of(model: Any) -> str | None:
    """The name of the type that the model computes in, if it is narrower than float32."""
    if not isinstance(getattr(model, "dtype", None), torch.dtype):
        return None
    device_type = model.device.type
    is_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if is_autocast else model.dtype
    return str(dtype).removeprefix("torch.") if dtype.itemsize < 4 else None
