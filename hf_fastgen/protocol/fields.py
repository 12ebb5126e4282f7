"""The fields that a request to each URL may have, and their values."""

import json
from typing import Any

from hf_fastgen.options.declarations import ROW_OPTIONS, TOOL_OPTIONS
from hf_fastgen.options.values import COUNT, FLAG, Values, instance, integer, one_of
from hf_fastgen.protocol.errors import RequestError, blaming

CHAT, COMPLETION, RESPONSE = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MOST_CHOICES = 128
# The most tokens of a thought for each `reasoning_effort`.
THINKING_BUDGETS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": 8192, "xhigh": 2**15, "max": 2**20}
# OpenAI's names for some options. Every other option of `per_row` goes by its own.
RENAMED = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "stop": "stop_strings",
}
_INSTEAD = {"max_new_tokens": "max_tokens", "stop_strings": "stop", "do_sample": "temperature"}
SAME_NAME = {name: one.values for name, one in ROW_OPTIONS.items() if name not in _INSTEAD}

Fields = dict[str, Any]  # each has its `Values`, or the `Fields` of the object that it holds


def _only(allowed: Any, why: str) -> Values:
    return Values(f"{json.dumps(allowed)}, since {why}", lambda value: value == allowed)


_OBJECT, _LIST, _TEXT = instance("an object", dict), instance("a list", list), instance("a string", str)
_ANY = Values("anything", lambda _: True)
_LEVEL = one_of("low", "medium", "high")
_EFFORT = one_of(*THINKING_BUDGETS)
_SUMMARY = one_of("auto", "concise", "detailed")
_TOP_LOGPROBS = integer("an integer from 0 to 20", 0, 20)
_CHOICES = integer(f"an integer from 1 to {MOST_CHOICES}", 1, MOST_CHOICES)
_NO_STATE = _only(None, "no response is stored and `input` has to hold the whole chat")

# These mean something only to OpenAI's service.
_WITHOUT_EFFECT: Fields = {
    **dict.fromkeys(["model", "user", "metadata", "store", "service_tier", "safety_identifier"], _ANY),
    "prompt_cache_key": _ANY,
    "prompt_cache_options": _OBJECT,
    "prompt_cache_retention": _TEXT,
}
_COMMON: Fields = {
    **{name: values for name, values in SAME_NAME.items() if name not in TOOL_OPTIONS},
    **_WITHOUT_EFFECT,
    "max_tokens": COUNT,
    "stop": ROW_OPTIONS["stop_strings"].values,
    "seed": Values("an integer", lambda value: type(value) is int),
    "stream": FLAG,
    "stream_options": {"include_usage": FLAG, "include_obfuscation": FLAG},
}
_OF_CHATS: Fields = {
    **SAME_NAME,
    **_COMMON,
    "tools": _LIST,
    "top_logprobs": _TOP_LOGPROBS,
    "chat_template_kwargs": _OBJECT,
}
FIELDS: dict[str, Fields] = {
    CHAT: {
        **_OF_CHATS,
        "messages": Values("a list that is not empty", lambda value: isinstance(value, list) and bool(value)),
        "max_completion_tokens": COUNT,
        "n": _CHOICES,
        "logprobs": FLAG,
        "response_format": _OBJECT,
        "reasoning_effort": _EFFORT,
        "modalities": _only(["text"], "the model writes only text"),
        "prediction": _OBJECT,
        "verbosity": _LEVEL,
    },
    COMPLETION: {
        **_COMMON,
        "prompt": instance("a string, token ids, or a list of those", str | list),
        "n": _CHOICES,
        "logprobs": _TOP_LOGPROBS,
        "response_format": _OBJECT,
        "echo": FLAG,
        "best_of": _only(1, "choices are not ranked"),
    },
    RESPONSE: {
        **_OF_CHATS,
        "input": instance("a string or a list of items", str | list),
        "instructions": _TEXT,
        "max_output_tokens": COUNT,
        "max_tool_calls": COUNT,  # it counts only the tools that OpenAI runs itself
        "include": _LIST,
        "text": {"format": _OBJECT, "verbosity": _LEVEL},
        "reasoning": {
            "effort": _EFFORT,
            "summary": _SUMMARY,
            "generate_summary": _SUMMARY,
            "context": _only("auto", "the chat template decides which thoughts it keeps"),
            "mode": _only("standard", "the model has no other"),
        },
        "truncation": _only("disabled", "no prompt is cut"),
        "background": _only(False, "no response is stored"),
        "previous_response_id": _NO_STATE,
        "conversation": _NO_STATE,
    },
}


def check_fields(given: dict[str, Any], known: Fields, path: str = "") -> None:
    """A field that is null counts as left out."""
    for name, value in given.items():
        is_echo_alone = name == "max_tokens" and value == 0 and given.get("echo") is True
        if value is None or is_echo_alone:
            continue
        param = path + name
        if name not in known:
            advice = f" Pass `{_INSTEAD[param]}`." if param in _INSTEAD else ""
            message = f"The parameter `{param}` is unknown, or not offered here.{advice}"
            raise RequestError(message, param, "unknown_parameter")
        with blaming(param):
            if isinstance(known[name], Values):
                known[name].require(param, value)
            else:
                _OBJECT.require(param, value)
                check_fields(value, known[name], f"{param}.")


def check_defaults(defaults: dict[str, Any]) -> None:
    """Each has to be valid for one URL at least."""
    for name, value in defaults.items():
        errors = []
        for known in sorted(FIELDS.values(), key=lambda known: name not in known):
            try:
                check_fields({"echo": defaults.get("echo") if "echo" in known else None, name: value}, known)
            except RequestError as error:
                errors.append(error)
        if len(errors) == len(FIELDS):
            raise errors[0]
