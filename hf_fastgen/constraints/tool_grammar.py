"""The grammar of a reply that may call tools, in llguidance's Lark syntax."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from hf_fastgen.constraints.grammar_source import source_of
from hf_fastgen.constraints.schema.members import MemberRules, Members
from hf_fastgen.constraints.schema.rules import Rules
from hf_fastgen.constraints.schema.source import require_size
from hf_fastgen.options.tools import ToolUse
from hf_fastgen.text.call_format import ID_LENGTH, CallFormat, Slot
from hf_fastgen.text.schema.arguments import arguments_schema

# White space within a call: a space, or a line break with its indentation. Given more, a model may write it for ever.
_GAP = r"(?: |\n(?: {1,40}|\t{1,10})?)"
_MARKS = {
    "COMMA": f"/ ?,{_GAP}?/",
    "COLON": "/ ?: ?/",
    "OPEN_ARRAY": rf"/\[{_GAP}?/",
    "CLOSE_ARRAY": rf"/{_GAP}?\]/",
    "OPEN": rf"/\{{{_GAP}?/",
    "CLOSE": rf"/{_GAP}?\}}/",
}
_TERMINALS = {
    **_MARKS,
    "GAP": rf"/{_GAP}|\n\n/",
    "BYTES": r"/[\x00-\xFE]+/",  # llguidance keeps the byte FF for itself
    "BLANK": r"/[ \t\r\n]+/",
    "ID": f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/",
    "QUOTED_ID": '/"/ ID /"/',
}
_TYPE = r'("\"type\"" COLON "\"function\"" COMMA)?'
_WRAPPER = r'"\"function\"" COLON OPEN'
_JSON_SLOTS = Slot.ARGUMENTS, Slot.OBJECT


def tool_source(use: ToolUse, call_format: CallFormat, special_ids: Collection[int], eos_ids: Collection[int]) -> str:
    """As JSON: the reply's grammar, by tool the schemas that it calls `@arguments0` and so on, and their marks."""
    schemas = {name: _checked_schema(name, schema) for name, schema in use.parameters.items()}
    lark = _ReplyGrammar(use, call_format, special_ids, eos_ids).text()
    source = json.dumps([lark, {} if use.choice == "none" else schemas, list(_MARKS.values())], ensure_ascii=False)
    require_size("tools", len(source))
    return source


def _checked_schema(name: str, schema: Any) -> dict[str, Any]:
    try:
        is_object = isinstance(schema, Mapping | None) and (schema or {}).get("type", "object") == "object"
        # `json_schema` would also take a schema inside a wrapper, which the finished call is not checked against.
        if not is_object or json.loads(source_of("json_schema", schema or {})).keys() != (schema or {}).keys():
            raise ValueError("they have to be the JSON schema of an object.")
    except ValueError as error:
        raise ValueError(f"Cannot use `tools`: in the parameters of {name!r}, {error}") from None
    return arguments_schema(schema)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def _json(value: Any) -> str:
    """That value, with or without escapes for what is not ASCII."""
    return _either(map(_literal, sorted({json.dumps(value), json.dumps(value, ensure_ascii=False)})))


