"""Tells the objects of quantization libraries from others, without importing a library."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

TORCHAO = "torchao"
BITSANDBYTES = "bitsandbytes"
QUANTO = "optimum-quanto"
HQQ = "HQQ"
COMPRESSED = "compressed-tensors"
_BY_PACKAGE = {
    "torchao": TORCHAO,
    "bitsandbytes": BITSANDBYTES,
    "optimum.quanto": QUANTO,
    "hqq": HQQ,
    "compressed_tensors": COMPRESSED,
    "transformers.integrations.compressed_tensors": COMPRESSED,
}


@functools.lru_cache(1024)
def library_named(module_name: str) -> str | None:
    """The quantization library that a Python module belongs to."""
    for package, library in _BY_PACKAGE.items():
        if f"{module_name}.".startswith(f"{package}."):
            return library
    return None


def library_of(value: object) -> str | None:
    return library_named(type(value).__module__)


def parameters_of(module: torch.nn.Module) -> Iterable[torch.Tensor | None]:
    """The module's own parameters, unmoved. compressed-tensors would copy each to its device when it is read."""
    return getattr(module._parameters, "offloaded_values", module._parameters).values()


def quantizer_of(layer: torch.nn.Module) -> str | None:
    """The library whose code computes this layer's product."""
    return library_of(layer) or next(filter(None, map(library_of, parameters_of(layer))), None)


def is_wrapper(kind: type) -> bool:
    """Whether such a tensor only poses as a float tensor, and runs each op on the quantized ones that it holds."""
    dispatch = getattr(kind, "__torch_dispatch__", torch.Tensor.__torch_dispatch__)
    return dispatch is not torch.Tensor.__torch_dispatch__ and library_named(kind.__module__) is not None


def state_of(value: object) -> dict[str, Any] | None:
    """The attributes of a library's tensor or record, where it keeps scales and packed values."""
    return getattr(value, "__dict__", None) if library_of(value) and not isinstance(value, torch.nn.Module) else None


def stored_tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """The parameters and buffers, with the tensors that hold a quantized weight's values and scales."""
    return _tensors_in(vars(module).values() if library_of(module) else (module._parameters, module._buffers))


def _tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor) and not is_wrapper(type(value)):
            yield value
        if type(value) is torch.nn.Parameter:
            continue
        inner = value if isinstance(value, dict) else state_of(value)
        if inner:
            yield from _tensors_in(inner.values())
