"""Finds the tool calls in a reply's text."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from hf_fastgen.text.calls.call_format import ID_LENGTH, CallFormat, Slot

# A special token stands in the text as a mark: one lone surrogate. Decoding gives none, so no other tokens spell it.
_FIRST_MARK = 0xD800
MARKS = re.compile("[\ud800-\udfff]")
_BLANK = re.compile(r"\s*")
_ID = re.compile(f"[a-zA-Z0-9]{{{ID_LENGTH}}}")


@dataclass
class ParsedCall:
    name: str
    arguments: Any
    id: str | None
    repeated_keys: list[str]


@dataclass
class Group:
    """Calls that follow each other, and where their text lies. That includes a last one that was cut short."""

    calls: list[ParsedCall]
    start: int
    end: int


class CallParser:
    """Reads calls in one format. It accepts all that the grammar of a call allows, and any white space."""

    def __init__(self, call_format: CallFormat, names: Collection[str], special_ids: Collection[int]) -> None:
        self._format = call_format
        self._names = names
        specials = [token for token in call_format.tokens.values() if token in special_ids]
        self._marks = {token: chr(code) for code, token in enumerate(specials, _FIRST_MARK + 1)}
        self._name = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def mark_of(self, special_id: int) -> str:
        return self._marks.get(special_id, chr(_FIRST_MARK))

    def _pattern(self, fixed: str) -> re.Pattern:
        """Matches a fixed text of the format, with any white space before each of its words."""
        words = [word for word in self._format.words(fixed) if not word.isspace()]
        marked = [self._marks.get(self._format.tokens.get(word, -1), word) for word in words]
        return re.compile("".join(rf"\s*{re.escape(word)}" for word in marked))

    def groups(self, text: str) -> Iterator[Group]:
        """Yields each group. An opener that no call follows is text, but the last one is a call that was cut short."""
        head = self._pattern(self._format.head)
        if not self._format.is_tagged:
            start = len(text) - len(re.sub(rf"^(\s|{MARKS.pattern})*", "", text))
            if (found := head.match(text, start)) and (group := self._group(text, start, found.end())):
                yield group
            return
        end, unfinished = 0, None
        for found in re.finditer(head.pattern.removeprefix(r"\s*"), text):
            if found.start() < end:
                continue
            if group := self._group(text, found.start(), found.end()):
                end, unfinished = group.end, None
                yield group
            else:
                unfinished = Group([], found.start(), len(text))
        if unfinished:
            yield unfinished

    def _group(self, text: str, start: int, place: int) -> Group | None:
        """The group whose head lies between `start` and `place`. None if no whole call follows that head."""
        separator = self._format.separator
        calls = []
        while found := self._call(text, place):
            call, end = found
            calls.append(call)
            if separator is None or not (gap := self._pattern(separator).match(text, end)):
                break
            place = gap.end()
        if not calls:
            return None
        tail = self._pattern(self._format.tail).match(text, end)
        is_cut_short = not found and bool(separator and separator.strip()) and not self._format.is_tagged
        return Group(calls, start, tail.end() if tail and not is_cut_short else len(text))

    def _call(self, text: str, place: int) -> tuple[ParsedCall, int] | None:
        """The call that begins at `place`, and where it ends."""
        values: dict[Slot, Any] = {}
        repeated_keys: list[str] = []
        for part in self._format.parts:
            if isinstance(part, str):
                if not (found := self._pattern(part).match(text, place)):
                    return None
                place = found.end()
                continue
            place = _BLANK.match(text, place).end()  # type: ignore[union-attr]
            if part in (Slot.ARGUMENTS, Slot.OBJECT):
                try:
                    values[part], place = _decoder(repeated_keys).raw_decode(text, place)
                except (ValueError, RecursionError):
                    return None
            elif found := (self._name if part is Slot.NAME else _ID).match(text, place):
                values[part], place = found[0], found.end()
            else:
                return None
        if Slot.OBJECT in values:
            values = self._slots_in(values[Slot.OBJECT])
        name = values.get(Slot.NAME)
        if not isinstance(name, str) or name not in self._names or Slot.ARGUMENTS not in values:
            return None
        return ParsedCall(name, values[Slot.ARGUMENTS], values.get(Slot.ID), repeated_keys), place

    def _slots_in(self, fields: Any) -> dict[Slot, Any]:
        """The value of each slot in a call's JSON object. Empty if the object has a key that no call has."""
        if not isinstance(fields, dict):
            return {}
        if self._format.may_have_type:
            if fields.get("type") == "function":
                del fields["type"]
            if list(fields) == ["function"]:
                return self._slots_in(fields["function"])
        known = self._format.fields | dict.fromkeys(self._format.arguments_keys, Slot.ARGUMENTS)
        if not fields.keys() <= known.keys():
            return {}
        return {known[key]: value for key, value in fields.items() if isinstance(known[key], Slot)}


def _decoder(repeated_keys: list[str]) -> json.JSONDecoder:
    """A decoder that adds to `repeated_keys` each key that an object has twice, and refuses NaN and Infinity."""

    def object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                repeated_keys.append(key)
            members[key] = value
        return members

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    return json.JSONDecoder(object_pairs_hook=object_of, parse_constant=refuse)