class _ReplyGrammar:
    """Free text and groups of calls. A group is the format's head, its calls and its tail."""

    def __init__(
        self, use: ToolUse, call_format: CallFormat, special_ids: Collection[int], eos_ids: Collection[int]
    ) -> None:
        self._use, self._format, self._special_ids = use, call_format, special_ids
        self._names, self._rules = list(use.parameters), Rules()
        self._lines = [f"{name}: {body}" for name, body in _TERMINALS.items()]
        self._is_parallel = use.is_parallel and use.forced_name is None and call_format.separator is not None
        # White space is free on both sides of JSON.
        self._before = " " if call_format.parts[0] in _JSON_SLOTS else ""
        after = " " if call_format.parts[-1] in _JSON_SLOTS else ""

        separator, tail = call_format.separator or "", call_format.tail
        for text, token in call_format.tokens.items():
            tail = tail.partition(text)[0] if token in eos_ids else tail
        self._has_tail = bool(tail.strip())
        # Where each call has its own tag, each is a group, so text may come between them.
        repeats_head = "".join(separator.split()) == "".join((call_format.tail + call_format.head).split())
        self._has_separator = self._is_parallel and not (call_format.is_tagged and repeats_head)
        more = f"({self._fixed(after + separator + self._before)} call)*" if self._has_separator else ""
        self._group_end = f"{more} {self._fixed((after + tail).rstrip())}"

    def text(self) -> str:
        start = self._tagged_reply() if self._format.is_tagged else self._untagged_reply()
        if self._use.choice != "none":
            self._lines.append(f"call: {self._any_call()}")
        while self._rules.build_next():
            pass
        return "\n".join(['%llguidance {"allow_invalid_utf8": true}', str(self._rules.text(start)), *self._lines])

    def _fixed(self, text: str) -> str:
        """An added token has to be written as that token. White space may differ from the template's."""
        tokens, symbols = self._format.tokens, []
        for word in self._format.words(text):
            if word in tokens:
                symbols.append(f"<[{tokens[word]}]>")
            else:
                symbols.append(f"(GAP | {_literal(word)})?" if word.isspace() else _literal(word))
        return " ".join(symbols)

    def _special(self) -> str | None:
        """The special tokens that free text may have, if there are any."""
        others = sorted(set(self._special_ids) - {self._format.tokens.get(self._format.opener)})
        return f"<[{','.join(map(str, others))}]>" if others else None

    def _first_group(self) -> str:
        """For a reply that has to begin with a call."""
        return rf"/[ \n]{{1,2}}/? {self._fixed(self._format.head.lstrip() + self._before)} call {self._group_end}"

    def _tagged_reply(self) -> str:
        opener, special = self._format.opener, self._special()
        if (token := self._format.tokens.get(opener)) in self._special_ids:
            self._lines.append(f"text: (BYTES | {special})*" if special else "text: BYTES?")
            opening = f"text <[{token}]>"
        else:
            runs = f"(TEXT? {special})*" if special else ""
            self._lines += [f"OPENED: BYTES? {_literal(opener)}", "TEXT: BYTES & ~(OPENED BYTES?)"]
            self._lines += ["opened[lazy]: OPENED", f"text: {runs} TEXT?"]
            opening = f"{runs} opened"
        rest = self._fixed(self._format.head.lstrip().removeprefix(opener) + self._before)
        group = f"({opening} {rest} call {self._group_end})"
        if self._use.choice == "none":
            return "text"
        if self._has_separator and not self._has_tail:  # text could not be told from the next call
            return self._first_group() if self._use.must_call else f"{group} | text"
        if self._use.must_call:
            return f"{self._first_group()} {group}* text" if self._is_parallel else self._first_group()
        return f"{group}* text" if self._is_parallel else f"{group}? text"

    def _untagged_reply(self) -> str:
        """A call counts only at the start, where its text up to a tool's name commits to it."""
        # Text after a call does not begin as another call would.
        marks = {*"{[,;", ((self._format.separator or "") + self._format.head + "{").strip()[0]}
        self._lines.append(f"AFTER: BYTES & ~(BLANK? {_either(map(_literal, sorted(marks)))} BYTES?)")
        if self._use.must_call:
            return f"{self._first_group()} AFTER?" if self._is_parallel else self._first_group()
        ways = self._ways_to_commit()
        self._lines += [f"OPENED{number}: BLANK? {start}" for number, start in enumerate(ways)]
        self._lines += [f"opened{number}[lazy]: OPENED{number}" for number in range(len(ways))]
        self._lines.append(f"TEXT: BYTES & ~({_either(f'OPENED{number}' for number in range(len(ways)))} BYTES?)")
        special = self._special()
        lead, text = (f"{special}*", f"(TEXT ({special} BYTES?)*)?") if special else ("", "TEXT?")
        if self._use.choice == "none":
            return f"{lead} {text}"
        first_call = _either(f"opened{number} {rest}" for number, rest in enumerate(ways.values()))
        return f"{lead} ({text} | {first_call} {self._group_end} AFTER?)"

    def _ways_to_commit(self) -> dict[str, str]:
        """Each text that commits to a call where no tag does, with the rest of that call."""
        head, ways = self._fixed(self._format.head.lstrip() + self._before), {}
        if "<[" in head:  # a terminal cannot have a token in it
            rest = self._format.head.lstrip().removeprefix(first := self._format.head.split()[0])
            return {_literal(first): f"{self._fixed(rest + self._before)} call"}
        for number in range(len(self._names)):
            if not self._format.fields:
                symbols = self._parts(number)
                # The name is known to be whole with the text that follows it.
                end = self._format.parts.index(Slot.NAME) + 2
                start = " ".join(symbols[:end])
                if end > len(symbols) or start.endswith(")?") or "<[" in start or "@arguments" in start:
                    return {self._fixed(self._format.head.strip()): "GAP? call"}
                ways[f"{head} {start}"] = " ".join(symbols[end:])
                continue
            name, rest = self._field(self._format.key_of(Slot.NAME), number), self._object(number, has_name=True)
            if not self._format.may_have_type:
                ways[f"{head} OPEN {name}"] = rest
                continue
            ways[f"{head} OPEN {_TYPE} {name}"] = rest
            ways[f"{head} OPEN {_TYPE} {_WRAPPER} {name}"] = f"{rest} CLOSE"
        return ways

    def _any_call(self) -> str:
        numbers = range(len(self._names))
        if not self._format.fields:
            return _either(" ".join(self._parts(number)) for number in numbers)
        self._lines.append(f"fields: {_either(self._object(number, has_name=False) for number in numbers)}")
        return f"OPEN {_TYPE} (fields | {_WRAPPER} fields CLOSE)" if self._format.may_have_type else "OPEN fields"

    def _parts(self, number: int) -> list[str]:
        """The parts of one tool's call, in a format that has no object around them."""
        slots = {Slot.NAME: _literal(self._names[number]), Slot.ARGUMENTS: f"@arguments{number}", Slot.ID: "ID"}
        parts, symbols = self._format.parts, []
        for place, part in enumerate(parts):
            if isinstance(part, Slot):
                symbols.append(slots[part])
            else:
                before, after = (" " if parts[other] in _JSON_SLOTS else "" for other in (place - 1, place + 1))
                symbols.append(self._fixed(before + part + after))
        return symbols

    def _field(self, key: str, number: int) -> str:
        """One key of the object around a tool's call, with its value."""
        value = self._format.fields[key]
        keys = self._format.arguments_keys if value is Slot.ARGUMENTS else [key]
        slots = {Slot.NAME: _json(self._names[number]), Slot.ARGUMENTS: f"@arguments{number}", Slot.ID: "QUOTED_ID"}
        return f"{_either(map(_json, keys))} COLON {slots[value] if isinstance(value, Slot) else _json(value)}"

    def _object(self, number: int, has_name: bool) -> str:
        """The fields of one tool's call in any order, and the closing brace. With `has_name`, that has come first."""

        def rule_of(key: str) -> str:
            return self._rules.rule((number, key), lambda: [[self._field(key, number)]])

        keys = [key for key, value in self._format.fields.items() if not (has_name and value is Slot.NAME)]
        members = MemberRules(self._rules, Members(required=list(map(rule_of, keys))), "COMMA", "CLOSE")
        return self._rules.rule(members, lambda: [members.symbols(is_first=not has_name)])
