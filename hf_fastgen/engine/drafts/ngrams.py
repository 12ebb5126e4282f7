"""Guesses the next tokens from the text so far, and learns how far to trust them. No clock is read, so calls repeat."""

from collections.abc import Sequence
from itertools import takewhile

from hf_fastgen.engine.drafts.proposer import Draft, HitRate, Proposer

# The length of a match, longest first, and how often the token that followed it before comes again.
_PRIORS = {8: 0.85, 5: 0.7, 3: 0.5, 2: 0.35, 1: 0.2}
_CONTEXT = max(_PRIORS)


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
        """Note a real token. The guess that it would have had is judged, whether or not it was drafted."""
        if (found := self._guess(context)) is not None:
            guess, length = found
            self._rates[length].add(guess == token)
        self._following.update((tuple(context[-length:]), token) for length in _PRIORS)

    def _guess(self, context: Sequence[int]) -> tuple[int, int] | None:
        for length in _PRIORS:
            if length <= len(context) and (token := self._following.get(tuple(context[-length:]))) is not None:
                return token, length
        return None

    def draft(self, context: Sequence[int], most: int) -> Draft:
        text, chances = list(context[-_CONTEXT:]), [1.0]
        while len(chances) <= most and chances[-1] > 0.1 and (found := self._guess(text)) is not None:
            token, length = found
            chances.append(chances[-1] * self._rates[length].value)
            text.append(token)
        return Draft(text[len(text) + 1 - len(chances) :], chances[1:])


class NgramProposer(Proposer):
    def __init__(self, indexes: list[NgramIndex], vocabulary: int) -> None:
        """An index for each row. The samples of a prompt share one."""
        self._indexes, self._vocabulary = indexes, vocabulary

    def observe(self, row: int, text: list[int]) -> None:
        self._indexes[row].add(text[-_CONTEXT - 1 : -1], text[-1])

    def propose(self, rows: list[int], texts: list[list[int]], most: list[int]) -> list[Draft]:
        drafts = []
        for row, text, room in zip(rows, texts, most, strict=True):
            tokens, chances = self._indexes[row].draft(text, room)
            valid = list(takewhile(lambda token: 0 <= token < self._vocabulary, tokens))
            drafts.append(Draft(valid, chances[: len(valid)]))
        return drafts
