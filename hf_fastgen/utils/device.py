"""Which code path a device takes."""

from typing import Any

import torch

# Devices on which reading a tensor's values stalls nothing. Tests empty this to run the accelerators' paths on a CPU.
HOST_TYPES = {"cpu"}
LATE_TYPES = {"mps"}  # tests add "cpu"
CONTIGUOUS_TYPES = {"mps"}  # likewise


def is_host(device: torch.device) -> bool:
    """Whether shortcuts that depend on a tensor's values are allowed: on this device, and outside a compiled graph."""
    return device.type in HOST_TYPES and not torch.compiler.is_compiling()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The type that autocast computes in on this device, if it is on in this thread."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def is_read_late(device: torch.device, is_compiled: bool) -> bool:
    """Whether the host runs so far ahead of the device that it should not wait for a step before it queues the next."""
    return device.type in LATE_TYPES or (is_compiled and device.type == "cuda")


def needs_contiguous_attention(device: torch.device) -> bool:
    """mps's attention gives wrong values for transposed inputs, on torch 2.8 to 2.11."""
    return device.type in CONTIGUOUS_TYPES


def has_kernel(op: Any, dispatch_key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), dispatch_key)


def has_own_kernel(op: Any, device: torch.device) -> bool:
    """Whether the device's backend has a kernel for an op of `torch.ops`, which comes before torch's general one."""
    return has_kernel(op, torch._C._dispatch_key_for_device(device.type))


class LateRead:
    """Starts a copy to the host. `wait` waits for that copy, and for no work that was queued after it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._source, self._copy = tensor, tensor.to("cpu", non_blocking=True)
        self._event = torch.get_device_module(tensor.device).Event()
        self._event.record(*([torch.cuda.current_stream(tensor.device)] if tensor.is_cuda else []))

    def wait(self) -> torch.Tensor:
        self._event.synchronize()
        return self._copy


def read_together(tensors: list[torch.Tensor]) -> list[Any]:
    """The `tolist()` of each, in one transfer from the device."""
    remote = [tensor for tensor in tensors if not is_host(tensor.device)] if len(tensors) > 1 else []
    copies: dict[int, torch.Tensor] = {}
    if len(remote) > 1:
        joined = torch.cat([tensor.flatten() for tensor in remote]).cpu()
        parts = joined.split([tensor.numel() for tensor in remote])
        copies = {id(one): part.view(one.shape).to(one.dtype) for one, part in zip(remote, parts, strict=True)}
    return [copies.get(id(tensor), tensor).tolist() for tensor in tensors]
