"""Turns ops of a tape into instructions for the C kernels, where those give torch's very bits.

Each kind of op is tried against torch, in its own shapes, before it serves. An op that differs stays torch's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hf_fastgen.runtime.kernels import product
from hf_fastgen.runtime.kernels.checks import unobserved, wide_noise
from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.runtime.kernels.program import DIMS, DTYPES, Code, Operand, instruction
from hf_fastgen.runtime.replay.tape import Op, View, is_same, leaves, mapped

aten = torch.ops.aten
_BINARY = {"add": Code.ADD, "sub": Code.SUB, "mul": Code.MUL, "div": Code.DIV}
_UNARY = {
    ("neg",): Code.NEG,
    ("relu",): Code.RELU,
    ("rsqrt",): Code.RSQRT,
    ("pow", 2): Code.SQUARE,
    ("pow", 3): Code.CUBE,
}
_MOST_VALUES = 2**17  # beyond it, torch's threads are quicker than our one
_GRAIN, _LONGEST_VECTOR = 2**15, 64  # up to the first, and in multiples of the second, torch runs no scalar code
Argument = View | torch.Tensor  # a tensor is a constant of ours


class Instruction(NamedTuple):
    code: int
    sizes: tuple[int, ...]
    operands: tuple[Argument | None, ...]  # each with strides for those sizes; the result first

    def encoded(self, operand_of: Callable[[View], Operand]) -> bytes:
        def operand(one: Argument | None) -> Operand | None:
            return Operand(one.data_ptr(), one.dtype, ()) if isinstance(one, torch.Tensor) else one and operand_of(one)

        return instruction(self.code, self.sizes, *map(operand, self.operands))


def lowered(op: Op) -> list[Instruction] | None:
    views = [leaf for leaf in leaves((op.args, op.results)) if isinstance(leaf, View)]
    if op.is_eager or not views or not all(view.dtype in DTYPES and view.buffer.device.type == "cpu" for view in views):
        return None
    if op.function is product.LINEAR:
        return _product(op.results[0], *op.args)
    if len(op.results) > 1 or not all(0 < math.prod(view.size) <= _MOST_VALUES for view in views):
        return None
    # The same op on buffers that are numbered, which is all that its bits can depend on.
    numbers: dict[View, Any] = {}

    def numbered(leaf: Any) -> Any:
        if isinstance(leaf, View):
            return leaf._replace(buffer=numbers.setdefault(leaf, len(numbers)), offset=0)
        return leaf

    args, results = mapped((op.args, op.results), numbered)
    choice = _checked_choice(op.function, _hashable(args), tuple(op.kwargs.items()), tuple(results))
    return None if choice is None else _candidates(op.function, op.args, op.kwargs, op.results)[choice]()


def _hashable(args: tuple) -> tuple:
    return tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args)


def _product(out: Any, inputs: View, weight: View, bias: View | None, is_transposed: bool) -> list[Instruction] | None:
    sizes, (strides,) = _merged(inputs.size[:-1], [inputs.stride[:-1]])
    if len(sizes) > 1:
        return None
    order = -1 if is_transposed else 1
    outputs, features = weight.size[::order]
    operands = (
        out._replace(stride=(outputs, 1)),
        inputs._replace(stride=(sum(strides), inputs.stride[-1])),
        weight._replace(stride=weight.stride[::order]),
        bias,
    )
    return [Instruction(Code.PRODUCT, (math.prod(sizes), outputs, features), operands)]


def _merged(sizes: tuple[int, ...], strides: list[tuple[int, ...]]) -> tuple[list[int], list[list[int]]]:
    """The same tensors in as few dimensions as possible."""
    merged: list[int] = []
    new: list[list[int]] = [[] for _ in strides]
    for size, *own in zip(sizes, *strides, strict=True):
        if size == 1:
            continue
        if merged and all(before[-1] == size * stride for before, stride in zip(new, own, strict=True)):
            size *= merged.pop()
            for before in new:
                before.pop()
        merged.append(size)
        for before, stride in zip(new, own, strict=True):
            before.append(stride)
    return merged, new


def _elementwise(code: int, out: View, *arguments: Argument) -> list[Instruction]:
    """Empty if it has too many dimensions."""
    views = [one for one in (out, *arguments) if isinstance(one, View)]
    broadcast = [
        (0,) * (len(out.size) - len(view.size))
        + tuple(stride * (size > 1) for size, stride in zip(view.size, view.stride, strict=True))
        for view in views
    ]
    sizes, strides = _merged(out.size, broadcast)
    if (missing := DIMS - len(sizes)) < 0:
        return []
    padded = iter((0,) * missing + tuple(own) for own in strides)
    operands = tuple(one._replace(stride=next(padded)) if isinstance(one, View) else one for one in (out, *arguments))
    return [Instruction(code, (1,) * missing + tuple(sizes), operands)]


def _concatenation(out: View, parts: list[View], dim: int = 0) -> list[Instruction]:
    instructions, offset = [], out.offset
    for part in parts:
        instructions += _elementwise(Code.COPY, out._replace(size=part.size, offset=offset), part)
        offset += part.size[dim] * out.stride[dim]
    return instructions


def _mean(out: View, inputs: View, dims: list[int] | None = None, _keepdim: bool = False) -> list[Instruction]:
    is_last = dims is not None and tuple(dims) in ((-1,), (len(inputs.size) - 1,)) and inputs.stride[-1] == 1
    sizes, (strides,) = _merged(inputs.size[:-1], [inputs.stride[:-1]])
    if not is_last or len(sizes) > 1 or {out.dtype, inputs.dtype} != {torch.float32}:
        return []
    operands = out._replace(stride=(0, 0, 1, 0)), inputs._replace(stride=(0, 0, sum(strides), 1))
    return [Instruction(Code.MEAN, (1, 1, math.prod(sizes), inputs.size[-1]), operands)]


@functools.lru_cache(32)
def _table(function: Callable, dtype: torch.dtype, args: tuple, kwargs: tuple) -> tuple[torch.Tensor, bool]:
    """torch's result for each value of a half type, and whether its scalar code agrees with its vector code."""
    values = torch.arange(2**16, dtype=torch.int32, device="cpu").to(torch.int16).view(dtype)
    by_vectors = torch.cat([function(part, *args, **dict(kwargs)) for part in values.split(_GRAIN // 2)])
    by_scalars = function(torch.stack([values, values], 1)[:, 0], *args, **dict(kwargs))
    return by_vectors, is_same(by_vectors, by_scalars)


def _lookup(function: Callable, out: View, args: tuple, kwargs: dict[str, Any]) -> list[Instruction]:
    with unobserved():
        table, is_uniform = _table(function, out.dtype, args[1:], tuple(kwargs.items()))
    count, line = math.prod(out.size), _merged(out.size, [out.stride, args[0].stride])
    has_no_tail = count <= _GRAIN and line[0] and line[0][-1] % _LONGEST_VECTOR == 0 and line[1][1][-1] == 1
    return _elementwise(Code.LOOKUP, out, args[0], table) if is_uniform or has_no_tail else []


def _with_number(code: int, out: View, tensor: View, number: float, dtype: torch.dtype) -> list[Instruction]:
    with unobserved():
        constant = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype)
    return _elementwise(code, out, tensor, constant)


def _candidates(function: Any, args: tuple, kwargs: dict, results: Any) -> list[Callable[[], list[Instruction]]]:
    """Ways in which torch may be computing the op."""
    name, out = function.overloadpacket.__name__.removesuffix("_"), results[0] if results else args[0]
    partial, first = functools.partial, args[0]
    if function.namespace != "aten" or not isinstance(out, View):
        return []
    if name in ("_to_copy", "clone", "copy"):
        source = args[name == "copy"]
        return [partial(_elementwise, Code.COPY, out, source)] if isinstance(source, View) else []
    if name == "cat":
        return [partial(_concatenation, out, *args)]
    if not isinstance(first, View):
        return []
    if name == "mean":
        return [] if kwargs else [partial(_mean, out, *args)]
    candidates: list[Callable[[], list[Instruction]]] = []
    is_unary = not any(isinstance(leaf, View | torch.Tensor) for leaf in leaves((args[1:], kwargs)))
    if name in _BINARY and len(args) == 2 and not kwargs:
        if is_unary:  # torch keeps the number in float32 for some ops, and rounds it to the tensor's type for others
            candidates += [
                partial(_with_number, _BINARY[name], out, *args, kind) for kind in (torch.float32, out.dtype)
            ]
        elif isinstance(args[1], View):
            candidates.append(partial(_elementwise, _BINARY[name], out, *args))
    elif is_unary and (key := (name, *_hashable(args[1:]))) in _UNARY:
        candidates.append(partial(_elementwise, _UNARY[key], out, first))
    is_half = first.dtype == out.dtype and out.dtype.itemsize == 2
    if is_unary and is_half and results and torch.Tag.pointwise in function.tags:
        candidates.append(partial(_lookup, function, out, args, kwargs))
    return candidates


@functools.lru_cache(4096)
def _checked_choice(function: Any, args: tuple, kwargs: tuple, results: tuple) -> int | None:
    """The first of the candidates that gives torch's bits."""
    for choice, candidate in enumerate(_candidates(function, args, dict(kwargs), results)):
        with unobserved():
            if (instructions := candidate()) and _agrees(instructions, function, args, dict(kwargs), results):
                return choice
    return None


def _agrees(instructions: list[Instruction], function: Any, args: tuple, kwargs: dict, results: tuple) -> bool:
    out, generator = results[0] if results else args[0], torch.Generator().manual_seed(0)
    trials = min(max(2048 // math.prod(out.size), 1), 48)
    stores: dict[Any, torch.Tensor] = {}  # [trials, values]
    for view in (leaf for leaf in leaves((args, results)) if isinstance(leaf, View)):
        extent = 1 + sum((size - 1) * stride for size, stride in zip(view.size, view.stride, strict=True))
        stores[view.buffer] = wide_noise((trials, extent), generator).to(view.dtype)

    def tensor(leaf: Any, trial: int) -> Any:
        return leaf.of(stores[leaf.buffer][trial]) if isinstance(leaf, View) else leaf

    def operand(view: View) -> Operand:
        store = stores[view.buffer]
        return Operand(store.data_ptr() + view.offset * store.itemsize, view.dtype, view.stride, store[0].nbytes)

    before = stores[out.buffer].clone()  # for an op that works in place
    calls = (mapped(args, functools.partial(tensor, trial=trial)) for trial in range(trials))
    expected = torch.stack([function(*own, **kwargs) for own in calls])
    stores[out.buffer] = before
    library().run(b"".join(one.encoded(operand) for one in instructions), len(instructions), trials)  # type: ignore[union-attr]
    return is_same(torch.stack([tensor(out, trial) for trial in range(trials)]), expected)
