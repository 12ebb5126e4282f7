"""What a reply holds: all of it once it has ended, and what is new after each token."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_fastgen.text.calls.call_parser import ParsedCall
from hf_fastgen.text.schema.validation import why_invalid


@dataclass(frozen=True)
class Delta:
    text: str = ""  # of the answer, without the markup of calls
    thought: str = ""  # without its tags
    # Each has the call's "index" and a piece of its "arguments" as JSON. A call's first also has its "name".
    tool_call_deltas: list[dict[str, Any]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.text or self.thought or self.tool_call_deltas)


@dataclass(frozen=True)
class Reply:
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    invalid_tool_calls: list[dict[str, Any]] = field(default_factory=list)  # each also has an "error"
    content: str = ""  # the text around the calls, and a thought that templates take there. Empty without calls
    resumed: str = ""  # the end of the prompt, from the first call that it has begun
    message: dict[str, Any] = field(default_factory=dict)  # the turn as the template takes it, unless its text will do
    answer: str = ""  # the `content` without any thought


def split_by_validity(calls: list[ParsedCall], schemas: Mapping[str, Any]) -> tuple[list[dict], list[dict]]:
    valid, invalid = [], []
    for call in calls:
        arguments, repeated_keys = _decoded("".join(call.arguments))
        entry: dict[str, Any] = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        if call.id is not None:
            entry["id"] = call.id
        if repeated_keys:
            error: str | None = f"The key {repeated_keys[0]!r} comes twice."
        else:
            error = why_invalid(arguments, schemas[str(call.name)])
        if error is None:
            valid.append(entry)
        else:
            invalid.append({**entry, "error": error})
    return valid, invalid


def _decoded(text: str) -> tuple[Any, list[str]]:
    """The value of a JSON text, and each key that one of its objects has twice."""
    repeated_keys = []

    def object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                repeated_keys.append(key)
            members[key] = value
        return members

    return json.loads(text, object_pairs_hook=object_of), repeated_keys
