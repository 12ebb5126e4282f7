"""Reads many texts a window at a time, and gives their answers lazily."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def windows(texts: Iterator[T], size: int) -> Iterator[list[T]]:
    """Lists of up to `size` texts. The texts before a faulty one are served before its error is raised."""
    while True:
        window: list[T] = []
        try:
            window.extend(islice(texts, size))
        except Exception:
            if window:
                yield window
            raise
        if not window:
            return
        yield window


def entries_of(inputs: Any) -> Iterator[Any]:
    """A PyTorch dataset need not end an iteration by itself."""
    is_indexed = isinstance(inputs, torch.utils.data.Dataset) and not hasattr(inputs, "__iter__")
    return (inputs[index] for index in range(len(inputs))) if is_indexed else iter(inputs)


class Answers(Sequence):
    """Computes answers when they are read, and keeps none. `start` takes a position and the texts from there."""

    def __init__(self, start: Callable[[int, Any], Iterator[Any]], inputs: Any) -> None:
        self._start, self._inputs = start, inputs

    def __iter__(self) -> Iterator[Any]:
        return self._start(0, self._inputs)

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
