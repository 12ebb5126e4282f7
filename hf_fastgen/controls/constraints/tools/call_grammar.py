"""The grammar of one tool call in a chat template's format, in llguidance's Lark syntax."""

import json
from itertools import groupby
from typing import Any

from hf_fastgen.controls.constraints.schema.members import MemberRules, Members
from hf_fastgen.controls.constraints.schema.rules import Rules
from hf_fastgen.controls.constraints.tools.symbols import GAP, NAME, PUNCTUATION, Symbols, either, literal
from hf_fastgen.text.calls.call_format import ID_LENGTH, CallFormat, Parts, Slot

TERMINALS = {**PUNCTUATION, "GAP": GAP, "ID": f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/", "QUOTED_ID": '/"/ ID /"/'}
_TYPE = r'("\"type\"" COLON "\"function\"" COMMA)?'
_WRAPPER = r'"\"function\"" COLON OPEN'


def _json(value: Any) -> str:
    """That value, with or without escapes for what is not ASCII."""
    return either(map(literal, sorted({json.dumps(value), json.dumps(value, ensure_ascii=False)})))


class CallGrammar:
    """Builds Lark expressions for calls, and adds the rules that they need to `rules`.

    The arguments of tool n are the grammar `@arguments{n}`, which is compiled from that tool's schema.
    """

    def __init__(self, call_format: CallFormat, names: list[str], symbols: Symbols, rules: Rules) -> None:
        self._format, self._names, self._symbols, self._rules = call_format, names, symbols, rules
        self._json_slots = () if call_format.argument_list else (Slot.ARGUMENTS, Slot.OBJECT)

    def fixed(
        self, text: str, after: Slot | str | None = None, before: Slot | str | None = None, name: str = ""
    ) -> str:
        """A fixed text that comes `after` one part and `before` another. White space is free beside JSON."""
        if after in self._json_slots and not text[:1].isspace():
            text = " " + text
        if before in self._json_slots and not text[-1:].isspace():
            text += " "
        return self._symbols.fixed(text, name)

    def head(self, written: str = "") -> str:
        """The format's head, without the start of it that is already `written`."""
        return self.fixed(self._format.head.lstrip().removeprefix(written), before=self._format.parts[0])

    def any_call(self) -> str:
        numbers = range(len(self._names))
        if self._format.parts != (Slot.OBJECT,):
            return either(self._parts(number, parts) for number in numbers for parts in self._format.layouts)
        fields = either(self._object(number, has_name=False) for number in numbers)
        if self._format.may_have_type:
            return f"OPEN {_TYPE} ({fields} | {_WRAPPER} {fields} CLOSE)"
        return f"OPEN {fields}"

    def openings(self) -> dict[str, str]:
        """For a format without a tag: maps each text that shows a call has begun to the rest of that call.

        Where it can, that text is a terminal that ends with a tool's whole name.
        """
        if not self._has_plain_start():
            first = self._format.words(self._format.head.lstrip())[0]
            return {literal(first): f"{self.head(first)} {self.any_call()}"}
        head, parts = self.head(), self._format.parts
        rests = {}
        for number, name in enumerate(self._names):
            if parts != (Slot.OBJECT,):  # the word after the name shows that it is whole
                word = self._format.words(str(parts[1]))[0]
                later_parts = str(parts[1]).removeprefix(word), *parts[2:]
                rests[f"{head} {literal(name + word)}"] = self._parts(number, later_parts)
                continue
            name_field = self._field(self._format.key_of(Slot.NAME), number)
            other_fields = self._object(number, has_name=True)
            if self._format.may_have_type:
                rests[f"{head} OPEN {_TYPE} {name_field}"] = other_fields
                rests[f"{head} OPEN {_TYPE} {_WRAPPER} {name_field}"] = f"{other_fields} CLOSE"
            else:
                rests[f"{head} OPEN {name_field}"] = other_fields
        return rests

    def _has_plain_start(self) -> bool:
        """Whether a terminal can reach past the name. It can hold neither an added token nor the arguments."""
        words, parts = self._format.words(self._format.head), self._format.parts
        if parts != (Slot.OBJECT,):
            if parts[0] is not Slot.NAME or not parts[1]:
                return False
            words.append(self._format.words(str(parts[1]))[0])
        return self._format.tokens.keys().isdisjoint(words)

    def _parts(self, number: int, parts: Parts) -> str:
        """Those parts of one tool's call.

        The name is one terminal with the text around it. Otherwise `to=upload` would be lost beside `to=user`.
        """
        joined: list[Any] = []
        for is_text, run in groupby((NAME if part is Slot.NAME else part for part in parts), lambda p: type(p) is str):
            pieces = list(run)
            joined += ["".join(map(str, pieces))] if is_text else pieces
        return " ".join(
            self._slot(number, part) if isinstance(part, Slot) else self.fixed(part, after, before, self._names[number])
            for after, part, before in zip((None, *joined), joined, (*joined[1:], None), strict=False)
        )

    def _slot(self, number: int, slot: Slot) -> str:
        if slot is Slot.OBJECT:
            return f"OPEN {self._object(number, has_name=False)}"
        if slot is Slot.TOKEN:
            return f"{special}?" if (special := self._symbols.special(but=self._format.tokens)) else ""
        return "ID" if slot is Slot.ID else f"@arguments{number}"

    def _field(self, key: str, number: int) -> str:
        """One key of the object around a tool's call, with its value."""
        value = self._format.fields[key]
        keys = self._format.arguments_keys if value is Slot.ARGUMENTS else [key]
        slots = {Slot.NAME: _json(self._names[number]), Slot.ARGUMENTS: f"@arguments{number}", Slot.ID: "QUOTED_ID"}
        return f"{either(map(_json, keys))} COLON {slots[value] if isinstance(value, Slot) else _json(value)}"

    def _object(self, number: int, has_name: bool) -> str:
        """The fields of one tool's call in any order, and the closing brace. With `has_name`, that has come first."""

        def rule_of(key: str) -> str:
            return self._rules.rule((number, key), lambda: [[self._field(key, number)]])

        keys = [key for key, value in self._format.fields.items() if not (has_name and value is Slot.NAME)]
        members = MemberRules(self._rules, Members(required=list(map(rule_of, keys))), "COMMA", "CLOSE")
        return self._rules.rule(members, lambda: [members.symbols(is_first=not has_name)])
