"""`Executable`: a tape with buffers of its own, which one thread at a time may run.

It may have several lanes: copies of the buffers, each for a step of its own. The lanes go through the tape side by
side. Our product, or torch's, takes them together, so the weights are read once, and each has the bits that it has
alone.
"""

import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hf_fastgen.runtime.kernels import vendor
from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.runtime.kernels.program import Operand
from hf_fastgen.runtime.replay.attention import describer
from hf_fastgen.runtime.replay.in_place import in_place
from hf_fastgen.runtime.replay.lean import LeanTape, last_uses
from hf_fastgen.runtime.replay.native import Instruction, encoded, lowered
from hf_fastgen.runtime.replay.stacking import RowProduct, is_weight, row_product
from hf_fastgen.runtime.replay.tape import Buffer, GuardFailed, Op, Value, View, Weight, leaves, mapped

Values = list[Any]  # what one lane holds: the step's inputs, the results of eager ops, and the views of its buffers
Call = Callable[[Values], Any]
Stage = Callable[[list[Values]], Any]  # runs some ops in all lanes
Capture = Callable[[list[Call]], Call]  # makes one call of a run of ops with fixed shapes
_BYTES_OF_AN_OP = 2048  # an estimate of its Python objects, on the tape and here
_BYTES_OF_A_POOL = 2**21  # the least that CUDA graphs take for their temporaries
_ALIGNMENT = 64  # as torch's own allocations have, since some kernels' order of summation depends on it


class _PlannedOp(NamedTuple):
    op: Op
    last_used: list[Buffer | Value]  # what can be freed after it
    instructions: list[Instruction]  # for the C kernels. Empty if torch runs it
    product: RowProduct | None  # if torch can run it for all lanes at once
    allocation: int  # ops with the same number get their transient buffers at once


