"""Turns a request to /v1/responses into the fields of one to /v1/chat/completions."""

import reprlib
from typing import Any

from hf_fastgen.protocol.errors import RequestError, blaming
from hf_fastgen.protocol.messages import text_of, without_nulls

_LOGPROBS = "message.output_text.logprobs"


def as_chat(given: dict[str, Any]) -> dict[str, Any]:
    system = [{"role": "system", "content": given["instructions"]}] if given.get("instructions") else []
    with blaming("input"):
        messages = _messages(given["input"])
    changes = {
        "messages": system + messages,
        "tools": list(map(_tool, given.get("tools", []))),
        "response_format": _response_format(given.get("text", {}).get("format")),
        "reasoning_effort": given.get("reasoning", {}).get("effort"),
        "logprobs": _LOGPROBS in given.get("include", []) or bool(given.get("top_logprobs")),
    }
    return without_nulls(given | changes)


def _messages(items: str | list) -> list[dict[str, Any]]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not items:
        raise ValueError("`input` has no item.")
    messages: list[dict[str, Any]] = []
    for message in map(_message, items):
        if messages and _goes_on(messages[-1], message):
            calls = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
            messages[-1] |= {**message, "tool_calls": calls}
        else:
            messages.append(message)
    return messages


def _goes_on(last: dict[str, Any], message: dict[str, Any]) -> bool:
    """The thought, the text and each call of one turn are items of their own."""
    is_repeat = any(key in last and key in message for key in ("reasoning_content", "content"))
    return last["role"] == message["role"] == "assistant" and not is_repeat


def _message(item: Any) -> dict[str, Any]:
    match item:
        case {"role": role, "content": content}:
            return {"role": role, "content": content}
        case {"type": "reasoning"}:
            return {"role": "assistant", "reasoning_content": text_of(item.get("content") or "")}
        case {"type": "function_call", "call_id": call_id, "name": name}:
            call = {"id": call_id, "function": {"name": name, "arguments": item.get("arguments")}}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": output}
    raise ValueError(
        "An item of `input` has to be a whole message, reasoning, function_call or function_call_output, "
        f"but is {reprlib.repr(item)}."
    )


def _tool(tool: Any) -> dict[str, Any]:
    match tool:
        case {"type": "function", "name": str()}:
            function = {key: tool.get(key) for key in ("name", "description", "parameters")}
            return {"type": "function", "function": without_nulls(function)}
    raise RequestError(f"Each of `tools` has to be a function with a `name`, but one is {reprlib.repr(tool)}.", "tools")


def _response_format(text_format: dict[str, Any] | None) -> dict[str, Any] | None:
    match text_format:
        case None | {"type": "text" | "json_object"}:
            return text_format
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
    raise RequestError(
        '`text.format` needs the type "text" or "json_object", or "json_schema" with an object in `schema`, '
        f"but is {reprlib.repr(text_format)}.",
        "text.format",
    )
