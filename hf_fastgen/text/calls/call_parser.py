"""Reads calls in one format. It accepts all that the grammar of a call allows, and any white space."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_fastgen.text.calls.argument_parser import ArgumentParser
from hf_fastgen.text.calls.call_format import ID_LENGTH, CallFormat, Parts, Slot
from hf_fastgen.text.calls.cursor import MARK, Cursor, Mismatch, Reading, any_of
from hf_fastgen.text.calls.notation import Notation
from hf_fastgen.text.calls.value_parser import ValueParser


@dataclass
class ParsedCall:
    name: str | None = None
    id: str | None = None
    arguments: list[str] = field(default_factory=list)  # pieces of JSON
    is_certain: bool = False  # its text can no longer turn out to be something else
    is_whole: bool = False


class CallParser:
    def __init__(
        self,
        cursor: Cursor,
        call_format: CallFormat,
        schemas: Mapping[str, Any],
        announce: Callable[[ParsedCall], object],
        name_commits: bool = True,
    ) -> None:
        """`announce` gets each call once it is certain: where its arguments begin if `name_commits`, or when whole."""
        self._cursor, self._format, self._schemas = cursor, call_format, schemas
        self._announce, self._name_commits = announce, name_commits
        self._json = ValueParser(cursor, Notation())
        self._call = ParsedCall()
        self.has_begun = False  # whether the text had a call, though that may be broken or cut short

    def _fixed(self, text: str) -> str:
        return self._cursor.loosely(self._format.words(text))

    def group(self) -> Reading[None]:
        """Reads calls that follow each other, from the format's head to the end of its tail."""
        cursor, separator = self._cursor, self._format.separator
        yield from cursor.expect(self._fixed(self._format.head))
        yield from self._any_call()
        while separator is not None:
            end = cursor.place
            if (yield from cursor.accept(self._fixed(separator))) is None:
                break
            try:
                yield from self._any_call()
            except Mismatch:
                if self._call.is_certain or (cursor.is_over and separator.strip()):
                    raise
                cursor.place = end
                break
        yield from cursor.expect(self._fixed(self._format.tail))
        yield from cursor.accept(self._fixed(self._format.ending))

    def _any_call(self) -> Reading[None]:
        start = self._cursor.place
        for parts in self._format.layouts:
            self._call, self._cursor.place = ParsedCall(), start
            try:
                yield from self._parts(parts)
                return
            except (Mismatch, RecursionError):
                if self._call.is_certain:
                    break
                self.has_begun |= self._cursor.is_over and self._name_commits and self._call.name is not None
        raise Mismatch

    def _commit(self) -> None:
        if not self._call.is_certain:
            self._call.is_certain = self.has_begun = True
            self._announce(self._call)

    def _parts(self, parts: Parts) -> Reading[None]:
        cursor, call = self._cursor, self._call
        for part in parts:
            if isinstance(part, str):
                yield from cursor.expect(self._fixed(part))
            elif part is Slot.NAME:
                call.name = (yield from cursor.expect(rf"\s*{any_of(self._schemas)}")).lstrip()
            elif part is Slot.ID:
                call.id = (yield from cursor.expect(rf"\s*[a-zA-Z0-9]{{{ID_LENGTH}}}")).lstrip()
            elif part is Slot.TOKEN:
                yield from cursor.accept(rf"\s*{MARK}")
            else:
                yield from self._object() if part is Slot.OBJECT else self._arguments()
        if call.name is None or not call.arguments:
            raise Mismatch
        self._commit()
        call.is_whole = True

    def _arguments(self) -> Reading[None]:
        call = self._call
        if call.name is not None and self._name_commits:
            self._commit()
        if self._format.argument_list is None:
            yield from self._json.value(call.arguments.append)
        else:
            schema = self._schemas[str(call.name)]
            yield from ArgumentParser(self._cursor, self._format, schema, call.arguments.append).arguments()

    def _object(self) -> Reading[None]:
        """Reads the JSON object around a call, whose keys may come in any order."""
        known = self._format.fields | dict.fromkeys(self._format.arguments_keys, Slot.ARGUMENTS)
        yield from self._cursor.expect(r"\s*\{")
        while True:
            key = yield from self._json.key()
            if key == "function" and self._format.may_have_type:
                yield from self._object()
            elif known.get(key) is Slot.ARGUMENTS and not self._call.arguments:
                yield from self._arguments()
            else:
                pieces: list[str] = []
                yield from self._json.value(pieces.append)
                self._field(key, json.loads("".join(pieces)))
            if (yield from self._cursor.expect(r"\s*[,}]")).endswith("}"):
                return

    def _field(self, key: str, value: Any) -> None:
        fields = {"type": "function"} if self._format.may_have_type else {}
        fields |= self._format.fields
        if fields.get(key) is Slot.NAME and isinstance(value, str) and value in self._schemas:
            self._call.name = value
        elif fields.get(key) is Slot.ID:
            self._call.id = value
        elif key not in fields or fields[key] != value:
            raise Mismatch
