"""The grammar of a reply that may call tools, in llguidance's Lark syntax."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from hf_fastgen.controls.constraints.grammar.source import source_of
from hf_fastgen.controls.constraints.schema.rules import Rules
from hf_fastgen.controls.constraints.schema.source import require_size
from hf_fastgen.controls.constraints.tools.call_grammar import PUNCTUATION, TERMINALS, CallGrammar, either, literal
from hf_fastgen.options.tools import ToolUse
from hf_fastgen.text.calls.call_format import CallFormat
from hf_fastgen.text.schema.arguments import arguments_schema

# llguidance keeps the byte FF for itself.
_TERMINALS = {**TERMINALS, "BYTES": r"/[\x00-\xFE]+/", "BLANK": r"/[ \t\r\n]+/"}


def tool_source(use: ToolUse, call_format: CallFormat, special_ids: Collection[int], eos_ids: Collection[int]) -> str:
    """A JSON list: the grammar of a reply, that of a thought with calls, each tool's schema, and JSON's punctuation."""
    if call_format.argument_list or call_format.channels:
        raise ValueError("Cannot use `tools`: the chat template has another format.")
    schemas = {name: _checked_schema(name, schema) for name, schema in use.parameters.items()}
    of_reply = of_thought = _ReplyGrammar(use, call_format, special_ids, eos_ids).text()
    if use.must_call:  # the reply then has no free text, but a thought has
        of_thought = _ReplyGrammar(use, call_format, special_ids, eos_ids, is_thought=True).text()
    used = {} if use.choice == "none" else schemas
    source = json.dumps([of_reply, of_thought, used, list(PUNCTUATION.values())], ensure_ascii=False)
    require_size("tools", len(source))
    return source


def _checked_schema(name: str, schema: Any) -> dict[str, Any]:
    given = schema or {}
    try:
        is_object = isinstance(schema, Mapping | None) and given.get("type", "object") == "object"
        # `json_schema` would also take a schema inside a wrapper, which the finished call is not checked against.
        if not is_object or json.loads(source_of("json_schema", given)).keys() != given.keys():
            raise ValueError("they have to be the JSON schema of an object.")
    except ValueError as error:
        raise ValueError(f"Cannot use `tools`: in the parameters of {name!r}, {error}") from None
    return arguments_schema(schema)


class _ReplyGrammar:
    """Writes the grammar of free text and groups of calls. A group is the format's head, its calls and its tail."""

    def __init__(
        self,
        use: ToolUse,
        call_format: CallFormat,
        special_ids: Collection[int],
        eos_ids: Collection[int],
        is_thought: bool = False,
    ) -> None:
        self._use, self._format, self._special_ids = use, call_format, special_ids
        self._has_only_calls = use.must_call and not is_thought
        self._rules = Rules()
        self._calls = CallGrammar(call_format, list(use.parameters), self._rules)
        self._lines = [f"{name}: {body}" for name, body in _TERMINALS.items()]
        self._is_parallel = use.is_parallel and use.forced_name is None and call_format.separator is not None

        self._tail = call_format.tail
        for text, token in call_format.tokens.items():
            if token in eos_ids:  # the processor lets a row end, and not its grammar
                self._tail = self._tail.partition(text)[0].rstrip()
        # Where each call has its own tag, each is a group, so text may come between them.
        separator = "".join((call_format.separator or "").split())
        repeats_tag = call_format.is_marked and separator == "".join((call_format.tail + call_format.head).split())
        self._has_separator = self._is_parallel and not repeats_tag

    def text(self) -> str:
        start = self._tagged_reply() if self._format.is_marked else self._untagged_reply()
        if self._use.choice != "none":
            self._lines.append(f"call: {self._calls.any_call()}")
        while self._rules.build_next():
            pass
        return "\n".join(['%llguidance {"allow_invalid_utf8": true}', str(self._rules.text(start)), *self._lines])

    def _group_end(self) -> str:
        """What follows a group's first call."""
        first, last = self._format.parts[0], self._format.parts[-1]
        separator = self._calls.fixed(self._format.separator or "", after=last, before=first)
        more = f"({separator} call)*" if self._has_separator else ""
        return f"{more} {self._calls.fixed(self._tail, after=last)}" if self._tail.strip() else more

    def _first_group(self) -> str:
        """The group of a reply that has to begin with a call. White space may come between a thought and it."""
        return rf"/[ \n]{{1,2}}/? {self._calls.head()} call {self._group_end()}"

    def _special(self) -> str | None:
        """The special tokens that free text may have, if there are any."""
        others = sorted(set(self._special_ids) - {self._format.tokens.get(self._format.opening)})
        return f"<[{','.join(map(str, others))}]>" if others else None

    def _tagged_reply(self) -> str:
        opener = self._format.opening
        special = self._special()
        if (token := self._format.tokens.get(opener)) in self._special_ids:
            self._lines.append(f"text: (BYTES | {special})*" if special else "text: BYTES?")
            opening = f"text <[{token}]>"
        else:
            runs = f"(TEXT? {special})*" if special else ""
            self._lines += [f"OPENED: BYTES? {literal(opener)}", "TEXT: BYTES & ~(OPENED BYTES?)"]
            self._lines += ["opened[lazy]: OPENED", f"text: {runs} TEXT?"]
            opening = f"{runs} opened"
        if self._use.choice == "none":
            return "text"
        group = f"({opening} {self._calls.head(opener)} call {self._group_end()})"
        if self._has_separator and not self._tail.strip():  # text could not be told from the next call
            return f"{self._first_group()} GAP?" if self._has_only_calls else f"{group} | text"
        if self._has_only_calls:  # the reply may end after white space, which is how a text would have begun
            more = f"(GAP? {self._calls.head()} call {self._group_end()})* GAP?"
            return f"{self._first_group()} {more}" if self._is_parallel else self._first_group()
        return f"{group}* text" if self._is_parallel else f"{group}? text"

    def _untagged_reply(self) -> str:
        """Without a tag, a call counts only at the start of the reply, once its text has reached a tool's name."""
        # Text after a call does not begin as another call would.
        marks = {*"{[,;", *((self._format.separator or "") + self._format.head).strip()[:1]}
        self._lines.append(f"AFTER: BYTES & ~(BLANK? {either(map(literal, sorted(marks)))} BYTES?)")
        if self._has_only_calls:
            return f"{self._first_group()} GAP?" if self._is_parallel else self._first_group()
        terminals, first_calls = [], []
        for number, (start, rest) in enumerate(self._calls.openings().items()):
            self._lines += [f"OPENED{number}: BLANK? {start}", f"opened{number}[lazy]: OPENED{number}"]
            terminals.append(f"OPENED{number}")
            first_calls.append(f"opened{number} {rest}")
        self._lines.append(f"TEXT: BYTES & ~({either(terminals)} BYTES?)")
        special = self._special()
        lead = f"{special}*" if special else ""
        text = f"(TEXT ({special} BYTES?)*)?" if special else "TEXT?"
        if self._use.choice == "none":
            return f"{lead} {text}"
        return f"{lead} ({text} | {either(first_calls)} {self._group_end()} AFTER?)"
