"""What a model's keys and values depend on, besides its tokens. A kept entry serves only while that is the same."""

from collections.abc import Hashable
from typing import Any

import torch

from hf_fastgen.utils.device import is_host

_SAMPLES = 16
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN = {bool, int, float, str}
_MODULE_STATE = frozenset(vars(torch.nn.Module()))


def _tensors(modules: list[torch.nn.Module]) -> list[torch.Tensor]:
    tensors = (tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values()))
    return list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())


def _bits(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    readable = (tensor for tensor in tensors if not tensor.is_meta and tensor.numel())
    return [tensor.detach().reshape(-1).view(_INTEGERS[tensor.element_size()]) for tensor in readable]


def _read(parts: list[torch.Tensor]) -> bytes:
    kinds: dict[tuple, list[torch.Tensor]] = {}
    for part in parts:
        kinds.setdefault((part.device, part.dtype), []).append(part)
    return b"".join(torch.cat(same).cpu().numpy().tobytes() for same in kinds.values())


def of_weights(modules: list[torch.nn.Module]) -> Hashable:
    """Cheap. An edit through `.data` moves no version, so it also holds a few values of each tensor."""
    tensors = _tensors(modules)
    marks = tuple(
        (tensor.dtype, tensor.device, None if tensor.is_meta or tensor.is_inference() else tensor._version)
        for tensor in tensors
    )
    return marks, _read([bits[:: len(bits) // _SAMPLES | 1] for bits in _bits(tensors)])


def checksum(modules: list[torch.nn.Module]) -> Hashable:
    """Changes with any one value. Integers add exactly, in any order."""
    # A CPU is quickest where sums wrap around in the type of their terms.
    kinds = ((bits, bits.dtype if is_host(bits.device) else torch.int32) for bits in _bits(_tensors(modules)))
    return _read([bits.sum(0, keepdim=True, dtype=dtype) for bits, dtype in kinds])


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return type(value) in _PLAIN


def of_settings(modules: list[torch.nn.Module]) -> Hashable:
    """Autocast, and plain attributes such as a PEFT layer's active adapters and scaling."""
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    settings: list[object] = [
        (torch.is_autocast_enabled(on), torch.get_autocast_dtype(on)) for on in ("cpu", "cuda", "mps")
    ]
    for owner in (*modules, *configs.values()):
        state = getattr(owner, "__dict__", {})
        settings += [
            type(owner).__name__,
            *(state[name] for name in sorted(state.keys() - _MODULE_STATE) if _is_plain(state[name])),
        ]
    return hash(repr(settings))
