"""`Executable`: a tape with buffers of its own, which one thread at a time may run."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hf_fastgen.replay.in_place import in_place
from hf_fastgen.replay.lean import LeanTape, last_uses
from hf_fastgen.replay.tape import Buffer, Op, Value, View, leaves, mapped

Call = Callable[[list[Any]], Any]  # takes the tape's values
Capture = Callable[[list[Call]], Call]  # makes one call of a run of ops with fixed shapes
_BYTES_OF_AN_OP = 2048  # in Python's objects, on the tape and here


class Executable:
    """Between calls it refers to the model weakly. `bind` gives the strong references that a call holds."""

    def __init__(self, tape: LeanTape, capture: Capture | None = None) -> None:
        self._tape, self._count = tape, tape.values
        self.is_checked = False
        self.nbytes = tape.nbytes + _BYTES_OF_AN_OP * len(tape.ops)
        self._borrowed: dict[View | weakref.ref, Value] = {}  # weights and modules
        self._transient: dict[Buffer, Value] = {}
        self._views: dict[View, torch.Tensor] = {}
        with torch.inference_mode(False):
            self._bases = {home: _bytes(home) for home in set(tape.homes.values())}
        with torch._C._DisableAutocast():
            for op in tape.setup:
                self._call_of(op, [])([])
        self._calls = self._compile(capture)
        self._result = self._getter(self._argument(tape.result))

    def bind(self) -> list[Any]:
        """The values that every replay starts from."""
        values: list[Any] = [None] * self._count
        for borrowed, value in self._borrowed.items():
            if isinstance(borrowed, View):
                values[value.index] = _weight(borrowed)
            else:
                values[value.index] = borrowed()
        return values

    def run(self, bound: list[Any], inputs: list[Any]) -> torch.Tensor:
        values = inputs + bound[len(inputs) :]
        for call in self._calls:
            call(values)
        return self._result(values)

    def _compile(self, capture: Capture | None) -> list[Call]:
        tape, calls = self._tape, []
        kept = tape.result.buffer if isinstance(tape.result, View) else tape.result
        pairs = zip(tape.ops, last_uses(tape.ops), strict=True)
        for is_fixed, run in itertools.groupby(pairs, lambda pair: self._is_fixed(pair[0])):
            own: list[Call] = []
            for op, ending in run:
                own += [self._allocation(one) for one in op.writes if one in tape.transient - self._transient.keys()]
                own.append(self._call_of(op, [one for one in ending if one is not kept]))
            calls += [capture(own)] if capture and is_fixed else own
        return calls

    def _is_fixed(self, op: Op) -> bool:
        return not op.is_eager and self._tape.transient.isdisjoint((*op.reads, *op.writes))

    def _new_value(self) -> Value:
        self._count += 1
        return Value(self._count - 1)

    def _allocation(self, buffer: Any) -> Call:
        value = self._transient[buffer] = self._new_value()
        return lambda values: operator.setitem(values, value.index, _bytes(buffer))

    def _argument(self, leaf: Any) -> Any:
        """A tensor in place of a view of a fixed buffer, and a value in place of what the model owns."""
        if isinstance(leaf, weakref.ref) or (isinstance(leaf, View) and leaf.buffer.weight is not None):
            if leaf not in self._borrowed:
                self._borrowed[leaf] = self._new_value()
            return self._borrowed[leaf]
        if isinstance(leaf, View) and leaf.buffer not in self._transient:
            view = leaf._replace(buffer=self._tape.homes[leaf.buffer])
            if view not in self._views:
                self._views[view] = view.of(self._bases[view.buffer])
            return self._views[view]
        return leaf

    def _getter(self, tree: Any) -> Any:
        """A function from the values to an argument. None if it is the same in every replay."""
        if isinstance(tree, Value):
            return operator.itemgetter(tree.index)
        if isinstance(tree, View):
            index = self._transient[tree.buffer].index
            return lambda values: tree.of(values[index])
        getters = {leaf: self._getter(leaf) for leaf in leaves(tree) if isinstance(leaf, Value | View)}
        if not getters:
            return None
        return lambda values: mapped(tree, lambda leaf: getters[leaf](values) if type(leaf) in (Value, View) else leaf)

    def _call_of(self, op: Op, ending: list[Buffer | Value]) -> Call:
        function, *arguments = in_place(op)
        args, kwargs = mapped(arguments, self._argument)
        by_place = [(place, getter) for place, getter in enumerate(map(self._getter, args)) if getter]
        by_name = [(name, getter) for name in kwargs if (getter := self._getter(kwargs[name]))]
        if not (by_place or by_name or op.is_eager):
            fixed = functools.partial(function, *args, **kwargs)
            return lambda _: fixed()
        target = (op.value or self._new_value()).index
        freed = [self._transient.get(one, one) for one in ending]  # type: ignore[arg-type]
        dead = [one.index for one in freed if isinstance(one, Value)] + [target] * (op.value is None)

        def call(values: list[Any]) -> None:
            given, named = list(args), dict(kwargs)
            for place, getter in by_place:
                given[place] = getter(values)
            for name, getter in by_name:
                named[name] = getter(values)
            values[target] = function(*given, **named)
            for index in dead:
                values[index] = None

        return call


def _bytes(buffer: Buffer) -> torch.Tensor:
    return torch.empty(-(-buffer.nbytes // 16) * 16, dtype=torch.uint8, device=buffer.device)


def _weight(view: View) -> torch.Tensor:
    weight = view.buffer.weight()  # type: ignore[misc]
    is_whole = (weight.dtype, weight.shape, weight.stride(), weight.storage_offset()) == view[1:]
    return weight if is_whole else view.of(weight)
