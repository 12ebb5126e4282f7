"""`Symbol`: a length that changes from step to step. All that the model does with it goes on the tape."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from hf_fastgen.runtime.replay.tape import Value


class Symbol(torch.SymInt):
    """torch's functions take a `SymInt` for an integer. No `int` would do: Python reads one without telling it."""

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


Sizes = tuple[tuple[int, bool], ...]  # of each dimension, with whether it varies


def varying_dims(shape: torch.Size, operands: list[Sizes], varying: set[int], fixed: set[int]) -> tuple[bool, ...]:
    """A guess at the dimensions of an op's result that change from step to step. Guards catch a wrong one.

    `varying` and `fixed` are the sizes and integers among the op's arguments.
    """
    flags = []
    for dim, size in enumerate(shape, -len(shape)):
        aligned = [own[dim][1] for own in operands if len(own) >= -dim and own[dim][0] == size]
        if aligned:
            flags.append(all(aligned))
        else:
            flags.append(bool(varying) and size != 1 and (size in varying or size not in fixed))
    return tuple(flags)
