"""Learns how a template writes arguments that are no JSON object, by comparing samples."""

import json
import os

from hf_fastgen.text.calls.learning.samples import KEY, OTHER_KEY, STRING, Samples
from hf_fastgen.text.calls.notation import JSON_QUOTES, PYTHON_QUOTES, ArgumentList, Notation, Quote
from hf_fastgen.text.turns import TAG

_NUMBER = 7707
_AWKWARD = "'\"\\\n<&"  # characters that a template may escape


def _common_start(*texts: str) -> str:
    return os.path.commonprefix(texts)


def _split(turn: str | None, *words: str) -> list[str]:
    """The texts around those words. Raises a ValueError unless the turn has them all, in that order."""
    texts = [turn or ""]
    for word in words:
        before, after = texts.pop().split(word, 1)
        texts += before, after
    return texts


def learn_arguments(samples: Samples) -> ArgumentList:
    """Raises a ValueError if the samples lack a key or a value."""
    turn = samples.calls({KEY: STRING, OTHER_KEY: STRING})
    start, before_string, between, _, end = _split(turn, KEY, STRING, OTHER_KEY, STRING)
    _, before_number, after_number = _split(samples.calls({KEY: _NUMBER}), KEY, str(_NUMBER))

    shared = _common_start(start[::-1], between[::-1])[::-1]
    before_key = shared[shared.rfind("<") :] if "<" in shared else shared.lstrip()
    between = between.removesuffix(before_key)
    closing = _common_start(between, end)
    closing = closing.rstrip() or closing
    rest = end.removeprefix(closing)
    separator = between.removeprefix(closing)
    close = rest[: _word_end(rest)]
    after_key = _common_start(before_string, before_number)
    if not (closing and close.strip() and after_key):
        raise ValueError("nothing ends a key, a string or the arguments")

    plain = Quote(before_string.removeprefix(after_key), closing)
    _, before, written, after = _split(samples.calls({KEY: STRING + _AWKWARD + STRING}), KEY, STRING, STRING)
    awkward = Quote(before.removeprefix(after_key), after.removesuffix(rest))
    followers = separator[:1] + close[:1]
    quotes = _quotes(plain, written, followers) if awkward == plain else (awkward, plain)
    other = Quote(before_number.removeprefix(after_key), after_number.removesuffix(rest))
    return ArgumentList(Quote(before_key, after_key), quotes, other, _notation(samples), separator, close)


def _word_end(text: str) -> int:
    """Where the first tag of a text ends, or else its first character that is no white space."""
    start = len(text) - len(text.lstrip())
    return text.index(">", start) + 1 if text.startswith("<", start) else start + 1


def _quotes(quote: Quote, written: str, followers: str) -> tuple[Quote, ...]:
    """The quotes of a template that puts `quote` around a string, and has `written` the awkward characters so."""
    if quote.opening not in ("'", '"') or quote.closing != quote.opening:
        return (quote,)
    if written != _AWKWARD:
        return JSON_QUOTES if written == json.dumps(_AWKWARD)[1:-1] else PYTHON_QUOTES
    # Its strings may hold their own quote, as in 'it's'. The other quote stays as Python has it.
    others = [other for other in PYTHON_QUOTES if other.opening != quote.opening]
    return Quote(quote.opening, quote.closing, followers=followers), *others


def _notation(samples: Samples) -> Notation:
    """How the values within a list or an object are written."""
    _, before, after = _split(samples.calls({KEY: [STRING]}), KEY, STRING)
    opening, closing = before.rpartition("[")[2].strip(), after.partition("]")[0].strip()
    _, before_key, after_key, _ = _split(samples.calls({KEY: {OTHER_KEY: _NUMBER}}), KEY, OTHER_KEY, str(_NUMBER))
    bare_key = Quote("", after_key.strip()) if before_key.rstrip().endswith("{") else None
    quotes = (Quote(opening, closing),) if TAG.fullmatch(opening) else JSON_QUOTES if opening == '"' else PYTHON_QUOTES
    return Notation(quotes, bare_key, has_python_constants=True)
