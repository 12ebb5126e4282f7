"""`Recorder`: runs one step of a model, and writes its `Tape`.

It watches torch's Python functions. A call with an argument that changes its shape between steps, or with a `Symbol`,
becomes an eager op. All other calls go on to `StaticOps`.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hf_fastgen.runtime.kernels.program import Order, Settings
from hf_fastgen.runtime.replay.static_ops import HOST_READ, StaticOps, storage_of
from hf_fastgen.runtime.replay.symbols import Sizes, Symbol, varying_dims
from hf_fastgen.runtime.replay.tape import Buffer, Op, Tape, Value, expect, expect_sizes, leaves, mapped, pin
from hf_fastgen.utils.holes import RECORDER
from hf_fastgen.utils.quantized import is_wrapper
from hf_fastgen.utils.reason import Reason

_PLAIN = {bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, torch.layout}
_PLAIN |= {Order, Settings}  # of our kernels
_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__}  # host reads that bypass the dispatcher
# These give the same at every step of one tape.
_PROPERTIES = {getattr(torch.Tensor, name).__get__ for name in ("dtype", "device", "ndim", "is_cuda", "is_mps")}
_PROPERTIES |= {torch.Tensor.dim, torch.Tensor.is_floating_point}
_DEVICE_TYPES = "cpu", "cuda", "mps"


@dataclass(frozen=True)
class Step:
    """One pass, as a replay needs it."""

    run: Callable[[Any], torch.Tensor]  # runs the model itself, given the length of the cache
    length: int
    inputs: list[Any]  # all tensors and objects of the call that `run` uses
    varying: list[tuple[int, ...]]  # for each input, the dimensions whose size may change
    key: tuple  # steps with one key have the same inputs but for those sizes and the tensors' values
    tokens: int
    state: list[torch.Tensor]  # the inputs that it changes in place


def checkpoint(state: list[torch.Tensor]) -> Callable[[], None]:
    """Returns a function that restores the recurrent state. Keys and values go to the same slots in a rerun."""
    saved = [tensor.clone() for tensor in state]

    def restore() -> None:
        for tensor, old in zip(state, saved, strict=True):
            tensor.copy_(old)

    return restore


@dataclass(frozen=True)
class _Eager:
    """A tensor that each replay makes anew."""

    tensor: weakref.ref
    value: Value
    varies: tuple[bool, ...]  # for each dimension, whether its size may change


class Recorder(TorchFunctionMode):
    def __init__(self, weights: list[torch.Tensor], step: Step) -> None:
        super().__init__()
        self._step, self._static = step, StaticOps(weights)
        self._values = 1 + len(step.inputs)
        self._eager: dict[int, _Eager] = {}  # by the tensor's id
        self._objects: dict[int, Value] = {}
        self._input_storages: set[int] = set()
        self._usual_sizes = {1, step.tokens}  # sizes that are taken for fixed wherever they turn up
        for index, (given, dims) in enumerate(zip(step.inputs, step.varying, strict=True), 1):
            if isinstance(given, torch.Tensor):
                self._track(given, Value(index), tuple(dim in dims for dim in range(given.dim())))
                self._input_storages.add(storage_of(given))
                self._usual_sizes.update(() if dims else given.shape)
            else:
                self._objects[id(given)] = Value(index)
        self._input_storages -= set(map(storage_of, step.state))

    def record(self) -> Tape | Reason:
        """Runs the step, and returns its tape, or why it has none."""
        token, static = RECORDER.set(self), self._static
        try:
            with static, self:
                result = self._step.run(Symbol(self, Value(0), self._step.length))
        finally:
            RECORDER.reset(token)
            static.is_in_eager_op = True  # a symbol that outlives the step is a number from now on
        recorded = self._frozen(result, [])
        return static.failure or Tape(static.ops, self._values, recorded)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if self._static.is_in_eager_op or func in _PROPERTIES:
            return func(*args, **kwargs)
        if self._has_eager(args) or (kwargs and self._has_eager(kwargs.values())):
            if func is torch.Tensor.size and len(args) + len(kwargs) > 1:
                dim = args[1] if len(args) > 1 else kwargs["dim"]
                return self.eager(func, args[:1], {})[dim]
            return self.eager(func, args, kwargs)
        if func in _READS:
            self._static.fail(HOST_READ)
        return func(*args, **kwargs)

    def _has_eager(self, arguments: Iterable[Any]) -> bool:
        for argument in arguments:
            kind = type(argument)
            if kind in (tuple, list, torch.Size, slice):
                if self._has_eager(leaves(argument)):
                    return True
            elif kind is Symbol or self._eager_of(argument):
                return True
        return False

    def _eager_of(self, leaf: Any) -> _Eager | None:
        eager = self._eager.get(id(leaf))
        return eager if eager is not None and eager.tensor() is leaf else None

    def _track(self, tensor: torch.Tensor, value: Value, varies: tuple[bool, ...]) -> None:
        self._eager[id(tensor)] = _Eager(weakref.ref(tensor), value, varies)

    def _value_of(self, leaf: Any) -> Value | None:
        if type(leaf) is Value:
            return leaf
        if type(leaf) is Symbol:
            return leaf.value
        eager = self._eager_of(leaf)
        return eager.value if eager else self._objects.get(id(leaf))

    def _frozen(self, leaf: Any, reads: list[Buffer | Value]) -> Any:
        """What stands for an eager op's argument on the tape. What that reads is added to `reads`."""
        if type(leaf) in _PLAIN:
            return leaf
        if value := self._value_of(leaf):
            reads.append(value)
            return value
        if is_wrapper(type(leaf)):  # such as a quantized embedding. It has no memory of which to take a view
            if weight := self._static.weight_of(leaf):
                return weight
        elif isinstance(leaf, torch.Tensor):
            view = self._static.view_of(leaf)
            reads.append(view.buffer)
            return view
        if isinstance(leaf, torch.nn.Module | FunctionType):
            return weakref.ref(leaf)
        self._static.fail(f"the model hands a {type(leaf).__name__} to one of its ops")
        return None

    def _add(self, function: Callable, args: tuple, kwargs: dict, has_effect: bool = False) -> Op:
        reads: list[Buffer | Value] = []
        args, kwargs = mapped((args, kwargs), lambda leaf: self._frozen(leaf, reads))
        value = Value(self._values)
        self._values += 1
        op = Op(function, args, kwargs, reads, [value], value=value, is_eager=True, has_effect=has_effect)
        self._static.ops.append(op)
        return op

    def _item(self, whole: Value | None, place: int) -> Any:
        return self._add(operator.getitem, (whole, place), {}).value

    def guard(self, value: Value | None, recorded: Any, check: Callable = expect) -> None:
        self._add(check, (value, recorded), {}, has_effect=True)

    def eager(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        return self._run_eagerly(function, args, kwargs, self._follow)

    def cache_hole(self, function: Callable, args: tuple) -> Any:
        def follow(op: Op, result: Any, _: list) -> Any:
            op.has_effect, op.writes_in_place = True, args[1].reads_in_place
            is_shared = type(result[0]) is not torch.Tensor  # then it has a line for each pool, and not each row
            for place, tensor in enumerate(result):
                self._track(tensor, self._item(op.value, place), (is_shared, False, True, False))
            return result

        return self._run_eagerly(function, args, {}, follow)

    def attention_hole(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        def follow(op: Op, result: Any, _: list) -> Any:
            self._pin(result[0], self._item(op.value, 0))
            return result

        return self._run_eagerly(function, args, kwargs, follow)

    def _run_eagerly(self, function: Callable, args: tuple, kwargs: dict, follow: Callable) -> Any:
        """`follow(op, result, arguments)` notes what came of the call, and gives what the model gets in its place."""
        static = self._static
        plain_args, plain_kwargs = mapped((args, kwargs), lambda leaf: leaf.number if type(leaf) is Symbol else leaf)
        if static.is_in_eager_op:
            return function(*plain_args, **plain_kwargs)
        static.is_in_eager_op, static.written, static.has_read = True, [], False
        try:
            op = self._add(_under_autocast(function), args, kwargs)
            result = function(*plain_args, **plain_kwargs)
            return result if static.failure else follow(op, result, leaves((args, kwargs)))
        finally:
            static.is_in_eager_op = False

    def _follow(self, op: Op, result: Any, arguments: list) -> Any:
        static = self._static
        storages = {storage_of(leaf) for leaf in arguments if isinstance(leaf, torch.Tensor)}
        for storage in storages.intersection(static.written):
            op.has_effect = True
            if buffer := static.buffers.get(storage):
                op.writes.append(buffer)
            if storage in self._input_storages or (buffer and buffer.weight):
                static.fail("the model changes its own tensors in a step")
        if isinstance(result, torch.Size):
            return self._shape(op.value, arguments[0])
        if isinstance(result, tuple | list) and any(isinstance(part, torch.Tensor) for part in result):
            self.guard(self._add(len, (op.value,), {}).value, len(result))
            for place, part in enumerate(result):
                self._follow_tensor(op, part, self._item(op.value, place), arguments, storages)
        elif isinstance(result, torch.Tensor):
            self._follow_tensor(op, result, op.value, arguments, storages)
        elif type(result) is int:
            return Symbol(self, op.value, result)  # type: ignore[arg-type]
        elif result is not None:
            self.guard(op.value, result)
        return result

    def _shape(self, value: Value | None, tensor: torch.Tensor) -> torch.Size:
        sizes = self._sizes_of(tensor)
        self.guard(value, tuple(None if varies else size for size, varies in sizes), expect_sizes)
        parts: list[Any] = [size for size, _ in sizes]
        for dim, (size, varies) in enumerate(sizes):
            if varies:
                parts[dim] = Symbol(self, self._item(value, dim), size)
        return torch.Size(parts)

    def _sizes_of(self, tensor: torch.Tensor) -> Sizes:
        eager = self._eager_of(tensor)
        return tuple(zip(tensor.shape, eager.varies if eager else [False] * tensor.dim(), strict=False))

    def _follow_tensor(self, op: Op, tensor: torch.Tensor, value: Any, arguments: list, storages: set[int]) -> None:
        """Puts an eager op's result into a buffer if its shape is fixed, and otherwise tracks it as eager."""
        if any(tensor is leaf for leaf in arguments) and not self._eager_of(tensor):
            return  # it stays in its buffer
        operands = [self._sizes_of(leaf) for leaf in arguments if isinstance(leaf, torch.Tensor)]
        varying = {size for sizes in operands for size, varies in sizes if varies}
        varying |= {leaf.number for leaf in arguments if type(leaf) is Symbol}
        if self._static.has_read:
            varying.add(-1)  # the data may decide any size, even where no operand varies
        fixed = {size for sizes in operands for size, varies in sizes if not varies} | self._usual_sizes
        fixed |= {leaf for leaf in arguments if type(leaf) is int}
        varies = varying_dims(tensor.shape, operands, varying, fixed)
        is_new = storage_of(tensor) not in storages
        # Ids, positions and masks stay eager, so that the model may branch on them.
        if is_new and tensor.is_floating_point() and not any(varies):
            self._pin(tensor, value)
            return
        self._track(tensor, value, varies)
        if is_new:
            self._static.buffers.pop(storage_of(tensor), None)
        for read in op.reads:
            if isinstance(read, Buffer):
                read.escapes = True

    def _pin(self, tensor: torch.Tensor, value: Value) -> None:
        """Copies an eager result into a buffer, so that the ops after it have fixed shapes again."""
        view = self._static.new_view(tensor)
        self._static.ops.append(Op(pin, (view, value), {}, [value], [view.buffer], is_eager=True))


def _under_autocast(function: Callable) -> Callable:
    """A replay runs without autocast, whose casts are on the tape. An eager op needs it as it was."""
    for device_type in filter(torch.is_autocast_enabled, _DEVICE_TYPES):
        function = functools.partial(_call_with_autocast, device_type, torch.get_autocast_dtype(device_type), function)
    return function


def _call_with_autocast(device_type: str, dtype: torch.dtype, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, dtype, cache_enabled=False):
        return function(*args, **kwargs)
