import dataclasses
import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from hf_fastgen.controls.constraints.schema.source import schema_text
from hf_fastgen.text.schema import validation
from hf_fastgen.text.schema.validation import why_invalid
from tests.constraints.matching import Language
from tests.constraints.schemas import random_schema, random_value, tangled_schema

pytestmark = pytest.mark.any_version
NAMED = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


def orders(value):
    """The value, with the keys of its objects in each order."""
    if isinstance(value, list):
        return [list(items) for items in itertools.product(*map(orders, value))]
    if not isinstance(value, dict):
        return [value]
    members = [[(key, one) for one in orders(inner)] for key, inner in value.items()]
    return [dict(order) for chosen in itertools.product(*members) for order in itertools.permutations(chosen)]


@pytest.mark.slow
def test_a_text_can_be_written_exactly_if_it_is_valid():
    compiled = 0
    for seed in range(100):
        pick = random.Random(seed)
        validator = jsonschema.Draft202012Validator(schema := tangled_schema(pick))
        values = [random_value(pick) for _ in range(40)]
        assert [why_invalid(value, schema) is None for value in values] == list(map(validator.is_valid, values))
        try:
            language = Language(json_schema=schema)
        except ValueError as error:
            assert re.search("at #.*(no value fits|cannot be enforced|repeating a key)", str(error)), schema
            assert "no value fits" not in str(error) or not any(map(validator.is_valid, values)), schema
            continue
        compiled += 1
        for value in values:
            layout = {"ensure_ascii": pick.random() < 0.5, "separators": pick.choice([(",", ":"), (", ", ": ")])}
            is_written = any(json.dumps(one, **layout) in language for one in orders(value))
            assert is_written == validator.is_valid(value), (schema, value)
        for text in filter(None, (language.sample(pick) for _ in range(8))):
            assert validator.is_valid(json.loads(text)), (schema, text)
    assert compiled >= 65


def test_random_texts_of_random_schemas_are_valid():
    texts = 0
    for seed in range(100):
        pick = random.Random(seed)
        language = Language(json_schema=(schema := random_schema(pick)))
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for text in filter(None, (language.sample(pick) for _ in range(5))):
            validator.validate(json.loads(text))
            texts += 1
    assert texts > 450


def test_numbers_are_held_to_their_bounds():
    pick = random.Random(0)

    def number():
        scaled = round(pick.uniform(-9, 9), pick.randint(0, 15)) * 10.0 ** pick.choice([0, 0, 1, 3, -3, -9, 18, 40])
        return pick.choice([scaled, scaled, int(scaled), 0, 2**63 - 1, -(2**63)])

    for _ in range(60):
        low, high = sorted([number(), number()])
        bounds = {pick.choice(["minimum", "exclusiveMinimum"]): low, pick.choice(["maximum", "exclusiveMaximum"]): high}
        kept = pick.sample(sorted(bounds.items()), pick.randint(1, 2) if high - low > 2 else 1)
        schema = {"type": pick.choice(["number", "integer"]), **dict(kept)}
        language, validator = Language(json_schema=schema), jsonschema.Draft202012Validator(schema)
        for value in [low, high, *(number() for _ in range(20))]:
            if len(str(value)) < 25 and (schema["type"] == "number" or isinstance(value, int)):
                assert (json.dumps(value) in language) == validator.is_valid(value), (schema, value)
        for _ in range(5):
            validator.validate(json.loads(language.sample(pick)))


def test_multiples_are_exact_and_have_no_dead_end():
    pick = random.Random(0)
    for step, bounds in itertools.product([7, 1000, 86400, 0.25, 0.123], [{}, {"minimum": -5, "maximum": 10**6}]):
        language, unit = (
            Language(json_schema={"type": "number", "multipleOf": step, **bounds}),
            decimal.Decimal(str(step)),
        )
        for _ in range(10):
            assert decimal.Decimal(language.sample(pick)) % unit == 0
            value = unit * pick.randint(0, 11)
            assert str(value) in language and str(value + decimal.Decimal("0.1")) not in language


class Person(pydantic.BaseModel):
    name: str


class Open(Person, extra="allow"):
    pass


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    is_good: bool = True
    kind: Literal["dog"] = "dog"


@dataclasses.dataclass
class Point:
    x: float
    y: float = 0.0


