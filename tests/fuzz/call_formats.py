"""A random template and vocabulary: a valid call comes back as it was, and a random model's calls are valid."""

import random

import jsonschema

from tests.support.compare import fast
from tests.support.templates import (
    TEMPLATES,
    VOCABULARIES,
    arguments_for,
    drawn_call,
    functions,
    tokenizer_for,
    turn_of,
    wanting,
    with_ids,
    writes_calls,
)
from tests.support.tools import tool_of

_SHORT = {"type": "string", "maxLength": 3}
_VALUES = [
    _SHORT,
    {"type": "string", "pattern": "^['\"\\\\<é\\n]{2}$"},
    {"type": ["string", "integer"], "minLength": 2, "maxLength": 2, "minimum": 0, "maximum": 200},
    {"enum": ["", "None", "7", 7, None, 'a"b', [True]]},
    {"type": "array", "items": {"anyOf": [_SHORT, {"type": "null"}]}, "maxItems": 2},
    {"type": "object", "properties": {"a b": _SHORT, "c": {"type": "boolean"}}, "additionalProperties": False},
]


def check_round_trip(tokenizer, pick, count):
    tools, calls = zip(*(drawn_call(pick) for _ in range(count)), strict=True)
    rows = [{"tools": [tool_of("fg"), tool], "tool_choice": pick.choice(["auto", "required", "f"])} for tool in tools]
    output, _ = wanting(tokenizer, *(turn_of(tokenizer, with_ids([call])) for call in calls), per_row=rows)
    assert list(map(functions, output.tool_calls)) == [functions([call]) for call in calls]


def check_random_model(tokenizer, pick, count):
    """Returns the number of rows that have ended."""
    tool = tool_of("f", **dict(zip(["x", "né"], pick.sample(_VALUES, 2), strict=True)))
    model, options = arguments_for(tokenizer, [""])
    options |= dict(logits_processor=None, max_new_tokens=400, do_sample=True, seed=pick.randrange(1000))
    options |= dict(num_return_sequences=count, thinking_budget=2, parallel_tool_calls=False)
    output = fast(model, **options, tools=[tool], tool_choice="required")
    assert not any(output.invalid_tool_calls)
    for calls, reason in zip(output.tool_calls, output.finish_reasons, strict=True):
        assert len(calls) == 1 or reason == "length"
        for call in calls:
            jsonschema.validate(call["function"]["arguments"], {**tool["function"]["parameters"], "maxProperties": 2})
    return output.finish_reasons.count("eos")


def compare(seed):
    """Returns whether the template writes calls."""
    pick = random.Random(seed)
    tokenizer = tokenizer_for(pick.choice(sorted(TEMPLATES)), pick.choice(sorted(VOCABULARIES)))
    if not writes_calls(tokenizer):
        return False
    check_round_trip(tokenizer, pick, 4)
    check_random_model(tokenizer, pick, 4)
    return True
