"""A constraint forbids only what is invalid: a model that wants a valid call gets that call."""

import json
import random

import pytest

from hf_fastgen.controls.constraints.tools.argument_grammar import lark_of_arguments
from tests.constraints.schemas import object_with_value
from tests.support.cases import pairwise, slow
from tests.support.tools import STYLES, call_of, calls_for, chat_tokenizer, replies, tool_of, written

STOP, WEATHER = call_of("stop"), call_of("get_weather", city="Rome")
LAYOUTS = [{}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}, {"indent": 1}, {"indent": "\t"}]


def tool_with(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def tagged(arguments, name="f"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>'


def answer_with(tokenizer, *calls):
    """What the template writes for those calls, after any thought."""
    return written(tokenizer, list(calls)).rpartition("</think>\n\n")[2]


def freely_written(pick, style, call):
    """The call with any order of its fields, and with any layout and escapes that an encoder may give it."""

    def encoded(value):
        text = json.dumps(value, ensure_ascii=pick.random() < 0.5, **pick.choice(LAYOUTS))
        return pick.choice([text, text.replace("/", "\\/").replace("&", "\\u0026").replace("<", "\\u003c")])

    name, arguments, gap = *call["function"].values(), pick.choice(["", " ", "\n"])
    if style == "tekken":
        return f"[TOOL_CALLS]{name}[ARGS]{gap}{encoded(arguments)}"
    fields = [("name", name), ("parameters" if style == "llama" else "arguments", arguments)]
    fields += [("id", call["id"])] if "id" in call else []
    body = encoded(dict(pick.sample(fields, len(fields))))
    if style == "mistral":
        return f"[TOOL_CALLS]{gap}[{gap}{body}{gap}]"
    return body if style == "llama" else f"<tool_call>{gap}{body}{gap}</tool_call>"


@pytest.mark.parametrize("style", ["qwen", *slow("spelt thinking", "llama", "mistral", "tekken")])
def test_valid_arguments_come_back_however_they_are_written(style):
    pick, rows, calls, wishes = random.Random(style), [], [], []
    while len(rows) < 12:
        schema, arguments = object_with_value(pick, 2, definitions := {})
        (call,) = calls_for(style, call_of("f", **arguments))
        if len(wish := freely_written(pick, style, call)) < 260:  # the longest sets the number of steps
            tools = [tool_of("fg", q={"type": "null"}), tool_with({**schema, "$defs": definitions})]
            rows.append({"tools": tools, "tool_choice": pick.choice(["auto", "required", "f"])})
            calls.append([call])
            wishes.append(wish)
    output, could = replies(chat_tokenizer(style), *wishes, per_row=rows)
    assert all(could) and json.dumps(output.tool_calls) == json.dumps(calls)  # with the keys' order


def test_each_argument_comes_once():
    tool = tool_with({"properties": {"limit": {}, "query": {"properties": {"a": {}}}}, "required": ["query"]})
    wrong = ['{"limit": 5}', '{"query": 1, "query": 1}', '{"limit": 5, "query": 1, "limit": 5}']
    wrong.append('{"query": {"a": 1, "a": 1}}')
    output, could = replies(chat_tokenizer("qwen"), *map(tagged, [{"query": "tea", "limit": 5}, *wrong]), tools=[tool])
    assert could == [True] + [False] * 4 and output.tool_calls[0] == [call_of("f", query="tea", limit=5)]


def wide(count):
    return {"type": "object", "properties": {f"k{number}": {"type": "integer"} for number in range(count)}}


def test_the_grammar_grows_only_as_the_number_of_arguments_does():
    small, large = (len(lark_of_arguments({**wide(count), "additionalProperties": False})) for count in (32, 64))
    assert large < 2.1 * small < 15_000


def test_more_arguments_than_a_parameter_has_bits():
    tools = [tool_with(wide(70)), tool_with({**wide(66), "required": list(wide(66)["properties"])}, "g")]
    tokenizer = chat_tokenizer("qwen")
    tokenizer.add_tokens([f'"k{number}": 1, ' for number in range(66)])  # which saves steps
    some, every = dict.fromkeys(["k69", "k63", "k64", "k0"], 1), dict.fromkeys(reversed(wide(66)["properties"]), 1)
    lacking = {key: 1 for key in every if key != "k65"}
    wishes = tagged(some), tagged(every, "g"), tagged('{"k69": 1, "k69": 2}'), tagged('{"k63": 1, "k63": 2}')
    output, could = replies(tokenizer, *wishes, tagged(lacking, "g"), tools=tools)
    assert could == [True, True, True, False, False]
    assert output.tool_calls[:3] == [[call_of("f", **some)], [call_of("g", **every)], []]
    assert output.invalid_tool_calls[2][0]["error"] == "The key 'k69' comes twice."


def test_a_schema_is_found_under_each_usual_key():
    schema = {"type": "object", "properties": {"text": {"type": "string"}}}
    tools = [{"name": "f", key: schema, "annotations": {"a": 1}} for key in ("inputSchema", "input_schema")]
    tools += [
        {"name": "f", "parameters": None, "inputSchema": schema},
        {"function": {"name": "f"}, "parameters": schema},
    ]
    rows = [{"tools": [tool]} for tool in [*tools, {"name": "f", "title": "F", "outputSchema": schema}]]
    output, could = replies(chat_tokenizer("qwen"), *[tagged({"text": "hi"})] * 5, per_row=rows)
    assert could == [True] * 4 + [False] and output.tool_calls[:4] == [[call_of("f", text="hi")]] * 4


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_text_may_follow_a_call(style):
    tokenizer, calls = chat_tokenizer(style), calls_for(style, STOP)
    rows = [{}, {"parallel_tool_calls": False}]
    wishes = [answer_with(tokenizer, *calls) + gap + "I have asked." for gap in ("\n", " ")]
    output, could = replies(tokenizer, *wishes, per_row=rows)
    assert all(could) and output.tool_calls == [calls] * len(rows)
    assert {reply.content for reply in output._record.replies} == {"I have asked."}


@pytest.mark.parametrize("style", STYLES)
def test_where_calls_are_required_a_text_after_them_ends_the_reply(style):
    tokenizer, calls = chat_tokenizer(style), calls_for(style, STOP)
    wishes = [answer_with(tokenizer, *calls) + gap + "Done." for gap in ("\n", " ", "")]
    output, _ = replies(tokenizer, *wishes, tool_choice="required", max_new_tokens=200)
    assert output.tool_calls == [calls] * 3 and output.finish_reasons == ["eos"] * 3
    assert not any(reply.content.strip() for reply in output._record.replies)


@pytest.mark.parametrize("style", ["spelt", "mistral", *slow("qwen", "tekken")])
def test_text_may_come_between_calls(style):
    tokenizer, (first, second) = chat_tokenizer(style), calls_for(style, STOP, WEATHER)
    script = tokenizer.encode(f"One. {written(tokenizer, [first])} Two.\n\n{written(tokenizer, [second])}")
    output, could = replies(tokenizer, script, script, per_row=[{}, {"max_new_tokens": len(script) - 25}])
    assert could[0] and output.tool_calls == [[first, second], [first]]
    assert {reply.content for reply in output._record.replies} == {"One. \nTwo."}


def test_a_call_too_many_ends_the_reply():
    tokenizer = chat_tokenizer("qwen")
    bias = {tokenizer.convert_tokens_to_ids("<tool_call>"): 50}
    script = tokenizer.encode(written(tokenizer, [STOP]) + "<tool_call>" * 3)
    output, _ = replies(tokenizer, script, parallel_tool_calls=False, per_row=[{"logit_bias": bias}])
    assert output.texts == [written(tokenizer, [STOP])] and output.finish_reasons == ["eos"]


@pytest.mark.slow
def test_without_a_tag_only_a_tools_name_commits_to_a_call():
    tokenizer, fields = chat_tokenizer("llama"), '"name": "stop", "parameters": {}'
    texts = ['{"name": "Oslo", "country": "Norway"}', '{"name": "stopper"}', '{"type": "function", "name": 1}']
    texts.append('{"parameters": {}, "name": "stop", "kind": 1}')
    calls = [f'{{"type": "function", {fields}}}', f'{{"type": "function", "function": {{{fields}}}}}']
    calls.append('{"name": "stop", "arguments": {}}')
    output, could = replies(tokenizer, *texts, *calls)
    assert all(could) and output.tool_calls == [[]] * 4 + [[STOP]] * 3 and not any(output.invalid_tool_calls)
    assert replies(tokenizer, *texts, *calls, tool_choice="none")[1] == [True] * 4 + [False] * 3
    assert replies(tokenizer, *calls, tool_choice="required")[0].tool_calls == [[STOP]] * 3
    wrong = [call.replace("{}", '{"a": 1}') for call in calls]
    output, could = replies(tokenizer, *wrong, '{"parameters": {"a": 1}, "name": "stop"}')
    assert could == [False] * 3 + [True] and output.tool_calls[3] == [] and len(output.invalid_tool_calls[3]) == 1


@pairwise
@pytest.mark.parametrize("choice", ["auto", "required", "get_weather"])
@pytest.mark.parametrize("style", ["thinking", "spelt thinking"])
def test_a_call_ends_a_thought_that_is_open(style, choice):
    tokenizer = chat_tokenizer(style)
    call = answer_with(tokenizer, WEATHER)
    wishes = [f"<think>a\n{call}", f"<think>a <tool_call> b {call}", f"<think>a\n{call}".replace("Rome", "Oslo")]
    output, could = replies(tokenizer, *wishes, tool_choice=choice, thinking_budget=30)
    assert could == [True, True, False] and output.tool_calls[:2] == [[WEATHER]] * 2
    assert not any(output.invalid_tool_calls)


def test_a_budget_holds_for_a_reply_with_tools():
    tokenizer = chat_tokenizer("thinking")
    wishes = "<think>a</think>b</think>c", "<think>a</think>b<think>c d e f", "\n<think>a b c d e f"
    texts = replies(tokenizer, *wishes, thinking_budget=1)[0].texts
    assert [(text.count("<think>"), text.count("</think>")) for text in texts] == [(1, 1)] * 3


# Each has a schema that no grammar enforces in full, a valid value, one that is invalid, and one that is ruled out.
UNENFORCED = [
    ({"type": "string", "pattern": "^(?!a)", "maxLength": 2}, "b", "a", "bbb"),
    ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, ["a", "b"], ["a", "a"], [1]),
    ({"type": "array", "contains": {"const": 1}, "minContains": 2}, [1, 1], [1, 2], 1),
    ({"type": "integer", "multipleOf": 123456789}, 123456789, 5, 0.5),
    ({"type": "object", "minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}, {}),
    ({"type": "object", "patternProperties": {"^(?!a)": {"type": "null"}}}, {"a": 1}, {"b": 1}, 1),
    ({"type": "object", "propertyNames": {"pattern": r"\bb"}}, {"b": 1}, {"ab": 1}, 1),
    ({"type": "object", "allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}, 1),
    ({"type": "string", "oneOf": [{"pattern": "(?=a)"}, {"maxLength": 1}]}, "b", "a", 1),
    ({"type": "integer", "not": {"multipleOf": 2}}, 1, 2, "a"),
]


def test_what_cannot_be_enforced_is_checked_afterwards():
    tools = [tool_of(f"t{number}", x=schema) for number, (schema, *_) in enumerate(UNENFORCED)]
    calls = [call_of(f"t{number}", x=value) for number, (_, *values) in enumerate(UNENFORCED) for value in values]
    tokenizer = chat_tokenizer("qwen")
    output, could = replies(tokenizer, *(written(tokenizer, [call]) for call in calls), tools=tools)
    assert could == [True, True, False] * len(tools)
    assert output.tool_calls[::3] == [[call] for call in calls[::3]] and not any(output.invalid_tool_calls[::3])
    assert not any(output.tool_calls[1::3])
    for call, (invalid,) in zip(calls[1::3], output.invalid_tool_calls[1::3], strict=True):
        assert invalid.pop("error").startswith("At $.x") and invalid == call


def test_a_schema_with_too_many_branches_is_only_checked():
    needs = {f"k{number}": [f"k{number + 20}"] for number in range(12)}
    tools = [tool_with({"dependentRequired": needs})]
    output, _ = replies(chat_tokenizer("qwen"), tagged({"k20": 1, "k0": 1}), tagged({"k0": 1}), tools=tools)
    assert output.tool_calls == [[call_of("f", k20=1, k0=1)], []] and "k20" in output.invalid_tool_calls[1][0]["error"]
