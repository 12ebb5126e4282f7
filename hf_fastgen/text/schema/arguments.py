"""What a tool's schema means for its arguments."""

import json
from collections.abc import Mapping
from typing import Any

from hf_fastgen.text.schema.document import Document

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
