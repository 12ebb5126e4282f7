"""Guesses the next tokens from the text so far, and learns how far to trust them. No clock is read, so calls repeat."""

from collections.abc import Sequence

# The length of a match, longest first, and how often the token that followed it before comes again.
_PRIORS = {8: 0.85, 5: 0.7, 3: 0.5, 2: 0.35, 1: 0.2}
_PRIOR_WEIGHT, _DECAY = 3.0, 0.9
CONTEXT = max(_PRIORS)


class Guesser:
    """What last followed each n-gram. A look-up costs the same however long the text is."""

    def __init__(self, is_sampled: bool) -> None:
        self._following: dict[tuple[int, ...], int] = {}
        self._priors = {length: chance * (0.6 if is_sampled else 1) for length, chance in _PRIORS.items()}
        self._right, self._seen = dict.fromkeys(_PRIORS, 0.0), dict.fromkeys(_PRIORS, 0.0)

    def read(self, text: list[int]) -> None:
        for length in _PRIORS:
            ngrams = zip(*(text[start:] for start in range(length)), strict=False)
            self._following.update(zip(ngrams, text[length:], strict=False))

    def add(self, context: Sequence[int], token: int) -> None:
        """Note a real token. The guess that it would have had is judged, whether or not it was drafted."""
        if (found := self._guess(context)) is not None:
            guess, length = found
            self._right[length] = self._right[length] * _DECAY + (guess == token)
            self._seen[length] = self._seen[length] * _DECAY + 1
        self._following.update((tuple(context[-length:]), token) for length in _PRIORS)

    def _guess(self, context: Sequence[int]) -> tuple[int, int] | None:
        for length in _PRIORS:
            if length <= len(context) and (token := self._following.get(tuple(context[-length:]))) is not None:
                return token, length
        return None

    def draft(self, context: Sequence[int], most: int) -> tuple[list[int], list[float]]:
        """Tokens to follow `context`, each with the chance that it and all before it are right."""
        text, chances = list(context[-CONTEXT:]), [1.0]
        while len(chances) <= most and chances[-1] > 0.1 and (found := self._guess(text)) is not None:
            token, length = found
            right = self._right[length] + self._priors[length] * _PRIOR_WEIGHT
            chances.append(chances[-1] * right / (self._seen[length] + _PRIOR_WEIGHT))
            text.append(token)
        return text[len(text) + 1 - len(chances) :], chances[1:]
