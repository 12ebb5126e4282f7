"""Turns ops of a tape into instructions for the C kernels, where those give torch's very bits.

Each kind of op is tried against torch, in its own shapes, before it serves. An op that differs stays torch's.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from hf_fastgen.runtime.cache.native_attention import attend_natively
from hf_fastgen.runtime.kernels import product
from hf_fastgen.runtime.kernels.checks import unobserved, wide_noise
from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.runtime.kernels.program import DIMS, DTYPES, PLAIN, Code, Operand, Settings, instruction
from hf_fastgen.runtime.replay.attention import Source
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
_MOST_VALUES = 2**17  # beyond it, torch's threads are quicker than our single one
# torch runs no scalar code on a tensor of up to `_GRAIN` values, if its lines are multiples of `_LONGEST_VECTOR`.
_GRAIN, _LONGEST_VECTOR = 2**15, 64
Argument = View | torch.Tensor  # a tensor is a constant that we made


class Instruction(NamedTuple):
    code: int
    sizes: tuple[int, ...]
    operands: tuple[Argument | None, ...]  # each with strides for those sizes; the result first
    settings: Settings = PLAIN
    source: Source | None = None  # of an attention

    @property
    def has_constant(self) -> bool:
        return any(isinstance(operand, torch.Tensor) for operand in self.operands)


def encoded(instructions: list[Instruction], operand_of: Callable[[View], Operand]) -> bytes:
    def operand(argument: Argument | None) -> Operand | None:
        if isinstance(argument, torch.Tensor):
            return Operand(argument.data_ptr(), argument.dtype, ())
        return None if argument is None else operand_of(argument)

    return b"".join(
        instruction(one.code, one.sizes, *map(operand, one.operands), settings=one.settings) for one in instructions
    )


def lowered(op: Op) -> list[Instruction]:
    """The instructions that do this op, or none if it has to stay torch's."""
    if op.function is attend_natively and not op.is_eager:
        return _attention(op.results[0], *op.args)
    views = [leaf for leaf in leaves((op.args, op.results)) if isinstance(leaf, View)]
    if op.is_eager or not views or not all(view.dtype in DTYPES and view.buffer.device.type == "cpu" for view in views):
        return []
    if op.function is product.LINEAR:
        return _product(op.results[0], *op.args)
    if len(op.results) > 1 or not all(0 < math.prod(view.size) <= _MOST_VALUES for view in views):
        return []
    # The bits do not depend on where the buffers are. With numbers in their place, equal ops share one check.
    numbers: dict[View, Any] = {}

    def numbered(leaf: Any) -> Any:
        if isinstance(leaf, View):
            return leaf._replace(buffer=numbers.setdefault(leaf, len(numbers)), offset=0)
        return leaf

    args, results = mapped((op.args, op.results), numbered)
    choice = _checked_choice(op.function, _hashable(args), tuple(op.kwargs.items()), tuple(results))
    return [] if choice is None else _candidates(op.function, op.args, op.kwargs, op.results)[choice]()


def _hashable(args: tuple) -> tuple:
    return tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args)


def _product(
    out: Any, inputs: View, weight: View, bias: View | None, is_transposed: bool, order: Any
) -> list[Instruction]:
    sizes, (strides,) = _merged(inputs.size[:-1], [inputs.stride[:-1]])
    if len(sizes) > 1:
        return []
    step = -1 if is_transposed else 1
    outputs, features = weight.size[::step]
    operands = (
        out._replace(stride=(outputs, 1)),
        inputs._replace(stride=(sum(strides), inputs.stride[-1])),
        weight._replace(stride=weight.stride[::step]),
        bias,
    )
    return [Instruction(Code.PRODUCT, (math.prod(sizes), outputs, features), operands, Settings(tuple(order)))]


def _attention(out: Any, settings: Settings, source: Source, query: View, *new: View) -> list[Instruction]:
    row, token, head, feature = out.stride
    operands = out._replace(stride=(row, head, token, feature)), query, *new
    return [Instruction(Code.ATTEND, query.size, operands, settings, source)]


def _merged(sizes: tuple[int, ...], strides: list[tuple[int, ...]]) -> tuple[list[int], list[list[int]]]:
    """The sizes, and each tensor's strides, of the same tensors in as few dimensions as possible."""
    new_sizes: list[int] = []
    new_strides: list[list[int]] = [[] for _ in strides]
    for size, *steps in zip(sizes, *strides, strict=True):
        if size == 1:
            continue
        pairs = list(zip(new_strides, steps, strict=True))
        if new_sizes and all(outer[-1] == size * step for outer, step in pairs):
            size *= new_sizes.pop()
            for outer in new_strides:
                outer.pop()
        new_sizes.append(size)
        for outer, step in pairs:
            outer.append(step)
    return new_sizes, new_strides


def _broadcast_strides(view: View, dims: int) -> tuple[int, ...]:
    strides = (stride if size > 1 else 0 for size, stride in zip(view.size, view.stride, strict=True))
    return (0,) * (dims - len(view.size)) + tuple(strides)


def _elementwise(code: int, out: View, *arguments: Argument) -> list[Instruction]:
    """Returns no instruction if the op has more dimensions than the kernels take."""
    operands = out, *arguments
    views = [operand for operand in operands if isinstance(operand, View)]
    sizes, strides = _merged(out.size, [_broadcast_strides(view, len(out.size)) for view in views])
    if (missing := DIMS - len(sizes)) < 0:
        return []
    padded = ((0,) * missing + tuple(merged) for merged in strides)
    restrided = tuple(item._replace(stride=next(padded)) if isinstance(item, View) else item for item in operands)
    return [Instruction(code, (1,) * missing + tuple(sizes), restrided)]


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
    sizes, (_, input_strides) = _merged(out.size, [out.stride, args[0].stride])
    has_whole_vectors = bool(sizes) and sizes[-1] % _LONGEST_VECTOR == 0 and input_strides[-1] == 1
    has_no_tail = has_whole_vectors and math.prod(out.size) <= _GRAIN
    return _elementwise(Code.LOOKUP, out, args[0], table) if is_uniform or has_no_tail else []


def _with_number(code: int, out: View, tensor: View, number: float, dtype: torch.dtype) -> list[Instruction]:
    with unobserved():
        constant = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype)
    return _elementwise(code, out, tensor, constant)


def _candidates(function: Any, args: tuple, kwargs: dict, results: Any) -> list[Callable[[], list[Instruction]]]:
    """The ways in which torch may be computing the op. Each is a function that gives the instructions."""
    name, first = function.overloadpacket.__name__.removesuffix("_"), args[0]
    out = results[0] if results else first  # an op with no result works in place
    if function.namespace != "aten" or not isinstance(out, View):
        return []
    if name in ("_to_copy", "clone", "copy"):
        source = args[1] if name == "copy" else first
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
            for dtype in (torch.float32, out.dtype):
                candidates.append(partial(_with_number, _BINARY[name], out, args[0], args[1], dtype))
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
    """Runs the instructions and torch on the same random values, and compares the bits."""
    out = results[0] if results else args[0]
    generator = torch.Generator().manual_seed(0)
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
    expected = torch.stack([function(*mapped(args, partial(tensor, trial=i)), **kwargs) for i in range(trials)])
    stores[out.buffer] = before
    library().run(encoded(instructions, operand), len(instructions), trials)  # type: ignore[union-attr]
    return is_same(torch.stack([tensor(out, trial) for trial in range(trials)]), expected)
