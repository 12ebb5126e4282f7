"""The grammar of a reply that may call tools, in llguidance's Lark syntax."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from hf_fastgen.controls.constraints.grammar.source import source_of
from hf_fastgen.controls.constraints.schema.formulas import require_type
from hf_fastgen.controls.constraints.schema.rules import Rules
from hf_fastgen.controls.constraints.schema.source import require_size
from hf_fastgen.controls.constraints.tools.argument_grammar import ListSyntax
from hf_fastgen.controls.constraints.tools.call_grammar import TERMINALS, CallGrammar
from hf_fastgen.controls.constraints.tools.source import ToolSource
from hf_fastgen.controls.constraints.tools.symbols import Symbols, either, literal
from hf_fastgen.options.tools import ToolUse
from hf_fastgen.text.calls.call_format import CallFormat, Channels
from hf_fastgen.text.schema.arguments import arguments_schema

# llguidance keeps the byte FF for itself.
_TERMINALS = {**TERMINALS, "BYTES": r"/[\x00-\xFE]+/", "BLANK": r"/[ \t\r\n]+/"}
_AFTER_THOUGHT = r"/[ \n]{1,2}/?"


def tool_source(
    use: ToolUse, call_format: CallFormat, special_ids: Collection[int], eos_ids: Collection[int]
) -> ToolSource:
    schemas = tuple((name, _checked_schema(name, schema)) for name, schema in use.parameters.items())
    answer_schema = None if use.answer_schema is None else source_of("json_schema", use.answer_schema)
    symbols = Symbols(call_format, special_ids)
    of_reply = of_thought = _ReplyGrammar(use, call_format, symbols, eos_ids).text()
    if use.must_call or answer_schema:  # the reply then has no free text, but a thought has
        of_thought = _ReplyGrammar(use, call_format, symbols, eos_ids, is_thought=True).text()
    used = () if use.mode == "none" else schemas
    require_size("tools", len(of_reply) + sum(len(schema) for _, schema in used))
    syntax = ListSyntax.of(call_format.argument_list, symbols) if call_format.argument_list else None
    return ToolSource(of_reply, of_thought, used, syntax, answer_schema)


def _checked_schema(name: str, schema: Any) -> str:
    given = schema or {}
    try:
        kind = given.get("type", "object") if isinstance(schema, Mapping | None) else None
        if isinstance(kind, str):
            require_type(kind, "#/type")
        # `json_schema` would also take a schema inside a wrapper, which the finished call is not checked against.
        if kind != "object" or json.loads(source_of("json_schema", given)).keys() != given.keys():
            raise ValueError("they have to be the JSON schema of an object.")
    except ValueError as error:
        raise ValueError(f"Cannot use `tools`: in the parameters of {name!r}, {error}") from None
    return json.dumps(arguments_schema(schema), ensure_ascii=False)


class _ReplyGrammar:
    """Writes the grammar of free text and groups of calls. A group is the format's head, its calls and its tail."""

    def __init__(
        self,
        use: ToolUse,
        call_format: CallFormat,
        symbols: Symbols,
        eos_ids: Collection[int],
        is_thought: bool = False,
    ) -> None:
        self._use, self._format, self._symbols, self._eos_ids = use, call_format, symbols, eos_ids
        self._has_json = use.answer_schema is not None and not (use.must_call or is_thought)
        self._has_text = is_thought or not (use.must_call or self._has_json)
        self._rules = Rules()
        self._calls = CallGrammar(call_format, list(use.parameters), symbols, self._rules)
        self._lines = [f"{name}: {body}" for name, body in _TERMINALS.items()]
        self._is_parallel = use.is_parallel and not use.is_forced and call_format.separator is not None
        self._tail = self._before_eos(call_format.tail)
        # Where each call has its own tag, each is a group, so text may come between them.
        separator = "".join((call_format.separator or "").split())
        repeats_tag = call_format.tag and separator == "".join((call_format.tail + call_format.head).split())
        self._has_separator = self._is_parallel and not repeats_tag

    def text(self) -> str:
        if self._format.channels:
            start = self._messages(self._format.channels)
        elif self._has_text:
            start = self._tagged_reply() if self._format.tag else self._untagged_reply()
        else:
            start = f"{_AFTER_THOUGHT} ({self._only_calls()}{' | @answer' * self._has_json})"
        if self._use.mode != "none":
            self._lines.append(f"call: {self._calls.any_call()}")
        while self._rules.build_next():
            pass
        return "\n".join(['%llguidance {"allow_invalid_utf8": true}', str(self._rules.text(start)), *self._lines])

    def _before_eos(self, text: str) -> str:
        """The processor lets a row end, and not its grammar."""
        for word, token in self._format.tokens.items():
            if token in self._eos_ids:
                text = text.partition(word)[0].rstrip()
        return text

    def _separator(self) -> str:
        return self._calls.fixed(self._format.separator or "", self._format.parts[-1], self._format.parts[0])

    def _last_call_end(self) -> str:
        return self._calls.fixed(self._tail, after=self._format.parts[-1]) if self._tail.strip() else ""

    def _group_end(self) -> str:
        """What follows a group's first call."""
        return f"({self._separator()} call)* " * self._has_separator + self._last_call_end()

    def _only_calls(self) -> str:
        """A reply without text. It may end after white space, which is how a text would have begun."""
        group = f"{self._calls.head()} call {self._group_end()}"
        if not self._is_parallel:
            return group
        return f"{group} (GAP? {group})* GAP?" if self._groups_repeat() else f"{group} GAP?"

    def _groups_repeat(self) -> bool:
        """Whether anything may follow a group. Without a tail, that could not be told from the group's next call."""
        return bool(self._format.tag and (self._tail.strip() or not self._has_separator))

    def _text_through(self, tag: str) -> str:
        """Free text and then that tag. It adds the rule `text`, for free text that lacks the tag."""
        lead, *rest = self._symbols.at_special_tokens(tag)
        special = self._symbols.special(but=rest[:1])
        if rest:
            self._lines.append(f"text: (BYTES | {special})*" if special else "text: BYTES?")
            self._lines += [f"LEAD: BYTES? {literal(lead)}"] if lead else []
            return f"text {'LEAD' if lead else ''} {self._symbols.fixed(''.join(rest))}"
        runs = f"(TEXT? {special})*" if special else ""
        self._lines += [f"OPENED: BYTES? {literal(tag)}", "TEXT: BYTES & ~(OPENED BYTES?)"]
        self._lines += ["opened[lazy]: OPENED", f"text: {runs} TEXT?"]
        return f"{runs} opened"

    def _tagged_reply(self) -> str:
        opening = self._text_through(self._format.opening)
        if self._use.mode == "none":
            return "text"
        group = f"({opening} {self._calls.head(self._format.opening)} call {self._group_end()})"
        if not self._groups_repeat():
            return f"{group} | text"
        return f"{group}* text" if self._is_parallel else f"{group}? text"

    def _messages(self, channels: Channels) -> str:
        """A turn in which each text and each call is a message with a header."""
        fixed = self._symbols.fixed
        earlier, last = [], []  # the messages that another may follow, each with its separator, and the others
        if self._use.mode != "none":
            ending = fixed(self._before_eos(self._format.ending))
            earlier += [f"call {self._separator()}"] if self._is_parallel else []
            last.append(f"call {self._last_call_end()}" + (f" ({ending})?" if ending else ""))
        if self._has_json:
            closing = self._before_eos(channels.ending)
            answer = f"{fixed(channels.text_headers[0])} {_AFTER_THOUGHT} @answer"
            answer += f" ({fixed(closing)})?" if closing else ""
            return f"{either(earlier)}* {last[0]} | {answer}" if earlier else f"{last[0]} | {answer}"
        if self._has_text:
            header = either(map(fixed, channels.text_headers))
            end, *rest = self._format.words(channels.separator or channels.ending)
            closed = f"{header} {self._text_through(end)}"
            earlier += [f"{closed} {fixed(''.join(rest))}"] if channels.separator else []
            last += f"{header} text", closed
        return f"{either(earlier)}* {either(last)}" if earlier else either(last)

    def _untagged_reply(self) -> str:
        """Without a tag, a call counts only at the start of the reply, once its text has reached a tool's name."""
        # Text after a call does not begin as another call would.
        marks = {*"{[,;", *((self._format.separator or "") + self._format.head).strip()[:1]}
        self._lines.append(f"AFTER: BYTES & ~(BLANK? {either(map(literal, sorted(marks)))} BYTES?)")
        terminals, first_calls = [], []
        for number, (start, rest) in enumerate(self._calls.openings().items()):
            self._lines += [f"OPENED{number}: BLANK? {start}", f"opened{number}[lazy]: OPENED{number}"]
            terminals.append(f"OPENED{number}")
            first_calls.append(f"opened{number} {rest}")
        self._lines.append(f"TEXT: BYTES & ~({either(terminals)} BYTES?)")
        special = self._symbols.special(but=())
        lead = f"{special}*" if special else ""
        text = f"(TEXT ({special} BYTES?)*)?" if special else "TEXT?"
        if self._use.mode == "none":
            return f"{lead} {text}"
        return f"{lead} ({text} | {either(first_calls)} {self._group_end()} AFTER?)"
