"""What the keywords of a schema say about a value of one JSON type, as a formula of plain facts."""

import json
import re
from typing import Any, NamedTuple

from hf_fastgen.text.schema.document import Document, SchemaError, below
from hf_fastgen.text.schema.formats import FORMATS

TYPES = {"null": type(None), "boolean": bool, "number": int | float, "string": str, "array": list, "object": dict}


class Formula(NamedTuple):
    """A statement about a JSON value. `pointer` says which part of the schema it comes from.

    | Kind | Value | It holds if |
    |---|---|---|
    | all, any, one | Formulas | That many of them hold |
    | not | A formula | That does not |
    | schema, const | A pointer; JSON | The value fits that part; equals that |
    | among | Scalars | The value is one of them |
    | size | n | It has n characters, items or properties at least |
    | from | A Bound | The number reaches it |
    | integer, multiple, pattern, unique | | As the keyword says |
    | has | Key | The object has it |
    | member, item | An Entry with a key or index | That entry fits, if it is there |
    | matching | An Entry with a pattern | The members with such keys fit |
    | others | Others | All other members fit |
    | names | Formula | All keys fit |
    | rest, contains | An Entry with an index | All items from there on fit; one does |
    | refused | Why | It cannot be enforced |
    """

    kind: str
    value: Any = None
    pointer: str = "#"


class Bound(NamedTuple):
    limit: float
    is_strict: bool


class Entry(NamedTuple):
    key: Any  # a key, an index or a pattern
    formula: Formula


class Others(NamedTuple):
    """The members that have none of `keys`, and match none of `patterns`."""

    keys: frozenset[str]
    patterns: tuple[str, ...]
    formula: Formula


def all_of(*parts: Formula) -> Formula:
    return Formula("all", parts)


def any_of(*parts: Formula) -> Formula:
    return Formula("any", parts)


def negated(part: Formula) -> Formula:
    return part.value if part.kind == "not" else Formula("not", part)


TRUE, FALSE = all_of(), any_of()

_SCHEMA, _NUMBER = bool | dict, int | float
# For each keyword: the type of the values that it speaks of, or None for all, and the type of its own value.
# What programming languages call each type.
_TYPE_NAMES = {
    "object": "dict map mapping hashmap hashtable",
    "array": "list tuple set sequence arraylist",
    "string": "str text char",
    "number": "float double decimal",
    "integer": "int long short byte",
    "boolean": "bool",
    "null": "none nonetype",
}
KEYWORDS: dict[str, tuple[str | None, Any]] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum"), (None, list)),
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef"), (None, str)),
    **dict.fromkeys(("not", "if"), (None, _SCHEMA)),
    "type": (None, str | list),
    "const": (None, object),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), ("number", _NUMBER)),
    **dict.fromkeys(("minLength", "maxLength"), ("string", _NUMBER)),
    **dict.fromkeys(("pattern", "format"), ("string", str)),
    **dict.fromkeys(("minItems", "maxItems"), ("array", _NUMBER)),
    **dict.fromkeys(("additionalItems", "unevaluatedItems", "contains"), ("array", _SCHEMA)),
    "items": ("array", _SCHEMA | list),
    "prefixItems": ("array", list),
    "uniqueItems": ("array", bool),
    **dict.fromkeys(("minProperties", "maxProperties"), ("object", _NUMBER)),
    **dict.fromkeys(("properties", "patternProperties"), ("object", dict)),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ("object", dict)),
    **dict.fromkeys(("additionalProperties", "unevaluatedProperties", "propertyNames"), ("object", _SCHEMA)),
    "required": ("object", list),
}
# These split a case in several. They come last, when most of those can be ruled out at once.
_SPLITTING = ("oneOf", "not", "if", "dependencies", "dependentRequired", "dependentSchemas")
_EVALUATING = {"allOf", "anyOf", "oneOf", "if", "$ref", "dependentSchemas", "contains"}


def _is_of(value: Any, json_type: str) -> bool:
    return isinstance(value, TYPES[json_type]) and isinstance(value, bool) == (json_type == "boolean")  # type: ignore[arg-type]


