"""The forms of `tool_choice`."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ToolChoice(NamedTuple):
    mode: str  # "auto", "required" or "none"
    names: tuple[str, ...] | None = None  # of the tools that may be called, unless all may
    is_forced: bool = False  # one call of the one tool


def parsed_choice(value: Any) -> ToolChoice | None:
    """None if the value is no `tool_choice`. OpenAI nests its dicts in Chat Completions, and not in Responses."""
    if isinstance(value, str) and value in ("auto", "required", "none"):
        return ToolChoice(value)
    if (name := value if isinstance(value, str) else _name_of(value)) is not None:
        return ToolChoice("required", (name,), is_forced=True)
    allowed = _fields(value, "allowed_tools")
    mode, tools = allowed.get("mode", "auto"), allowed.get("tools")
    if mode not in ("auto", "required") or not isinstance(tools, list | tuple):
        return None
    names = tuple(name for name in map(_name_of, tools) if name is not None)
    if len(names) < len(tools) or (mode == "required" and not names):
        return None
    return ToolChoice(mode, names) if names else ToolChoice("none")


def _fields(value: Any, kind: str) -> Mapping[str, Any]:
    """Those of a dict whose "type" is `kind`. Any other value has none."""
    fields = value.get(kind, value) if isinstance(value, Mapping) and value.get("type") == kind else None
    return fields if isinstance(fields, Mapping) else {}


def _name_of(tool: Any) -> str | None:
    name = _fields(tool, "function").get("name")
    return name if isinstance(name, str) else None
