"""Guesses the next tokens from the n-grams of the text so far, and learns how far to trust such guesses."""

from collections.abc import Sequence
from itertools import takewhile

from hf_fastgen.engine.drafts.proposer import Draft, HitRate, Proposer

# The length of a match, longest first, and how often the token that followed it before comes again.
_PRIORS = {8: 0.85, 5: 0.7, 3: 0.5, 2: 0.35, 1: 0.2}
_CONTEXT = max(_PRIORS)
_LEAST_CHANCE = 0.1  # a draft ends once it is less likely than this


class NgramIndex:
    """What last followed each n-gram. A look-up costs the same however long the text is."""

    def __init__(self, is_sampled: bool) -> None:
        self._following: dict[tuple[int, ...], int] = {}
        self._rates = {length: HitRate(chance * (0.6 if is_sampled else 1)) for length, chance in _PRIORS.items()}

    def read(self, text: list[int]) -> None:
        for length in _PRIORS:
            ngrams = zip(*(text[start:] for start in range(length)), strict=False)
            self._following.update(zip(ngrams, text[length:], strict=False))

    def add(self, context: Sequence[int], token: int) -> None:
        """Notes a real token, and whether the index would have guessed it, even if no draft was made."""
        if (found := self._guess(context)) is not None:
            guess, length = found
            self._rates[length].add(guess == token)
        self._following.update((tuple(context[-length:]), token) for length in _PRIORS)

    def _guess(self, context: Sequence[int]) -> tuple[int, int] | None:
        """The token that followed the longest known end of `context`, and the length of that match."""
        for length in _PRIORS:
            if length <= len(context) and (token := self._following.get(tuple(context[-length:]))) is not None:
                return token, length
        return None

    def draft(self, context: Sequence[int], most: int) -> Draft:
        text, chances = list(context[-_CONTEXT:]), [1.0]
        while len(chances) <= most and chances[-1] > _LEAST_CHANCE and (found := self._guess(text)) is not None:
            token, length = found
            chances.append(chances[-1] * self._rates[length].value)
            text.append(token)
        return Draft(text[len(text) + 1 - len(chances) :], chances[1:])


class NgramProposer(Proposer):
    def __init__(self, indexes: list[NgramIndex], vocabulary: int) -> None:
        """`indexes` has an entry for each row. The samples of a prompt share one."""
        self._indexes, self._vocabulary = indexes, vocabulary

    def observe(self, row: int, text: list[int]) -> None:
        self._indexes[row].add(text[-_CONTEXT - 1 : -1], text[-1])

    def propose(self, rows: list[int], texts: list[list[int]], most: list[int]) -> list[Draft]:
        drafts = []
        for row, text, room in zip(rows, texts, most, strict=True):
            draft = self._indexes[row].draft(text, room)
            valid = list(takewhile(lambda token: 0 <= token < self._vocabulary, draft.tokens))
            drafts.append(draft.cut(len(valid)))
        return drafts
