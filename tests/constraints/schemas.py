"""Random JSON schemas whose texts are short enough for a random model to finish."""

_FORMATS = ["date", "ipv4", "uuid"]


def _scalar(pick):
    low = pick.randint(-50, 50)
    return pick.choice(
        [
            {"type": "boolean"},
            {"type": ["null", "boolean"]},
            {"type": "integer", "minimum": low, "maximum": low + pick.randint(0, 300)},
            {
                "type": "integer",
                "exclusiveMinimum": low,
                "exclusiveMaximum": low + 40,
                "multipleOf": pick.randint(1, 9),
            },
            {"type": "number", "minimum": low, "maximum": low + 0.5},
            {"type": "string", "minLength": pick.randint(0, 2), "maxLength": pick.randint(2, 5)},
            {"type": "string", "pattern": pick.choice(["^[a-c]{2}\\d?$", "^(yes|no)$", '^["\\\\é]{1,3}$'])},
            {"type": "string", "format": pick.choice(_FORMATS)},
            {"enum": pick.sample(["a", "世界", 'q"\n', 1, 2.5, None, [1], {"k": True}], 3)},
            {"const": pick.choice(["café", 0, False])},
            {"allOf": [{"type": "integer", "minimum": low}, {"maximum": low + 5}]},
            {"oneOf": [{"type": "null"}, {"type": "string", "maxLength": 1}]},
            {"$ref": "#/$defs/chain"},
        ]
    )


def _part(pick, depth):
    if not depth or pick.random() < 0.2:
        return _scalar(pick)
    parts = [_part(pick, depth - 1) for _ in range(pick.randint(1, 3))]
    names = pick.sample(["id", "b", "a", "né", 'q"', "the cat"], len(parts))
    fields = {"properties": dict(zip(names, parts, strict=True)), "required": names[pick.randint(0, 1) :]}
    return pick.choice(
        [
            *[{"type": "object", **fields, "additionalProperties": False}] * 2,
            {"type": "array", "items": parts[0], "minItems": pick.randint(0, 2), "maxItems": 2},
            {"type": "array", "prefixItems": parts, "items": False, "minItems": 1},
            {"anyOf": parts},
        ]
    )


def random_schema(pick):
    chain = {"type": "array", "items": {"$ref": "#/$defs/chain"}, "maxItems": 1}
    return {**_part(pick, 2), "$defs": {"chain": chain}}


KEYS = ["a", "b", "é"]
SCALARS = [None, True, False, 0, 1, -3, 6, 2**53 + 1, 0.5, -2.25, 1e-07, 1.5e-30, "", "a", "ab", "b/", "é", "😀\n"]


def random_value(pick, depth=2):
    kind = pick.random() if depth else 1
    if kind < 0.2:
        return [random_value(pick, depth - 1) for _ in range(pick.randint(0, 3))]
    if kind < 0.55:
        return {key: random_value(pick, depth - 1) for key in pick.sample(KEYS, pick.randint(0, 3))}
    return pick.choice(SCALARS)


def tangled_schema(pick, depth=2):
    """Keywords of all kinds side by side, whether or not anything fits them."""

    def inner():
        return tangled_schema(pick, depth - 1) if pick.random() < 0.9 else pick.random() < 0.5

    def keys():
        return pick.sample(KEYS, pick.randint(1, 2))

    plain = {
        "type": lambda: pick.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 3),
        "enum": lambda: [random_value(pick, 1) for _ in range(4)],
        "required": keys,
        "pattern": lambda: pick.choice(["^a", "b$", "é|^$", "^[^a]+$", "(^|a)b", "^.{2}$"]),
        "dependentRequired": lambda: {pick.choice(KEYS): keys()},
        **dict.fromkeys(["minimum", "maximum"], lambda: pick.choice([0, 1, -2.25, 0.5, 1e-07, 100])),
        **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], lambda: pick.choice([0, 1, -3, 0.5])),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], lambda: pick.randint(0, 2)),
        **dict.fromkeys(["minProperties", "maxProperties"], lambda: pick.randint(0, 2)),
    }
    nested = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner(), inner()]),
        **dict.fromkeys(["not", "items", "contains", "additionalProperties", "propertyNames"], inner),
        **dict.fromkeys(["properties", "dependentSchemas"], lambda: {key: inner() for key in keys()}),
        "patternProperties": lambda: {pattern: inner() for pattern in pick.sample(["^a", "b", "."], 2)},
        "if": inner,
    }
    schema = {name: plain[name]() for name in pick.sample(sorted(plain), pick.randint(1, 2))}
    schema |= {name: nested[name]() for name in pick.sample(sorted(nested), depth)}
    return schema | ({"then": inner(), "else": inner()} if "if" in schema else {})


_WITH_VALUES = [
    ({"type": "string"}, 'a "b" <é>\n/ </tool_call>'),
    ({"type": "integer", "minimum": -9}, -7),
    ({"type": "number"}, 2.5e-07),
    ({"enum": ["a/b&c", None]}, "a/b&c"),
    ({"type": "string", "nullable": True}, None),
    ({"type": "string", "format": "uri"}, "https://a.org/?b&c"),
    ({"type": "string", "pattern": "^(?=.*\\d)\\w+$"}, "a1"),
    ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, ["b", "a"]),
    ({"type": "object"}, {"z": [], "y": {}}),
]


def _part_with_value(pick, depth, definitions):
    if not depth or pick.random() < 0.5:
        return pick.choice(_WITH_VALUES)
    schema, value = object_with_value(pick, depth - 1, definitions)
    definitions[name := f"d{len(definitions)}"] = schema
    return pick.choice(
        [
            (schema, value),
            ({"$ref": f"#/$defs/{name}"}, value),
            ({"anyOf": [{"type": "null"}, {"required": ["other"]}, schema]}, value),
            ({"type": "array", "items": schema}, [value, dict(reversed(value.items()))]),
        ]
    )


def object_with_value(pick, depth, definitions):
    """An object's schema, and a value that fits it, with its keys shuffled. `definitions` gains the `$defs`."""
    keys = pick.sample(["id", "name", "né", "q", "query", "type"], pick.randint(0, 4))
    parts = {key: _part_with_value(pick, depth, definitions) for key in keys}
    members = [(key, value) for key, (_, value) in parts.items() if pick.random() < 0.8]
    required = [key for key, _ in members if pick.random() < 0.5]
    properties = [(key, schema) for key, (schema, _) in parts.items()]
    schema = {"type": "object", "properties": dict(properties), "required": required}
    match pick.choice(["plain", "closed", "open", "bounded", "dependent", "halves"]):
        case "closed":
            schema["additionalProperties"] = False
        case "open":
            schema["additionalProperties"] = {"type": "boolean"}
            members.append(("more", True))
        case "bounded":
            schema |= {"minProperties": len(members), "maxProperties": len(members)}
        case "dependent":
            schema["dependentRequired"] = {key: [other for other, _ in members] for key, _ in members[:1]}
        case "halves":
            schema = {"allOf": [{"properties": dict(properties[:1])}, {**schema, "properties": dict(properties[1:])}]}
    return schema, dict(pick.sample(members, len(members)))