def _at_most(size: int, pointer: str = "#") -> Formula:
    return negated(Formula("size", size + 1, pointer))


def among(values: list, json_type: str) -> Formula:
    values = [value for value in values if _is_of(value, json_type)]
    if json_type not in ("array", "object"):
        return Formula("among", frozenset(values)) if values else FALSE
    return any_of(*map(_equal_to, values))


def _equal_to(value: list | dict) -> Formula:
    kind, entries = ("item", enumerate(value)) if isinstance(value, list) else ("member", value.items())
    parts = [Formula(kind, Entry(key, Formula("const", json.dumps(inner)))) for key, inner in entries]
    if isinstance(value, list):
        return all_of(*parts, Formula("size", len(value)), _at_most(len(value)))
    return all_of(*parts, _has_all(list(value), "#"), Formula("others", Others(frozenset(value), (), FALSE)))


def _has_all(keys: list, pointer: str) -> Formula:
    if not all(isinstance(key, str) for key in keys):
        raise SchemaError(pointer, "each entry has to be a string")
    return all_of(*(Formula("has", key, pointer) for key in keys))


def formula_of(document: Document, pointer: str, json_type: str) -> Formula:
    schema = document.parts[pointer]
    if isinstance(schema, bool):
        return TRUE if schema else FALSE
    if not isinstance(schema, dict):
        raise SchemaError(pointer, f"a schema has to be a dict or a boolean, but this is a {type(schema).__name__}")
    keywords = [key for key in schema if key in KEYWORDS and KEYWORDS[key][0] in (None, json_type)]
    for keyword in keywords:
        if not isinstance(schema[keyword], KEYWORDS[keyword][1]):
            raise SchemaError(below(pointer, keyword), f"`{keyword}` cannot be a {type(schema[keyword]).__name__}")
    reader = _Reader(document, pointer, json_type)
    keywords.sort(key=lambda keyword: (keyword != "type", keyword in _SPLITTING))
    return all_of(*map(reader.read, keywords))


def require_type(name: Any, pointer: str) -> None:
    if name in [*TYPES, "integer"]:
        return
    word = re.split(r"[\[<(,]", str(name).lower())[0].strip()  # as in `List[int]` and `str, optional`
    meant = [f'Write "{own}"' for own, others in _TYPE_NAMES.items() if word in (own, *others.split())]
    known = "Leave out `type` to allow any value" if word == "any" else f"Its types are {', '.join(_TYPE_NAMES)}"
    raise SchemaError(pointer, f"{name!r} is no type of JSON Schema. {meant[0] if meant else known}")