PET = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
COLOUR = enum.Enum("Colour", {"RED": "red", "GREEN": "grün"})
FIELDS = [
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, uuid.UUID, pydantic.UUID4, decimal.Decimal),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.IPvAnyAddress, pydantic.HttpUrl, pydantic.AnyUrl),
    *(PET, list[Person], Point, set[COLOUR], tuple[int, bool], dict[int, bool], dict[COLOUR, int], Open, str | None),
    Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2, gt=1)],
    Annotated[float, pydantic.Field(gt=0, lt=1)],
    Annotated[int, pydantic.Field(multiple_of=7)] | bool,
    Annotated[str, pydantic.Field(pattern=r"^\w\W\S\p{Ogham}$")],
    dict[Annotated[str, pydantic.Field(pattern="^a")], int],
]


@pytest.mark.parametrize("first", [0, 1])
def test_what_a_class_lets_through_validates_with_pydantic(first):
    pick = random.Random(0)
    for field in FIELDS[first::2]:
        model = pydantic.create_model("Model", value=(field, ...))
        language = Language(json_schema=model)
        texts = list(filter(None, (language.sample(pick) for _ in range(40))))
        assert len(texts) >= 10, field
        for text in texts:
            model.model_validate_json(text)


def case(schema, accepted, refused):
    return schema, accepted.split(), refused.split()


