"""`Symbol`: a length that changes from step to step. All that the model does with it goes on the tape."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from hf_fastgen.runtime.replay.tape import Value


class Symbol(torch.SymInt):
    """A `SymInt`, which torch accepts as an integer. Python would read a subclass of `int` without telling it."""

    def __init__(self, recorder: Any, value: Value, number: int) -> None:
        self.recorder, self.value, self.number = recorder, value, number

    def __index__(self) -> int:
        self.recorder.guard(self.value, self.number)
        return self.number

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(int(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __repr__(self) -> str:
        return repr(self.number)


def _method(function: Callable, is_reflected: bool) -> Callable:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float | Symbol):
            return NotImplemented
        return self.recorder.eager(function, (other, self) if is_reflected else (self, other), {})

    return method


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
    setattr(Symbol, f"__{_name}__", _method(getattr(operator, _name), False))
    setattr(Symbol, f"__r{_name}__", _method(getattr(operator, _name), True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Symbol, f"__{_name}__", _method(getattr(operator, _name), False))


Sizes = tuple[tuple[int, bool], ...]  # each dimension's size, and whether that varies


def varying_dims(shape: torch.Size, operands: list[Sizes], varying: set[int], fixed: set[int]) -> tuple[bool, ...]:
    """A guess at the dimensions of an op's result that change from step to step. Guards catch a wrong one.

    `varying` and `fixed` are the sizes and integers among the op's arguments.
    """
    flags = []
    for dim, size in enumerate(shape, -len(shape)):
        # Operands that have this size in the same dimension, counted from the end, decide.
        sizes_here = [sizes[dim] for sizes in operands if len(sizes) >= -dim]
        aligned = [varies for operand_size, varies in sizes_here if operand_size == size]
        if aligned:
            flags.append(all(aligned))
        else:
            flags.append(bool(varying) and size != 1 and (size in varying or size not in fixed))
    return tuple(flags)
