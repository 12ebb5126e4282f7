"""Reads the body of a request, and maps OpenAI's parameters to the options of `per_row`."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any

from hf_fastgen.options.declarations import GRAMMARS, TOOL_OPTIONS
from hf_fastgen.options.tools import ToolUse
from hf_fastgen.protocol import response_input
from hf_fastgen.protocol.errors import RequestError, blaming
from hf_fastgen.protocol.fields import CHAT, COMPLETION, FIELDS, RENAMED, RESPONSE, SAME_NAME, check_fields
from hf_fastgen.protocol.messages import message_of, without_nulls

_SOURCES = {CHAT: "messages", COMPLETION: "prompt", RESPONSE: "input"}
# The option that each of these parameters sets.
_OPTION_OF = {**RENAMED, "response_format": "json_schema", "text": "json_schema"}


@dataclass(frozen=True)
class Parameters:
    url: str
    given: dict[str, Any]  # the body, with its defaults and without nulls
    prompts: list[Any]  # one chat, or texts and lists of token ids
    template_options: dict[str, Any]
    top_logprobs: int | None  # None for no log-probabilities at all
    effort: str | None  # of reasoning
    row: dict[str, Any]  # an entry of `per_row`

    @property
    def is_chat(self) -> bool:
        return self.url != COMPLETION

    @property
    def source(self) -> str:
        """The parameter that holds the prompts."""
        return _SOURCES[self.url]

    @property
    def samples(self) -> int:
        """How many replies each prompt gets."""
        return self.given.get("n", 1)

    @property
    def echoes(self) -> bool:
        return self.given.get("echo", False)

    @property
    def is_constrained(self) -> bool:
        return any(name in self.row for name in (*GRAMMARS, "tools", "choices"))

    def blamed_in(self, message: str) -> str | None:
        """The parameter behind the first option that an error of `generate` names."""
        names = {_OPTION_OF.get(name, name): name for name in self.given}
        return next((names[option] for option in re.findall(r"`(\w+)`", message) if option in names), None)


def parameters_of(url: str, body: dict[str, Any], defaults: dict[str, Any]) -> Parameters:
    given = {**defaults, **without_nulls(body)}
    # pandas writes 20 as 20.0 in a column that has gaps.
    given |= {name: int(value) for name, value in given.items() if isinstance(value, float) and value.is_integer()}
    check_fields(given, FIELDS[url])
    if (source := _SOURCES[url]) not in given:
        raise RequestError(f"A request to {url} needs `{source}`.", source, "missing_required_parameter")

    fields = response_input.as_chat(given) if url == RESPONSE else given
    with blaming(source):
        prompts = _prompts(fields["prompt"]) if url == COMPLETION else [list(map(message_of, fields["messages"]))]
    with blaming("text" if url == RESPONSE else "response_format"):
        row = _row_options(fields)
    template_options = fields.get("chat_template_kwargs", {})
    if effort := fields.get("reasoning_effort"):  # templates know it by one of these names
        switches = dict.fromkeys(["enable_thinking", "thinking"], effort != "none")
        template_options = {"reasoning_effort": effort, **switches, **template_options}
    if "tools" in row:
        with blaming("tools"):  # a template would only stumble over a bad one
            _ = ToolUse(row["tools"], "auto", True).parameters
        template_options = {**template_options, "tools": row["tools"]}
    top_logprobs = fields.get("logprobs") if url == COMPLETION else _chat_logprobs(fields)
    return Parameters(url, given, prompts, template_options, top_logprobs, effort, row)


def _row_options(fields: dict[str, Any]) -> dict[str, Any]:
    row = {RENAMED.get(name, name): value for name, value in fields.items() if name in SAME_NAME or name in RENAMED}
    for name in ("stop_strings", "logit_bias", "tools"):  # clients send empty ones to mean none
        if not row.get(name):
            row.pop(name, None)
    if "tools" in row:
        row.setdefault("tool_choice", "auto")
    elif row.get("tool_choice", "none") in ("auto", "none"):  # `generate` would warn that they have no effect
        row = {name: value for name, value in row.items() if name not in TOOL_OPTIONS}
    if (schema := _schema_of(fields.get("response_format", {"type": "text"}))) is not None:
        if "json_schema" in row:
            raise ValueError("Cannot use both `response_format` and `json_schema`.")
        row["json_schema"] = schema
    return row


def _chat_logprobs(fields: dict[str, Any]) -> int | None:
    if fields.get("top_logprobs") and not fields.get("logprobs"):
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    return fields.get("top_logprobs", 0) if fields.get("logprobs") else None


def _schema_of(response_format: dict[str, Any]) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise ValueError(
        '`response_format` needs the type "text" or "json_object", or "json_schema" with an object in '
        f"`json_schema.schema`, but is {reprlib.repr(response_format)}."
    )


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _prompts(prompt: str | list) -> list[Any]:
    prompts = [prompt] if isinstance(prompt, str) or _are_ids(prompt) else prompt
    if not all(isinstance(entry, str) or _are_ids(entry) for entry in prompts):
        raise ValueError(f"`prompt` has to be a string, token ids, or a list of those, but is {reprlib.repr(prompt)}.")
    return prompts
