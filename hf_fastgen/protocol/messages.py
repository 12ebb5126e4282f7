"""Turns the messages that OpenAI's clients send into those that chat templates expect."""

import json
import reprlib
from typing import Any

_ROLES = {"developer": "system", "function": "tool"}
_CONTENT_IS_OPTIONAL = "assistant", "tool"


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def message_of(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ValueError(f"A message has to be an object with a `role`, but is {reprlib.repr(given)}.")
    message = without_nulls(given)
    message["role"] = _ROLES.get(message["role"], message["role"])
    message["content"] = _content_of(message)

    # Templates ask whether the key is there, so an empty list must not stay.
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise ValueError(f"`tool_calls` has to be a list, but is {reprlib.repr(calls)}.")
    if older_form := message.pop("function_call", None):
        calls = calls or [{"function": older_form}]
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _content_of(message: dict[str, Any]) -> str:
    content = message.get("content")
    if content is None and (message["role"] in _CONTENT_IS_OPTIONAL or message.get("tool_calls")):
        content = message.get("refusal", "")
    return text_of(content)


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(map(_text_of_part, content))
    if not isinstance(content, str):
        raise ValueError(f"`content` has to be a string or a list of parts, but is {reprlib.repr(content)}.")
    return content


def _text_of_part(part: Any) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text" | "reasoning_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    raise ValueError(f"A message can have only text, but has {reprlib.repr(part)}.")


def _tool_call(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function}:
            # Some templates print the whole function, where clients also leave their `parsed_arguments`.
            function = {"name": name, "arguments": _arguments_of(function.get("arguments"))}
            return {"type": "function", **without_nulls(call), "function": function}
    raise ValueError(f"A tool call needs a `function` with a `name`, but is {reprlib.repr(call)}.")


def _arguments_of(given: Any) -> Any:
    """OpenAI has the arguments as JSON text, which may be empty if there are none. Templates take an object."""
    arguments = given
    if isinstance(given, str):
        try:
            arguments = json.loads(given) if given.strip() else None
        except ValueError:
            raise ValueError(f"The `arguments` of a tool call are not JSON: {reprlib.repr(given)}.") from None
    return {} if arguments is None else arguments
