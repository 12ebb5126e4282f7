"""Reads many texts a window at a time, and gives their answers lazily."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

T = TypeVar("T")


def windows(texts: Iterator[T], size: int) -> Iterator[list[T]]:
    """Lists of up to `size` texts."""
    while window := list(islice(texts, size)):
        yield window


def is_indexed(inputs: Any) -> bool:
    can_index = hasattr(inputs, "__getitem__") and not isinstance(inputs, Mapping | IterableDataset)
    return can_index and isinstance(inputs, Sized)


def entries_of(inputs: Any) -> Iterator[Any]:
    """By index where possible: a dataset need not end an iteration by itself, and may fail on one entry alone."""
    return map(inputs.__getitem__, range(len(inputs))) if is_indexed(inputs) else iter(inputs)


class Answers(Sequence):
    """Computes answers when they are read, and keeps none. `start` takes a position and the texts from there."""

    def __init__(self, start: Callable[[int, Any], Iterator[Any]], inputs: Any) -> None:
        self._start, self._inputs = start, inputs
        # A generator cannot begin again, so a second loop goes on with what the first has read ahead.
        self._only_pass = start(0, inputs) if isinstance(inputs, Iterator) else None

    def __iter__(self) -> Iterator[Any]:
        return self._only_pass or self._start(0, self._inputs)

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, index: Any) -> Any:
        positions = range(len(self))[index]
        if isinstance(positions, int):
            return next(self._start(positions, [self._inputs[positions]]))
        if positions.step != 1:
            return [self[position] for position in positions]
        return list(self._start(positions.start, [self._inputs[position] for position in positions]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)