class Executable:
    """It keeps no part of the model alive. A call gets its own references from `bind`.

    The C code reads `weights` by their addresses, so it serves only while a `Snapshot` finds them there.
    """

    def __init__(self, tape: LeanTape, weights: list[torch.Tensor], lanes: int, capture: Capture | None = None):
        self._tape, self._count, self.lanes = tape, tape.values, lanes
        self.is_checked = False
        self.nbytes = lanes * tape.nbytes + _BYTES_OF_AN_OP * len(tape.ops) + (_BYTES_OF_A_POOL if capture else 0)
        self._borrowed: dict[View | Weight | weakref.ref, Value] = {}  # weights, modules and functions
        self._views: dict[View, Value] = {}
        self._transient: dict[Buffer, Value] = {}
        self._instructions: list[Instruction] = []  # kept alive for their constants, which the C code reads by address
        with torch.inference_mode(False):
            self._buffers = {home: _allocate(home, lanes) for home in set(tape.homes.values())}
        self._setup = [self._call_of(op, []) for op in tape.setup]
        self._stages = self._compile(weights, capture)
        self._result = self._getter(self._argument(tape.result))
        self._lanes: list[Values] = []

    def bind(self, weights: list[torch.Tensor], lanes: int) -> list[Values]:
        """The values that each replay starts from."""
        while len(self._lanes) < lanes:
            self._add_lane()
        bound = [list(values) for values in self._lanes[:lanes]]
        for borrowed, value in self._borrowed.items():
            strong = _resolved(borrowed, weights)
            for values in bound:
                values[value.index] = strong
        return bound

    def run(self, bound: list[Values], inputs: list[list[Any]]) -> list[torch.Tensor]:
        lanes = [given + values[len(given) :] for given, values in zip(inputs, bound, strict=False)]
        for stage in self._stages:
            stage(lanes)
        return [self._result(values) for values in lanes]

    def _add_lane(self) -> None:
        values: Values = [None] * self._count
        for view, value in self._views.items():
            values[value.index] = view.of(self._buffers[view.buffer][len(self._lanes)])
        for call in self._setup:
            call(values)
        self._lanes.append(values)

    def _compile(self, weights: list[torch.Tensor], capture: Capture | None) -> list[Stage]:
        """Groups the ops into stages. One ends where C and torch take turns, or it has allocated enough."""
        tape = self._tape
        result = tape.result.buffer if isinstance(tape.result, View) else tape.result
        planned, allocation, allocated, most_allocated = [], 0, 0, 2 * getattr(result, "nbytes", 0)
        for op, last_used in zip(tape.ops, last_uses(tape.ops), strict=True):
            needed = sum(buffer.nbytes for buffer in tape.transient.intersection(op.writes))
            if needed and (allocated := allocated + needed) > most_allocated:
                allocation, allocated = allocation + 1, needed
            freed = [item for item in last_used if item is not result]
            product = row_product(op, weights) if self.lanes > 1 else None
            planned.append(_PlannedOp(op, freed, lowered(op) if library() else [], product, allocation))
        stages: list[Stage] = []
        for (is_native, _), group in itertools.groupby(planned, lambda op: (bool(op.instructions), op.allocation)):
            run = list(group)
            written = tape.transient.intersection(buffer for one in run for buffer in one.op.writes)
            stages += map(self._allocation, written - self._transient.keys())
            stages += [self._native_stage(run, weights)] if is_native else self._torch_stages(run, capture)
        return stages

    def _new_value(self) -> Value:
        self._count += 1
        return Value(self._count - 1)

    def _allocation(self, buffer: Any) -> Stage:
        index = self._transient.setdefault(buffer, self._new_value()).index

        def stage(lanes: list[Values]) -> None:
            for values, memory in zip(lanes, _allocate(buffer, len(lanes)), strict=True):
                values[index] = memory

        return stage

    def _dead(self, last_used: list[Buffer | Value]) -> list[int]:
        """The indices of the values to clear, so that their memory is freed."""
        values = (self._transient.get(item) if isinstance(item, Buffer) else item for item in last_used)
        return [value.index for value in values if value is not None]

    def _native_stage(self, run: list[_PlannedOp], weights: list[torch.Tensor]) -> Stage:
        bases: dict[int, int] = {}  # from a transient buffer's value to its number in the program, counted from 1

        def operand(view: View) -> Operand:
            buffer, offset = view.buffer, view.offset * view.dtype.itemsize
            if buffer.weight is not None:
                storage = weights[buffer.weight.position].untyped_storage()
                return Operand(storage.data_ptr() + offset, view.dtype, view.stride)
            if buffer in self._transient:
                base = bases.setdefault(self._transient[buffer].index, len(bases) + 1)
                return Operand(offset, view.dtype, view.stride, _lane_bytes(buffer), base)
            address = self._buffers[self._tape.homes[buffer]].data_ptr() + offset
            return Operand(address, view.dtype, view.stride, _lane_bytes(buffer))

        instructions = [instruction for planned in run for instruction in planned.instructions]
        self._instructions += [instruction for instruction in instructions if instruction.has_constant]
        program, count = encoded(instructions, operand), len(instructions)
        dead = self._dead([item for planned in run for item in planned.last_used])
        execute = library().run  # type: ignore[union-attr]
        describe = describer([instruction.source for instruction in instructions if instruction.source])

        def stage(lanes: list[Values]) -> None:
            parts, _alive = describe(lanes)
            execute(program, count, len(lanes), [lanes[0][index].data_ptr() for index in bases], parts)
            for index in dead:
                for values in lanes:
                    values[index] = None

        return stage

    def _torch_stages(self, run: list[_PlannedOp], capture: Capture | None) -> list[Stage]:
        stages: list[Stage] = []
        for is_stacked, group in itertools.groupby(run, lambda planned: planned.product is not None):
            ops = list(group)
            stages += map(self._stacked_stage, ops) if is_stacked else [self._lane_by_lane(ops, capture)]
        return stages

    def _stacked_stage(self, planned: _PlannedOp) -> Stage:
        assert planned.product is not None
        row, matrix, bias, result = (self._getter(self._argument(view)) for view in planned.product)
        alone, dead = self._call_of(planned.op, planned.last_used), self._dead(planned.last_used)

        def stage(lanes: list[Values]) -> None:
            if len(lanes) == 1:
                alone(lanes[0])
                return
            products = vendor.stacked(list(map(row, lanes)), matrix(lanes[0]), bias(lanes[0]) if bias else None)
            for values, product in zip(lanes, products, strict=True):
                result(values).copy_(product)
                for index in dead:
                    values[index] = None

        return stage

    def _lane_by_lane(self, run: list[_PlannedOp], capture: Capture | None) -> Stage:
        calls: list[Call] = []
        for is_fixed, group in itertools.groupby(run, lambda planned: self._is_fixed(planned.op)):
            group_calls = [self._call_of(planned.op, planned.last_used) for planned in group]
            calls += [capture(group_calls)] if capture and is_fixed else group_calls

        def stage(lanes: list[Values]) -> None:
            for lane, values in enumerate(lanes):
                try:
                    for call in calls:
                        call(values)
                except GuardFailed as failure:
                    failure.lane = lane
                    raise

        return stage

    def _is_fixed(self, op: Op) -> bool:
        return not op.is_eager and self._tape.transient.isdisjoint((*op.reads, *op.writes))

    def _argument(self, leaf: Any) -> Any:
        """Gives a `Value` to each part of the model, and to each view of a buffer that is kept. Other leaves stay."""
        table: dict
        if isinstance(leaf, Weight | weakref.ref) or is_weight(leaf):
            table = self._borrowed
        elif isinstance(leaf, View) and leaf.buffer not in self._tape.transient:
            table, leaf = self._views, leaf._replace(buffer=self._tape.homes[leaf.buffer])
        else:
            return leaf
        if leaf not in table:
            table[leaf] = self._new_value()
        return table[leaf]

    def _getter(self, tree: Any) -> Any:
        """A function that builds this argument from a lane's values, or None if it is the same in every replay."""
        if isinstance(tree, Value):
            return operator.itemgetter(tree.index)
        if isinstance(tree, View):
            index = self._transient[tree.buffer].index
            return lambda values: tree.of(values[index])
        getters = {leaf: self._getter(leaf) for leaf in leaves(tree) if isinstance(leaf, Value | View)}
        if not getters:
            return None
        return lambda values: mapped(tree, lambda leaf: getters[leaf](values) if type(leaf) in (Value, View) else leaf)

    def _call_of(self, op: Op, last_used: list[Buffer | Value]) -> Call:
        function, *arguments = in_place(op)
        args, kwargs = mapped(arguments, self._argument)
        by_place = [(place, getter) for place, getter in enumerate(map(self._getter, args)) if getter]
        by_name = [(name, getter) for name in kwargs if (getter := self._getter(kwargs[name]))]
        target = None if op.value is None else op.value.index
        dead = self._dead(last_used)

        def call(values: Values) -> None:
            given, named = list(args), dict(kwargs)
            for place, getter in by_place:
                given[place] = getter(values)
            for name, getter in by_name:
                named[name] = getter(values)
            result = function(*given, **named)
            if target is not None:
                values[target] = result
            for index in dead:
                values[index] = None

        return call


def _lane_bytes(buffer: Buffer) -> int:
    return -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT


def _allocate(buffer: Buffer, lanes: int) -> torch.Tensor:
    return torch.empty(lanes, _lane_bytes(buffer), dtype=torch.uint8, device=buffer.device)


def _resolved(borrowed: View | Weight | weakref.ref, weights: list[torch.Tensor]) -> Any:
    if isinstance(borrowed, weakref.ref):
        return borrowed()
    if isinstance(borrowed, Weight):
        return weights[borrowed.position]
    return borrowed.of_weights(weights)
