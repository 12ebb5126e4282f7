"""The answers for many texts, computed when they are read."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any


class Answers(Sequence):
    """Keeps no answer. `start` takes a first position and the texts from there on, and yields their answers."""

    def __init__(self, start: Callable[[int, Any], Iterator[Any]], inputs: Any) -> None:
        self._start, self._inputs = start, inputs
        # An iterator cannot begin again, so a second loop over the answers goes on where the first one stopped.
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
