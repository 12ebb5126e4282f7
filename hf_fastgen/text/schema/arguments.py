"""What a tool's schema means for its arguments."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from hf_fastgen.text.schema.document import Document, below

_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_ALL_TYPES = {*_TYPES.values(), "object"}

# With these, a schema may allow keys that its `properties` do not name.
_OPEN_ENDED = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"}
_OPEN_ENDED |= {"allOf", "anyOf", "oneOf", "$ref", "if", "dependencies", "dependentRequired", "dependentSchemas"}


def arguments_schema(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """A schema for an object with no key that the tool does not take."""
    schema = _with_nulls(json.loads(json.dumps(parameters or {"properties": {}}, default=dict)))
    named = schema.get("properties")
    required = schema.get("required", [])
    names_all = isinstance(named, dict) and isinstance(required, list) and all(key in list(named) for key in required)
    if names_all and _OPEN_ENDED.isdisjoint(schema):
        schema["additionalProperties"] = False
    return {**schema, "type": "object"}


def _with_nulls(schema: dict[str, Any]) -> dict[str, Any]:
    """Lets each `nullable` part be null. transformers writes `int | None` so, but JSON Schema has no such keyword."""
    for part in Document(schema).parts.values():
        if not isinstance(part, dict) or part.get("nullable") is not True:
            continue
        if isinstance(part.get("type"), str):
            part["type"] = [part["type"]]
        for key, null in {"type": "null", "enum": None, "anyOf": {"type": "null"}}.items():
            if isinstance(part.get(key), list) and null not in part[key]:
                part[key] = [*part[key], null]
    return schema


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def argument_types(schema: dict[str, Any], key: str) -> set[str]:
    """The JSON types that an argument may have. It may list too many, but never too few."""
    document = Document(schema)

    def of_value(part: dict[str, Any], pointer: str) -> set[str]:
        if "const" in part or "enum" in part:
            return set(map(type_of, part.get("enum", [part.get("const")])))
        names = part.get("type", list(_ALL_TYPES))
        return {name.replace("integer", "number") for name in ([names] if isinstance(names, str) else names)}

    def of_member(part: dict[str, Any], pointer: str) -> set[str]:
        if key in part.get("properties", ()):
            return _types(document, below(below(pointer, "properties"), key), of_value)
        if "additionalProperties" in part and "patternProperties" not in part:
            return _types(document, below(pointer, "additionalProperties"), of_value)
        return _ALL_TYPES

    return _types(document, "#", of_member)


def _types(document: Document, pointer: str, own: Callable[[dict, str], set[str]], outer: tuple = ()) -> set[str]:
    """The types that a part allows by its `own` keywords and by those of its branches, within the `outer` parts."""
    part = document.parts[pointer]
    if not isinstance(part, dict) or pointer in outer:
        return set() if part is False else _ALL_TYPES

    def of_branches(keyword: str) -> list[set[str]]:
        places = range(len(part.get(keyword, ())))
        return [_types(document, f"{pointer}/{keyword}/{place}", own, (*outer, pointer)) for place in places]

    limits = of_branches("allOf") + [set().union(*of_branches(word)) for word in ("anyOf", "oneOf") if word in part]
    if "$ref" in part:
        limits.append(_types(document, document.target(f"{pointer}/$ref"), own, (*outer, pointer)))
    return own(part, pointer).intersection(*limits)
