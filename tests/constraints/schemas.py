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
