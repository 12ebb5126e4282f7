"""Regular expressions for the ways in which a string can spell a character, in JSON or in another quote."""

import functools
from collections.abc import Iterable

from hf_fastgen.text.calls.notation import JSON_QUOTE, Quote

Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends

_ALL: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": r"\x2f", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_OFTEN_ESCAPED: Ranges = tuple((ord(mark), ord(mark)) for mark in "&'<>")  # by encoders whose JSON may go into HTML
NOTHING = r"[^\x00-\x{10ffff}]"


def either(parts: Iterable[str]) -> str:
    return f"(?:{'|'.join(list(parts) or [NOTHING])})"


def _within(ranges: Ranges, bounds: Ranges) -> list[tuple[int, int]]:
    overlaps = ((max(low, first), min(high, last)) for low, high in ranges for first, last in bounds)
    return [(low, high) for low, high in overlaps if low <= high]


def _split(low: int, high: int, base: int) -> list[tuple[int, int, int, int]]:
    """A range as blocks, each a range of quotients by `base` and a range of remainders."""
    (first, start), (last, end) = divmod(low, base), divmod(high, base)
    if first == last:
        return [(first, last, start, end)]
    blocks = [(first, first, start, base - 1)] if start else []
    whole_first, whole_last = first + bool(start), last - (end < base - 1)
    if whole_first <= whole_last:
        blocks.append((whole_first, whole_last, 0, base - 1))
    return blocks if whole_last == last else [*blocks, (last, last, 0, end)]


def _hexadecimal(low: int, high: int, width: int = 4) -> str:
    if not width:
        return ""
    parts = []
    for first, last, start, end in _split(low, high, 16 ** (width - 1)):
        digits = {letter for digit in range(first, last + 1) for letter in f"{digit:x}{digit:X}"}
        parts.append(f"[{''.join(sorted(digits))}]{_hexadecimal(start, end, width - 1)}")
    return either(parts) if len(parts) > 1 else parts[0]


def _unicode_escapes(ranges: Ranges) -> list[str]:
    escapes = [f"u{_hexadecimal(*pair)}" for pair in _within(ranges, ((0, 0xD7FF), (0xE000, 0xFFFF)))]
    for low, high in _within(ranges, ((0x10000, 0x10FFFF),)):
        for first, last, start, end in _split(low - 0x10000, high - 0x10000, 0x400):
            leading, trailing = _hexadecimal(0xD800 + first, 0xD800 + last), _hexadecimal(0xDC00 + start, 0xDC00 + end)
            escapes.append(rf"u{leading}\\u{trailing}")
    return escapes


def _python_escapes(ranges: Ranges) -> list[str]:
    """Those that JSON lacks."""
    escapes = [f"x{_hexadecimal(*pair, 2)}" for pair in _within(ranges, ((0, 0xFF),))]
    escapes += [f"U{_hexadecimal(*pair, 8)}" for pair in _within(ranges, _ALL)]
    return escapes + ["'"] * any(low <= ord("'") <= high for low, high in ranges)


def _unescaped(quote: Quote) -> Ranges:
    if quote.escapes != "python":
        return _UNESCAPED if quote.escapes else _ALL
    return (0, ord(quote.closing) - 1), (ord(quote.closing) + 1, 0x5B), *_UNESCAPED[2:]


@functools.lru_cache(4096)
def one_of(ranges: Ranges, quote: Quote, in_any_spelling: bool = False) -> str:
    """Matches one character in `ranges`. Printable ASCII gets only its usual escapes, unless `in_any_spelling`."""
    plain = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in _within(ranges, _unescaped(quote)))
    parts = [f"[{plain}]"] if plain else []
    if quote.escapes is None:
        return either(parts)
    is_printable = all(low >= 0x20 and high < 0x7F for low, high in ranges) and not in_any_spelling
    by_code = tuple(_within(ranges, _OFTEN_ESCAPED)) if is_printable else ranges
    escapes = _unicode_escapes(by_code) + (_python_escapes(by_code) if quote.escapes == "python" else [])
    for character, escape in _SHORT_ESCAPES.items():
        if any(low <= ord(character) <= high for low, high in ranges):
            escapes.append(escape)
    return either([*parts, rf"\\{either(escapes)}"] if escapes else parts)


def any_character(quote: Quote = JSON_QUOTE) -> str:
    return one_of(_ALL, quote)


def literal(text: str, quote: Quote = JSON_QUOTE, in_any_spelling: bool = False) -> str:
    """Matches what stands between the quotes of that string."""
    parts = []
    for character in text:
        is_plain = character.isascii() and character.isalnum() and not in_any_spelling
        parts.append(character if is_plain else one_of(((ord(character), ord(character)),), quote, in_any_spelling))
    return "".join(parts)


def verbatim(text: str) -> str:
    """Matches that very text."""
    return "".join(mark if mark.isalnum() else rf"\x{{{ord(mark):x}}}" for mark in text)
