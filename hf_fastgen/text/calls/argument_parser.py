"""Reads arguments that are written one by one, and gives each the type that the tool's schema asks for."""

import itertools
import json
from typing import Any

from hf_fastgen.text.calls.call_format import CallFormat
from hf_fastgen.text.calls.cursor import Cursor, Mismatch, Reading
from hf_fastgen.text.calls.value_parser import ValueParser, Write, escaped
from hf_fastgen.text.schema.arguments import argument_types, type_of
from hf_fastgen.text.schema.validation import why_invalid

_NO_STRING = r"[-0-9\[{]|[tT]rue|[fF]alse|null|None"  # how the other values begin
_MOST_READINGS = 256  # of one call, that are tried against its schema


class ArgumentParser:
    """Where strings have no quotes, `7` may be a number or a string. The schema decides, and prefers the number."""

    def __init__(self, cursor: Cursor, call_format: CallFormat, schema: dict[str, Any], write: Write) -> None:
        assert call_format.argument_list is not None
        self._cursor, self._words, self._list = cursor, call_format.words, call_format.argument_list
        self._schema, self._output = schema, write
        self._values = ValueParser(cursor, self._list.notation)
        self._written: list[str] = []
        self._held: list[list[str]] = []  # the readings of each piece of JSON, from the first that has two

    def arguments(self) -> Reading[None]:
        """Writes them as a JSON object."""
        cursor, key_quote = self._cursor, self._list.key
        close, separator = (cursor.loosely(self._words(text)) for text in (self._list.close, self._list.separator))
        before_key = rf"\s*{cursor.exactly(key_quote.opening)}"
        self._write("{")
        comma = ""
        while not (yield from cursor.accept(close)):
            yield from cursor.expect((separator if comma else "") + before_key)
            key = yield from self._values.text(key_quote)
            self._write(f'{comma}"{escaped(key)}": ')
            yield from self._value(argument_types(self._schema, key))
            comma = ", "
        self._write("}")
        self._output(self._valid_reading() if self._held else "")

    def _write(self, piece: str) -> None:
        if self._held:
            self._held[-1] = [reading + piece for reading in self._held[-1]]
        else:
            self._written.append(piece)
            self._output(piece)

    def _value(self, types: set[str]) -> Reading[None]:
        cursor, other = self._cursor, self._list.other
        start = cursor.place
        quote = yield from self._values.opened(self._list.quotes)
        if quote is None or (quote == other and "string" not in types):
            cursor.place = start
            yield from cursor.expect(cursor.exactly(other.opening))
            yield from self._values.value(self._write)
            yield from cursor.expect(cursor.exactly(other.closing))
        elif quote == other and types != {"string"} and (yield from cursor.peek(_NO_STRING)):
            text = yield from self._values.text(quote)
            value = self._as_other(text)
            if value is None or type_of(json.loads(value)) not in types:
                self._write(f'"{escaped(text)}"')
            else:
                self._held.append([value, f'"{escaped(text)}"'])
        else:
            yield from self._values.string(quote, self._write)

    def _as_other(self, text: str) -> str | None:
        """The JSON of the value that is written as `text`, if there is one."""
        cursor, pieces = Cursor(), list[str]()
        cursor.text, cursor.is_over = text, True
        try:
            next(ValueParser(cursor, self._list.notation).value(pieces.append), None)
        except Mismatch:
            return None
        return "".join(pieces) if cursor.place == len(text) else None

    def _valid_reading(self) -> str:
        """The first reading of the held pieces with which the call fits its schema, or else the very first."""
        start = "".join(self._written)
        readings = list(map("".join, itertools.islice(itertools.product(*self._held), _MOST_READINGS)))
        valid = (rest for rest in readings if why_invalid(json.loads(start + rest), self._schema) is None)
        return next(valid, readings[0])
