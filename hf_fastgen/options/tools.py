"""`tools` and `tool_choice`: which tools a row has, and what it has to do with them."""

import inspect
import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from hf_fastgen.options.tool_choice import ToolChoice, parsed_choice

# Where OpenAI, Anthropic, MCP and Google keep the schema of a tool's arguments.
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema", "parametersJsonSchema")
# The other keys of their tools whose values may be lists or objects, and so look like a schema.
_OTHER_KEYS = {"function", "description", "return", "response", "responses", "outputSchema", "output_schema"}
_OTHER_KEYS |= {"annotations", "_meta", "meta", "metadata", "icons", "execution", "cache_control", "tags"}
_OTHER_KEYS |= {"examples", "input_examples", "allowed_callers"}
_NAME = re.compile(r'[^"\\\x00-\x1f]+')  # the same in JSON and outside it


def schemas_of(tools: Any) -> list[dict[str, Any]]:
    """The tools as a chat template gets them. A saved config holds them as JSON."""
    if isinstance(tools, str):
        try:
            tools = json.loads(tools)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"`tools` is a string, but not valid JSON: {error}.") from None
    if not isinstance(tools, list | tuple):
        raise ValueError(f"`tools` has to be a list, but is {reprlib.repr(tools)}.")
    return [_schema_of(place, tool) for place, tool in enumerate(tools)]


def _schema_of(place: int, tool: Any) -> dict[str, Any]:
    if isinstance(tool, Mapping):
        return dict(tool)
    if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
        raise ValueError(f"Entry {place} of `tools` has to be a dict or a function, but is {reprlib.repr(tool)}.")
    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise ValueError(f"Entry {place} of `tools` has no schema: {error}") from None


def _parameters_of(name: str, tool: Mapping[str, Any]) -> Any:
    """The schema of a tool's arguments, or None if it takes none."""
    for key in SCHEMA_KEYS:
        if tool.get(key) is not None:
            return tool[key]
    for key, value in tool.items():
        is_json = isinstance(value, str) and value.lstrip().startswith("{")
        if value and key not in _OTHER_KEYS and (is_json or isinstance(value, Mapping | list | tuple | type)):
            raise ValueError(
                f"The tool {name!r} in `tools` has the unknown key {key!r}, and no schema. Put the schema of its "
                'arguments under "parameters", "input_schema" or "inputSchema".'
            )
    return None


@dataclass(frozen=True, eq=False)
class ToolUse:
    """A row's `tools`, `tool_choice` and `parallel_tool_calls`, as they were given."""

    tools: Any
    choice: str | Mapping[str, Any]
    is_parallel: bool
    answer_schema: Any = None  # the `json_schema` of a reply without a call

    @cached_property
    def _choice(self) -> ToolChoice:
        choice = parsed_choice(self.choice)
        assert choice is not None  # the option has been checked
        return choice

    @property
    def mode(self) -> str:
        return self._choice.mode

    @property
    def is_forced(self) -> bool:
        return self._choice.is_forced

    @property
    def must_call(self) -> bool:
        return self.mode == "required"

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """By name, the schema of the arguments of each tool that may be called. None for a tool that takes none."""
        found: dict[str, Any] = {}
        for place, schema in enumerate(schemas_of(self.tools)):
            function = schema.get("function", schema)
            name = function.get("name") if isinstance(function, Mapping) else None
            if not (isinstance(name, str) and _NAME.fullmatch(name)):
                raise ValueError(
                    f"Entry {place} of `tools` needs a name without quotes or backslashes, as in "
                    f'{{"type": "function", "function": {{"name": "search"}}}}, but is {reprlib.repr(schema)}.'
                )
            if name in found:
                raise ValueError(f"`tools` has two tools with the name {name!r}.")
            found[name] = _parameters_of(name, {**schema, **function})
        if (names := self._choice.names) is None:
            return found
        for name in names:
            if name not in found:
                fault = (
                    f'is {name!r}, which is not "auto", "required", "none" or'
                    if self.is_forced
                    else f"allows {name!r}, which is not"
                )
                raise ValueError(f"`tool_choice` {fault} the name of one of the `tools`: {reprlib.repr(list(found))}.")
        return {name: found[name] for name in names}
