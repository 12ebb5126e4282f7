"""Reads a value in a dialect of JSON, and writes it as JSON while it reads."""

import json
from collections.abc import Callable

from hf_fastgen.text.calls.cursor import MARK, Cursor, Mismatch, Reading, any_of, compiled
from hf_fastgen.text.calls.notation import PYTHON_CONSTANTS, Notation, Quote

Write = Callable[[str], object]

_SCALAR = r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?"
_PAIR = r"u[dD][89abAB]\p{AHex}{2}\\u[dD][c-fC-F]\p{AHex}{2}"
_ESCAPE = rf"""\\(?:{_PAIR}|x\p{{AHex}}{{2}}|u\p{{AHex}}{{4}}|U00(?:0\p{{AHex}}|10)\p{{AHex}}{{4}}|["'\\/bfnrt])"""


def escaped(text: str) -> str:
    """What stands between the quotes of that string in JSON."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _unescaped(escape: str) -> str:
    character = chr(int(escape[2:], 16)) if escape[1] in "xU" else json.loads(f'"{escape}"'.replace("\\'", "'"))
    if compiled(MARK).match(character):  # half of a pair
        raise Mismatch
    return character


class ValueParser:
    def __init__(self, cursor: Cursor, notation: Notation) -> None:
        self._cursor, self._notation = cursor, notation

    def value(self, write: Write) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.accept(r"\s*")
        if quote := (yield from self.opened(self._notation.quotes)):
            yield from self.string(quote, write)
        elif bracket := (yield from cursor.accept(r"[\[{]")):
            yield from self._container(bracket, write)
        else:
            word = yield from cursor.expect(r"[-+.\w]+")
            word = PYTHON_CONSTANTS.get(word, word) if self._notation.has_python_constants else word
            if not compiled(_SCALAR).fullmatch(word):
                raise Mismatch
            write(word)

    def _container(self, bracket: str, write: Write) -> Reading[None]:
        close, comma = "]" if bracket == "[" else "}", ""
        write(bracket)
        while not (yield from self._cursor.accept(rf"\s*\{close}")):
            if comma:
                yield from self._cursor.expect(r"\s*,")
            write(comma if bracket == "[" else f'{comma}"{escaped((yield from self.key()))}": ')
            yield from self.value(write)
            comma = ", "
        write(close)

    def key(self) -> Reading[str]:
        """Reads an object's key and its colon."""
        yield from self._cursor.accept(r"\s*")
        if (quote := self._notation.bare_key or (yield from self.opened(self._notation.quotes))) is None:
            raise Mismatch
        key = yield from self.text(quote)
        if not self._notation.bare_key:
            yield from self._cursor.expect(r"\s*:")
        return key

    def opened(self, quotes: tuple[Quote, ...]) -> Reading[Quote | None]:
        """The first of the quotes that opens here."""
        for quote in quotes:
            if (yield from self._cursor.accept(self._cursor.exactly(quote.opening))) is not None:
                return quote
        return None

    def string(self, quote: Quote, write: Write) -> Reading[None]:
        write('"')
        yield from self.characters(quote, lambda text: write(escaped(text)))
        write('"')

    def text(self, quote: Quote) -> Reading[str]:
        pieces: list[str] = []
        yield from self.characters(quote, pieces.append)
        return "".join(pieces)

    def characters(self, quote: Quote, take: Write) -> Reading[None]:
        """Gives `take` the text within a quote that has been opened, and moves past its closing."""
        cursor = self._cursor
        closing = cursor.exactly(quote.closing)
        end = closing + (any_of(quote.followers) if quote.followers else "")

        def take_plain(start: int, stop: int) -> None:
            if compiled(MARK).search(cursor.text, start, stop):
                raise Mismatch
            take(cursor.text[start:stop])

        while (yield from cursor.until(rf"{end}|\\" if quote.escapes else end, take_plain)) == "\\":
            take(_unescaped((yield from cursor.expect(_ESCAPE))))
        yield from cursor.expect(closing)
