"""What a model's keys and values depend on, besides its tokens. A kept entry serves only while that is the same."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from hf_fastgen.utils.identity import identity_of
from hf_fastgen.utils.namespaces import all_owners, namespace_of
from hf_fastgen.utils.quantized import stored_tensors

_SHORT_VECTOR = 2**14  # a vector of up to so many values is hashed whole
_MOST_COPIED = 2**20  # a tensor that cannot be summed where it lies is copied so many values at a time
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN = {bool, int, float, str}
_MODULE_STATE = frozenset(vars(torch.nn.Module()))


def of_weights(modules: list[torch.nn.Module]) -> Hashable:
    """Reads every weight, since an edit through `.data` does not change a tensor's version."""
    tensors = {id(tensor): tensor for module in modules for tensor in stored_tensors(module)}.values()
    kinds = tuple((tensor.dtype, tensor.device, tensor.shape) for tensor in tensors)
    readable = [tensor for tensor in tensors if not tensor.is_meta and tensor.numel()]
    versions = tuple(tensor._version for tensor in readable if not tensor.is_inference())
    return kinds, versions, checksum(readable)


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Hashes two summaries of each matrix: the sum of each column's bits, and its product with a fixed random vector.

    The sums are exact, so they change with any one value. But they wrap around, and ignore the order of rows. The
    products do neither. An exact hash of each value and its position would cost several tokens' time.
    """
    probe = functools.cache(_random_vector)
    summaries: dict[tuple, list[torch.Tensor]] = {}
    for tensor in tensors:
        for block in _blocks(tensor.detach()):
            parts = [block]
            if block.dim() == 2:
                column_sums = block.view(torch.int32).sum(0, dtype=torch.int32)  # any other type would copy the block
                vector = probe(block.shape[1], block.dtype, block.device)
                # Autocast leaves an op with `out` alone. It would copy the block too.
                parts = [column_sums, torch.mv(block, vector, out=block.new_empty(len(block)))]
            for part in parts:
                summaries.setdefault((part.device, part.dtype), []).append(part)
    return hash(tuple(_bytes_of(parts) for parts in summaries.values()))


def _random_vector(length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    values = torch.randn(length, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return values.to(device, dtype)


def _bytes_of(vectors: list[torch.Tensor]) -> bytes:
    return torch.cat(vectors).cpu().view(torch.uint8).numpy().tobytes()


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """All of a tensor's values, as short vectors and as matrices of floats whose rows are whole 32-bit words."""
    if tensor.numel() <= _SHORT_VECTOR and (tensor.dim() < 2 or tensor.numel() in tensor.shape):
        yield tensor.reshape(-1)
    elif tensor.dim() == 1:
        rows, rest = divmod(len(tensor), _SHORT_VECTOR)
        yield tensor[:rest]
        yield from _blocks(tensor[rest:].view(rows, _SHORT_VECTOR))
    elif _is_summable(tensor):
        yield _as_matrix(tensor)
    elif tensor.numel() > _MOST_COPIED:
        for half in tensor.chunk(2) if len(tensor) > 1 else tensor:
            yield from _blocks(half)
    else:
        copy = tensor.clone(memory_format=torch.contiguous_format)
        exact = copy if copy.dtype in _FLOATS else copy.view(torch.uint8)
        yield _as_matrix(exact.float())


def _is_summable(tensor: torch.Tensor) -> bool:
    offsets = tensor.storage_offset(), tensor.shape[-1]
    is_aligned = all(offset * tensor.element_size() % 4 == 0 for offset in offsets)
    return tensor.dtype in _FLOATS and tensor.is_contiguous() and is_aligned


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    """The most nearly square view, which has the fewest rows and columns."""
    widths = [math.prod(tensor.shape[axis:]) for axis in range(1, tensor.dim())]
    width = min(widths, key=lambda width: width + tensor.numel() // width)
    return tensor.view(-1).view(-1, width)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return type(value) in _PLAIN


def of_settings(modules: list[torch.nn.Module]) -> Hashable:
    """Autocast, the functions that a pass runs, and plain attributes such as a PEFT layer's adapters and scaling."""
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    devices = "cpu", "cuda", "mps"
    settings: list[object] = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in devices]
    settings += [namespace_of(owner).identity for owner in all_owners(modules)]
    for owner in (*modules, *configs.values()):
        state = getattr(owner, "__dict__", {})
        values = [state[name] for name in sorted(state.keys() - _MODULE_STATE)]
        settings += type(owner).__name__, *filter(_is_plain, values)
        settings += [_function_mark(value) for value in values if callable(value)]
    return hash(repr(settings))


def _function_mark(function: Callable) -> Hashable:
    """A `partial` or a bound method may be made anew for each call, and its arguments may change in place."""
    if isinstance(function, functools.partial):
        arguments = [value for value in (*function.args, *function.keywords.values()) if _is_plain(value)]
        return _function_mark(function.func), repr(arguments)
    return identity_of(getattr(function, "__func__", function))
