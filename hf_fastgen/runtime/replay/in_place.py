"""For each op of fixed shape, the quickest call that writes its result into a buffer."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hf_fastgen.runtime.replay.tape import Op
from hf_fastgen.utils.device import has_own_kernel

aten = torch.ops.aten
# torch's own bindings for these take the dispatcher's arguments, and cost a third as much to call.
_BOUND = {"add", "addmm", "bmm", "cat", "cos", "div", "mean", "mm", "mul", "neg", "pow", "rsqrt", "sin", "sub", "tanh"}


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]


@functools.cache
def _out_overload(op: Any) -> Any:
    """The overload that takes the same arguments, and `out=`."""
    packet = op.overloadpacket
    for other in (getattr(packet, name) for name in packet.overloads()):
        outs = [argument.name for argument in other._schema.arguments if argument.is_out]
        if outs == ["out"] and _signature(other) == _signature(op) and torch.Tag.generated not in other.tags:
            return other
    return None


def _with_out(op: Any, device: torch.device) -> Callable | None:
    """None if `out=` would lead to another kernel, as it does for `linear` on mps."""
    overload = _out_overload(op)
    if overload is None or (has_own_kernel(op, device) and not has_own_kernel(overload, device)):
        return None
    name = op.overloadpacket.__name__
    return getattr(torch, name) if op.namespace == "aten" and name in _BOUND else overload


def _call_and_copy(op: Callable, buffers: list[torch.Tensor | None], /, *args: Any, **kwargs: Any) -> None:
    results = op(*args, **kwargs)
    for buffer, result in zip(buffers, results if isinstance(results, tuple | list) else [results], strict=True):
        if buffer is not None:
            buffer.copy_(result)


def _nothing() -> None:
    pass


def in_place(op: Op) -> tuple[Callable, tuple, dict[str, Any]]:
    """Returns that call as a function, its arguments and its keywords."""
    function: Any = op.function
    if op.is_eager or not op.results:
        return function, op.args, op.kwargs
    if function is aten.empty.memory_format:  # HQQ unpacks each weight into one
        return _nothing, (), {}
    if function in (aten._to_copy.default, aten.clone.default):
        return torch.Tensor.copy_, (op.results[0], op.args[0]), {}
    out, *others = op.results
    if out and not others and (with_out := _with_out(function, out.buffer.device)):
        return with_out, op.args, {**op.kwargs, "out": out}
    return _call_and_copy, (function, op.results, *op.args), op.kwargs
