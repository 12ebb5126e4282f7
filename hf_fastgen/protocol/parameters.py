"""Checks the body of a request, and maps OpenAI's parameters to the options of `per_row`."""

import json
import reprlib
from dataclasses import dataclass
from typing import Any

from hf_fastgen.options.declarations import ROW_OPTIONS, TOOL_OPTIONS
from hf_fastgen.options.values import COUNT, FLAG, Values
from hf_fastgen.protocol.messages import message_of, without_nulls

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"


def _integer(least: int, most: int) -> Values:
    return Values(f"an integer from {least} to {most}", lambda value: type(value) is int and least <= value <= most)


def _only(allowed: Any) -> Values:
    return Values(f"{json.dumps(allowed)} in a batch", lambda value: value == allowed)


_OBJECT = Values("an object", lambda value: isinstance(value, dict))
_LIST = Values("a list that is not empty", lambda value: isinstance(value, list) and bool(value))
_ANY = Values("anything", lambda _: True)
_TOP_LOGPROBS = _integer(0, 20)

# OpenAI's names for some options. Every other option of `per_row` goes by its own.
_RENAMED = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "stop": "stop_strings"}
_NOT_OFFERED = "do_sample", *_RENAMED.values()
_SAME_NAME = {name: option.values for name, option in ROW_OPTIONS.items() if name not in _NOT_OFFERED}
# These mean something only to OpenAI's service.
_WITHOUT_EFFECT = "model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"
_COMMON = {
    **{name: option for name, option in _SAME_NAME.items() if name not in TOOL_OPTIONS},
    **dict.fromkeys(_WITHOUT_EFFECT, _ANY),
    "max_tokens": COUNT,
    "stop": ROW_OPTIONS["stop_strings"].values,
    "seed": Values("an integer", lambda value: type(value) is int),
    "n": _integer(1, 128),
    "response_format": _OBJECT,
    "stream": _only(False),
}
PARAMETERS = {
    CHAT: {
        **_COMMON,
        **_SAME_NAME,
        "messages": _LIST,
        "tools": Values("a list", lambda value: isinstance(value, list)),
        "max_completion_tokens": COUNT,
        "logprobs": FLAG,
        "top_logprobs": _TOP_LOGPROBS,
        "chat_template_kwargs": _OBJECT,
    },
    COMPLETION: {
        **_COMMON,
        "prompt": Values("a string, token ids, or a list of those", lambda value: isinstance(value, str | list)),
        "logprobs": _TOP_LOGPROBS,
        "echo": _only(False),
        "best_of": _only(1),
    },
}


@dataclass(frozen=True)
class Parameters:
    is_chat: bool
    prompts: list[Any]  # one chat, or texts and lists of token ids
    template_options: dict[str, Any]
    samples: int  # how many replies each prompt gets: OpenAI's `n`
    top_logprobs: int | None  # None for no log-probabilities at all
    row: dict[str, Any]  # an entry of `per_row`


def check_defaults(defaults: dict[str, Any]) -> None:
    for name, value in defaults.items():
        options = [known[name] for known in PARAMETERS.values() if name in known]
        if not options:
            raise ValueError(f"The parameter `{name}` is unknown.")
        if not any(option.is_valid(value) for option in options):
            options[0].check(name, value)


def parameters_of(url: str, body: dict[str, Any], defaults: dict[str, Any]) -> Parameters:
    known = PARAMETERS[url]
    is_chat = url == CHAT
    given = {**defaults, **without_nulls(body)}
    # pandas writes 20 as 20.0 in a column that has gaps.
    given |= {name: int(value) for name, value in given.items() if isinstance(value, float) and value.is_integer()}
    for name, value in given.items():
        if name not in known:
            raise ValueError(f"The parameter `{name}` is unknown to {url}.")
        known[name].check(name, value)
    if (source := "messages" if is_chat else "prompt") not in given:
        raise ValueError(f"A request to {url} needs `{source}`.")

    row = _row_options(given)
    template_options = given.get("chat_template_kwargs", {})
    if "tools" in row:
        template_options = {**template_options, "tools": row["tools"]}
    prompts = [list(map(message_of, given["messages"]))] if is_chat else _prompts(given["prompt"])
    top_logprobs = _chat_logprobs(given) if is_chat else given.get("logprobs")
    return Parameters(is_chat, prompts, template_options, given.get("n", 1), top_logprobs, row)


def _row_options(given: dict[str, Any]) -> dict[str, Any]:
    row = {_RENAMED.get(name, name): value for name, value in given.items() if name in _SAME_NAME or name in _RENAMED}
    for name in ("stop_strings", "logit_bias", "tools"):  # clients send empty ones to mean none
        if not row.get(name):
            row.pop(name, None)
    if "tools" in row:
        row.setdefault("tool_choice", "auto")
    if (schema := _schema_of(given.get("response_format", {"type": "text"}))) is not None:
        if "json_schema" in row:
            raise ValueError("Cannot use both `response_format` and `json_schema`.")
        if "tools" in row and row["tool_choice"] != "none":
            raise ValueError('`tools` and `response_format` go together only with a `tool_choice` of "none".')
        row["json_schema"] = schema
    return row


def _chat_logprobs(given: dict[str, Any]) -> int | None:
    if given.get("top_logprobs") and not given.get("logprobs"):
        raise ValueError("`top_logprobs` needs `logprobs` to be true.")
    return given.get("top_logprobs", 0) if given.get("logprobs") else None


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
