"""`Proposer`: guesses for a batch."""

from typing import NamedTuple, Protocol


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that each token, and all before it, are right


class Proposer(Protocol):
    def observe(self, row: int, text: list[int]) -> None:
        """The loop has chosen the last token of `text`."""

    def propose(self, rows: list[int], texts: list[list[int]], most: list[int]) -> list[Draft]:
        """For each of these rows of the batch, at most so many tokens to follow its text."""
