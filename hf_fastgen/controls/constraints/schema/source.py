"""Takes a schema in any form that `json_schema` accepts, and gives it as JSON."""

import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

from hf_fastgen.controls.constraints.schema.formulas import KEYWORDS
from hf_fastgen.options.tools import SCHEMA_KEYS
from hf_fastgen.text.schema.formats import URL_AFTER_SCHEME

MAX_CHARACTERS, MAX_NESTING = 1_000_000, 100
_WRAPPER_TYPES = "json_schema", "function"
_WRAPPED = *_WRAPPER_TYPES, "schema", *SCHEMA_KEYS
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "x-guidance"}
_ANNOTATIONS |= {"contentEncoding", "contentMediaType", "contentSchema"}
_STRUCTURE = {"$schema", "$id", "$comment", "$defs", "definitions", "then", "else", "minContains", "maxContains"}
_DECIMAL_LIMITS = {"gt", "ge", "lt", "le", "multiple_of", "max_digits", "decimal_places"}
_KEY_PATTERNS = {
    "int": "0|-?[1-9][0-9]{0,18}",
    "float": r"-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,24})?",
    "bool": "true|false",
}


def require_size(name: str, size: int) -> None:
    if size > MAX_CHARACTERS:
        raise ValueError(f"`{name}` is longer than the limit of {MAX_CHARACTERS:,} characters.")


def _require_bounds(schema: Any) -> None:
    """Checks the size and depth level by level, which ends soon even on a dict that holds itself."""
    level, size = [schema], 0
    for _ in range(MAX_NESTING + 1):
        parts = [part.values() if isinstance(part, Mapping) else part for part in level]
        size += sum(map(len, parts))
        require_size("json_schema", size)
        if not (level := [item for part in parts for item in part if isinstance(item, Mapping | list | tuple)]):
            return
    raise ValueError(f"`json_schema` is nested deeper than the limit of {MAX_NESTING} levels.")


def _plain_dict(value: Any) -> dict:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r}")
    return dict(value)


def _schema_of_class(kind: Any) -> Any:
    """A pydantic model's schema, with the limits that pydantic applies but leaves out of its own."""
    if "schema_generator" not in inspect.signature(kind.model_json_schema).parameters:
        return kind.model_json_schema()
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def model_schema(self, schema: Any) -> Any:
            return _closed(super().model_schema(schema))

        def dataclass_schema(self, schema: Any) -> Any:
            return _closed(super().dataclass_schema(schema))

        def typed_dict_schema(self, schema: Any) -> Any:
            return _closed(super().typed_dict_schema(schema))

        def url_schema(self, schema: Any) -> Any:
            result = super().url_schema(schema)
            schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ())) or "[a-z]+"
            del result["format"]  # the pattern says more
            return {**result, "pattern": f"^({schemes}){URL_AFTER_SCHEME}$"}

        def decimal_schema(self, schema: Any) -> Any:
            result = super().decimal_schema(schema)
            numbers = [branch for branch in result.get("anyOf", ()) if branch.get("type") == "number"]
            if _DECIMAL_LIMITS.isdisjoint(schema):
                return {"anyOf": [*numbers, {"type": "string", "pattern": f"^({_KEY_PATTERNS['float']})$"}]}
            if schema.get("max_digits") is None and schema.get("decimal_places") is None:
                return numbers[0]  # a string could not be held to the bounds
            places = schema.get("decimal_places") or 0
            largest = 10 ** (schema.get("max_digits", 18 + places) - places)
            digits = {"multipleOf": 10**-places, "exclusiveMinimum": -largest, "exclusiveMaximum": largest}
            return {"allOf": [numbers[0], digits]}

        def dict_schema(self, schema: Any) -> Any:
            result = super().dict_schema(schema)
            if pattern := _KEY_PATTERNS.get(schema.get("keys_schema", {}).get("type")):
                result["propertyNames"] = {"pattern": f"^({pattern})$"}
            return _closed(result, "patternProperties")

    return kind.model_json_schema(schema_generator=Generator)


def _closed(schema: dict[str, Any], keyword: str = "properties") -> dict[str, Any]:
    if keyword in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def _unwrapped(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema inside a response format or a tool, as chat APIs write them."""
    if schema == {"type": "json_object"}:
        return {"type": "object"}
    keywords = KEYWORDS.keys() & schema.keys()
    if schema.get("type") in _WRAPPER_TYPES:
        keywords.discard("type")
    if keywords:
        return schema
    for key in _WRAPPED:
        if isinstance(schema.get(key), Mapping):
            return _unwrapped(schema[key])
    if (unknown := [key for key in schema if key not in _ANNOTATIONS]) and _STRUCTURE.isdisjoint(schema):
        raise ValueError(
            f"`json_schema` would allow any value: at #, {unknown[0]!r} is no keyword of JSON Schema, and nothing "
            'else constrains it. An object\'s fields go in {"type": "object", "properties": {...}}.'
        )
    return schema


def schema_text(schema: Any) -> str:
    if isinstance(schema, str):
        require_size("json_schema", len(schema))
        try:
            schema = json.loads(schema.lstrip("\ufeff"))
        except RecursionError:
            raise ValueError(f"`json_schema` is nested deeper than the limit of {MAX_NESTING} levels.") from None
        except ValueError as error:
            raise ValueError(f"`json_schema` is not valid JSON: {error}.") from None
    elif isinstance(schema, type):
        schema = _schema_of_class(schema)
    if not isinstance(schema, Mapping):
        raise ValueError(f"`json_schema` has to be a JSON object, but is a {type(schema).__name__}.")
    _require_bounds(schema)
    schema = _unwrapped(schema)
    try:
        return json.dumps(schema, ensure_ascii=False, allow_nan=False, default=_plain_dict)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`json_schema` is not valid JSON: {error}.") from None
