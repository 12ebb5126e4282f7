"""`Proposer`: guesses for a batch."""

from typing import NamedTuple


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that each token, and all before it, are right

    @property
    def gain(self) -> float:
        """The tokens that are expected to be right."""
        return sum(self.chances)

    def cut(self, length: int) -> "Draft":
        return Draft(self.tokens[: max(length, 0)], self.chances[: max(length, 0)])


class Proposer:
    """This one guesses nothing. A text is a row's prompt and reply so far, and may go on with earlier guesses."""

    def observe(self, row: int, text: list[int]) -> None:
        """The loop has chosen the last token of `text`."""

    def propose(self, rows: list[int], texts: list[list[int]], most: list[int]) -> list[Draft]:
        """For each of these rows of the batch, at most so many tokens to follow its text. Called once a pass."""
        return [Draft([], []) for _ in rows]

    def allowed_length(self, row: int, text: list[int]) -> int:
        """Of `text`, up to the first guess that the row's constraint bans."""
        return len(text)


class HitRate:
    """How often a kind of guess is right. It starts at `prior`, and recent guesses count most."""

    _PRIOR_WEIGHT = 3.0

    def __init__(self, prior: float, decay: float = 0.9) -> None:
        self._prior, self._decay, self._right, self._seen = prior, decay, 0.0, 0.0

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