TEXTS = {
    "escapes": case(
        NAMED,
        r'{"name":"Ren\u00e9e"} {"name":"\ud83d\uDE00\/"} {"name":"","\u00e9":1}',
        r'{"name":"\ud83d"} {"name":"","n\u0061me":1} {"name":"","name":1}',
    ),
    "escapes in a pattern": case({"pattern": "^R.+e$"}, r'"Ren\u00E9e" "R\u003ce" "Rée"', r'"R\ne" "Re"'),
    "escapes in an enum": case({"enum": ["é😀"]}, r'"é😀" "\u00e9\ud83d\ude00"', r'"\u00e8😀"'),
    "usual escapes": case({"enum": ["a/<"]}, r'"a/<" "a\/\u003c"', r'"a/\u003e"'),
    "order": case(
        {"properties": dict.fromkeys("abcd", True), "required": ["d", "b"]},
        '{"c":1,"b":1,"a":1,"d":1} {"b":1,"d":1,"x":1,"c":1,"a":1}',
        '{"d":1,"b":1} {"a":1,"b":1,"d":1,"a":1} {"b":1,"a":1} {"x":1,"b":1,"d":1}',
    ),
    "order of optional keys": case(
        {"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"properties": {"a": {}, "b": {}}}}},
        '[{"b":2,"a":1},{"a":1,"b":2}]',
        '[{"b":2,"b":2}]',
    ),
    "order in a union": case(
        {"anyOf": [{"required": ["a", "b"]}, {"required": ["c"]}]}, '{"a":1,"b":1} {"c":1,"b":1}', '{"b":1,"a":1}'
    ),
    "order of described keys": case(
        {**NAMED, "additionalProperties": {"type": "null"}}, '{"x":null,"name":"","y":null}', '{"x":null}'
    ),
    "order of keys that a condition requires": case(
        {"if": {"properties": {"a": {"const": 1}}, "required": ["a"]}, "then": {"required": ["b"]}},
        '{"b":0,"a":1} {"a":1,"b":0}',
        '{"a":1}',
    ),
    "anchors": case({"pattern": "^(^a|b)(c|$)|(?i)Z$"}, '"bcd" "b" "xz" "a"', '"bd" "zx"'),
    "response format": case(
        {"type": "json_schema", "json_schema": {"name": "n", "schema": NAMED}}, '{"name":""}', "42"
    ),
    "named schema": case({"name": "person", "strict": True, "schema": NAMED}, '{"name":""}', "42"),
    "tool": case({"name": "greet", "description": "Greets.", "parameters": NAMED}, '{"name":""}', "42"),
    "function": case({"type": "function", "function": {"name": "n", "parameters": NAMED}}, '{"name":""}', "42"),
    "MCP's tool": case({"name": "greet", "inputSchema": NAMED}, '{"name":""}', "42"),
    "anything": case({}, '42 {"a":[null]}', "4."),
    "a class": case(Person, '{"name":"A"}', r'{"name":"A","note":"x"} {"name":"A","n\u0061me":1}'),
    "an open class": case(Open, '{"name":"A","note":"x"}', r'{"name":"A","n\u0061me":1}'),
    "tags": case(pydantic.RootModel[PET], '{"kind":"cat"} {"is_good":true,"kind":"dog"}', '{} {"lives":1}'),
    "dates": case({"format": "date"}, '"2024-02-29" "2000-02-29"', '"2023-02-29" "1900-02-29" "0000-01-01"'),
    "unknown format": case({"type": "string", "format": "colour"}, '"x"', "1"),
    "integers": case({"type": "integer"}, f"{2**64} {-(2**63)} {'9' * 24}", "9" * 25),
    "numbers": case({"type": "number"}, "-1.7976931348623157e+308 5e-324", f"0.{'1' * 25} 2e308 {'9' * 25}"),
    "multiples": case({"multipleOf": 5}, f"-15 {10**18}", f"7 {10**25}"),
    "a large constant": case({"const": 2**53 + 1}, f"{2**53 + 1}", f"{2**53}"),
    "unique": case({"items": {"enum": [1, 1.0, "a"]}, "uniqueItems": True}, '[] ["a",1]', "[1,1] [1,1.0]"),
    "dependencies": case({"dependencies": {"a": ["b"]}}, '{"a":1,"b":1} {"b":1,"a":1} {"b":1}', '{"a":1}'),
    "draft 4": case(
        {"minimum": 0, "exclusiveMinimum": True, "items": [{}], "additionalItems": False}, "1 [1]", "0 [1,2]"
    ),
    "references": case(
        {
            "$id": "urn:a",
            "items": {"$ref": "#/$defs/a%20b"},
            "$defs": {"a b": {"$ref": "#c"}, "c": {"$anchor": "c", "const": 1}},
        },
        "[1]",
        "[2]",
    ),
    "an optional part that nothing fits": case({"properties": {"a": {"enum": []}}}, "{}", '{"a":1}'),
    "white space": ({**NAMED, "x-guidance": {"whitespace_flexible": True}}, ['{\n  "name" : "a"\n}'], ["{ }"]),
    "wide": case(
        {"properties": {f"p{n}": {"type": "null"} for n in range(600)}},
        '{"p599":null,"p0":null,"p70":null}',
        '{"p9":1}',
    ),
}


def test_each_schema_has_its_texts():
    for name, (schema, accepted, refused) in TEXTS.items():
        language = Language(json_schema=schema)
        assert [text for text in accepted + refused if text in language] == accepted, name


def test_the_check_of_a_finished_value_takes_what_the_grammar_does():
    for name, (schema, accepted, _) in TEXTS.items():
        for text in accepted:
            assert why_invalid(json.loads(text), json.loads(schema_text(schema))) is None, name
    for name in ("dates", "multiples", "dependencies", "draft 4", "references", "anchors"):
        schema, _, refused = TEXTS[name]
        assert why_invalid(json.loads(refused[0]), schema), name
    assert why_invalid(0.07, {"multipleOf": 0.01}) is None


REFUSALS = [
    ({"properties": {"a/b": {"uniqueItems": True}}}, "#/properties/a~1b/uniqueItems"),
    ({"items": {"pattern": "(?=a)"}}, "#/items/pattern"),
    ({"items": {"pattern": "(a"}}, "#/items/pattern"),
    ({"items": {"minProperties": 2}}, "#/items"),
    ({"items": {"$ref": "other.json"}}, "#/items/$ref"),
    ({"items": {"type": "text"}}, "#/items/type"),
    ({"items": {"required": True}}, "#/items/required"),
    ({"properties": {"a": "string"}}, "#/properties/a"),
    ({"not": {"additionalProperties": {"type": "null"}}}, "#/not/additionalProperties"),
    ({**NAMED, "properties": {"name": {"type": "integer", "minimum": 2, "maximum": 1}}}, "#/properties/name"),
    ({"$ref": "#"}, "#"),
    ({"multipleOf": 123456789}, "#/multipleOf"),
    ({"name": "string", "age": "integer"}, "#"),
]


def test_a_refusal_gives_the_pointer():
    for schema, pointer in REFUSALS:
        with pytest.raises(ValueError, match=f"`json_schema`.* at {re.escape(pointer)}, "):
            Language(json_schema=schema)


@pytest.mark.parametrize("schema", [{"pattern": "^$"}, {"enum": [""]}, {"maxLength": 1, "not": {"pattern": "."}}])
def test_the_empty_string_may_be_the_only_one(schema):
    language = Language(json_schema={"type": "string", **schema})
    assert '""' in language and '"a"' not in language


def test_a_pattern_that_backtracks_for_ever_is_given_up(monkeypatch):
    monkeypatch.setattr(validation, "_MOST_SECONDS", 0.01)
    assert "could not be checked" in why_invalid("a" * 60 + "!", {"pattern": "^(a|aa|a?)+(a|b)*\\1$"})
