"""`Proposer`: guesses for a batch."""

from typing import NamedTuple


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each token, the probability that it and all before it are right

    @property
    def gain(self) -> float:
        """The expected number of right tokens."""
        return sum(self.chances)

    def cut(self, length: int) -> "Draft":
        return Draft(self.tokens[: max(length, 0)], self.chances[: max(length, 0)])


class Proposer:
    """The base class guesses nothing. A text is a row's prompt and reply so far, and may end in earlier guesses."""

    def observe(self, row: int, text: list[int]) -> None:
        """The loop has chosen the last token of `text`."""

    def propose(self, rows: list[int], texts: list[list[int]], most: list[int]) -> list[Draft]:
        """Returns a draft for each of these rows, no longer than its entry in `most`. It is called once a pass."""
        return [Draft([], []) for _ in rows]

    def allowed_length(self, row: int, text: list[int]) -> int:
        """The length of `text` up to the first guess that the row's constraint bans."""
        return len(text)


class HitRate:
    """How often a kind of guess is right. It starts at `prior`, and recent guesses count most."""

    _PRIOR_WEIGHT = 3.0

    def __init__(self, prior: float, decay: float = 0.9) -> None:
        self._prior, self._decay = prior, decay
        self._right = self._seen = 0.0

    @property
    def value(self) -> float:
        return (self._right + self._prior * self._PRIOR_WEIGHT) / (self._seen + self._PRIOR_WEIGHT)

    def add(self, is_right: bool) -> None:
        self.fade(self._decay)
        self._right += is_right
        self._seen += 1

    def fade(self, share: float) -> None:
        self._right *= share
        self._seen *= share


Guess = tuple[int, HitRate | None]  # a drafted token, and the rate that has to learn whether it was right