class _Reader:
    """Turns each keyword of one part of a schema into a formula."""

    def __init__(self, document: Document, pointer: str, json_type: str) -> None:
        self._document, self._pointer, self._type = document, pointer, json_type
        self._schema = document.parts[pointer]

    def _part(self, *keys: str | int) -> Formula:
        pointer = self._pointer
        for key in keys:
            pointer = below(pointer, key)
        part = self._document.parts.get(pointer, True)
        if part is False:
            return FALSE
        return TRUE if part is True or part == {} else Formula("schema", pointer)

    def read(self, keyword: str) -> Formula:
        readers = {None: self._general, "array": self._array, "object": self._object}
        value, pointer = self._schema[keyword], below(self._pointer, keyword)
        if keyword in ("minLength", "minItems", "minProperties"):
            return Formula("size", int(value), pointer)
        if keyword in ("maxLength", "maxItems", "maxProperties"):
            return _at_most(int(value), pointer)
        if keyword.startswith("unevaluated") and value is not True and not _EVALUATING.isdisjoint(self._schema):
            return Formula("refused", f"`{keyword}` cannot be enforced beside other schemas", pointer)
        return readers.get(KEYWORDS[keyword][0], self._scalar)(keyword, value, pointer)

    def _general(self, keyword: str, value: Any, pointer: str) -> Formula:
        if keyword == "type":
            names = [value] if isinstance(value, str) else value
            for name in names:
                require_type(name, pointer)
            if self._type in names:
                return TRUE
            return Formula("integer") if self._type == "number" and "integer" in names else FALSE
        if keyword in ("const", "enum"):
            return among([value] if keyword == "const" else value, self._type)
        if keyword == "$ref":
            return Formula("schema", self._document.target(pointer))
        if keyword == "not":
            return negated(self._part(keyword))
        if keyword == "if":
            condition = self._part(keyword)
            return any_of(all_of(condition, self._part("then")), all_of(negated(condition), self._part("else")))
        if not keyword.endswith("Of"):
            return Formula("refused", f"`{keyword}` cannot be enforced", pointer)
        parts = tuple(self._part(keyword, place) for place in range(len(value)))
        return all_of(self._tag(), Formula(keyword.removesuffix("Of"), parts, pointer))

    def _tag(self) -> Formula:
        """pydantic and OpenAPI pick a union's branch by its tag, which must be there even if it has a default."""
        discriminator = self._schema.get("discriminator")
        name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        return Formula("has", name) if isinstance(name, str) and self._type == "object" else TRUE

    def _scalar(self, keyword: str, value: Any, pointer: str) -> Formula:
        if keyword == "format":
            return Formula("pattern", f"^({FORMATS[value]})$", pointer) if value in FORMATS else TRUE
        if keyword == "pattern":
            return Formula("pattern", value, pointer)
        if keyword == "multipleOf":
            if value <= 0:
                raise SchemaError(pointer, "`multipleOf` has to be above 0")
            return Formula("multiple", value, pointer)
        if isinstance(value, bool):  # in draft 4, it is a flag on the bound beside it
            return TRUE
        is_strict = keyword.startswith("exclusive") or self._schema.get(f"exclusive{keyword.title()}") is True
        if keyword.lower().endswith("minimum"):
            return Formula("from", Bound(value, is_strict), pointer)
        return negated(Formula("from", Bound(value, not is_strict), pointer))

    def _array(self, keyword: str, value: Any, pointer: str) -> Formula:
        if keyword == "uniqueItems":
            return Formula("unique", None, pointer) if value else TRUE
        if keyword == "contains":
            if self._schema.get("minContains", 1) != 1 or "maxContains" in self._schema:
                return Formula("refused", "`minContains` and `maxContains` cannot be enforced", pointer)
            return Formula("contains", Entry(0, self._part(keyword)), pointer)
        if isinstance(value, list):
            return all_of(*(Formula("item", Entry(place, self._part(keyword, place))) for place in range(len(value))))
        items = self._schema.get("items")
        if isinstance(items, list):
            is_unused = keyword == "unevaluatedItems" and "additionalItems" in self._schema
        else:
            is_unused = keyword == "additionalItems" or (keyword == "unevaluatedItems" and items is not None)
        first = len(items if isinstance(items, list) else self._schema.get("prefixItems", ()))
        return TRUE if is_unused else Formula("rest", Entry(first, self._part(keyword)), pointer)

    def _object(self, keyword: str, value: Any, pointer: str) -> Formula:
        if keyword == "required":
            return _has_all(value, pointer)
        if keyword in ("properties", "patternProperties"):
            kind = "member" if keyword == "properties" else "matching"
            return all_of(*(Formula(kind, Entry(key, self._part(keyword, key)), below(pointer, key)) for key in value))
        if keyword == "propertyNames":
            return Formula("names", self._part(keyword), pointer)
        if keyword.startswith("depend"):
            parts = []
            for key, needed in value.items():
                then = _has_all(needed, below(pointer, key)) if isinstance(needed, list) else self._part(keyword, key)
                has_key = Formula("has", key, pointer)
                parts.append(Formula("any", (negated(has_key), all_of(has_key, then)), pointer))
            return all_of(*parts)
        if keyword == "unevaluatedProperties" and "additionalProperties" in self._schema:
            return TRUE
        keys = frozenset(self._schema.get("properties", ()))
        patterns = tuple(self._schema.get("patternProperties", ()))
        return Formula("others", Others(keys, patterns, self._part(keyword)), pointer)
