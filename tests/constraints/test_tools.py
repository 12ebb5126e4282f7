import json

import jsonschema
import pytest
import torch

import hf_fastgen
from tests.support.cases import each_value
from tests.support.compare import fast, paths
from tests.support.models import EOS, tiny_model
from tests.support.spies import tokens_fed
from tests.support.tokenizers import tokenizer_of
from tests.support.tools import (
    CHAT,
    NOTE,
    STYLES,
    TOOLS,
    call_of,
    calls_for,
    chat_tokenizer,
    each_call,
    encoded,
    forced_call,
    replies,
    template_of,
    tool_of,
    written,
)

WEATHER, GET, STOP = call_of("get_weather", city="Rome"), call_of("get", text='é"}', is_done=True), call_of("stop")
FLAT = {"type": "function", "name": "stop"}  # as in OpenAI's Responses


@each_value
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("style", STYLES)
def test_what_the_template_writes_is_taken_and_read_back(style, choice):
    tokenizer = chat_tokenizer(style)
    turns = [calls_for(style, WEATHER), calls_for(style, GET, STOP, WEATHER)]
    output, could = replies(tokenizer, *(written(tokenizer, calls) for calls in turns), tool_choice=choice)
    assert could == [True, True] and output.tool_calls == turns and output.finish_reasons == ["eos", "eos"]


@pytest.mark.slow
@each_value
@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
@pytest.mark.parametrize("style", STYLES)
def test_a_random_model_writes_a_valid_call_in_the_templates_own_tokens(style, family):
    tokenizer = chat_tokenizer(style, family)
    model, inputs = tiny_model("llama", vocab_size=len(tokenizer)), encoded(tokenizer)
    options = dict(do_sample=True, seed=0, num_return_sequences=3, max_new_tokens=200, return_dict_in_generate=True)
    options |= {"thinking_budget": 2} if "thinking" in style else {}
    choice = {"type": "function", "function": {"name": "get"}}
    output = fast(model, **inputs, **options, tokenizer=tokenizer, tools=TOOLS, tool_choice=choice)
    assert output.finish_reasons == ["eos"] * 3
    for ids, (call,) in zip(output.sequences[:, inputs["input_ids"].shape[1] :], output.tool_calls, strict=True):
        assert call["function"]["name"] == "get"
        jsonschema.validate(call["function"]["arguments"], {**NOTE["function"]["parameters"], "maxProperties": 2})
        text = written(tokenizer, [call])  # so the template takes it
        added = {token for name, token in tokenizer.get_added_vocab().items() if name in text and "think" not in name}
        assert added <= set(ids.tolist())


@pytest.mark.parametrize("style", STYLES)
def test_a_call_that_is_wrong_cannot_be_written(style):
    tokenizer = chat_tokenizer(style)
    wrong = [
        call_of("get_weather", city="Oslo"),
        call_of("get_weather"),
        call_of("get_weather", city="Rome", hour=1),
        call_of("stop", now=True),
        call_of("go"),
    ]
    output, could = replies(tokenizer, *(written(tokenizer, calls_for(style, call)) for call in wrong))
    assert could == [False] * 4 + [style == "llama"]  # without a tag, another name is text
    assert style != "llama" or output.tool_calls[-1] == []


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize("style", ["qwen", "spelt", "mistral", "tekken"])
def test_each_choice_allows_its_own_replies(style):
    tokenizer = chat_tokenizer(style)
    one, other, two = (written(tokenizer, calls_for(style, *calls)) for calls in ([STOP], [WEATHER], [STOP, STOP]))
    wishes = "the end", one, other, two, "the cat\n" + one
    expected = [
        ({}, [1, 1, 1, 1, 1]),
        ({"tool_choice": "none"}, [1, 0, 0, 0, 0]),
        ({"tool_choice": "required"}, [0, 1, 1, 1, 0]),
        ({"tool_choice": "stop"}, [0, 1, 0, 0, 0]),
        ({"parallel_tool_calls": False}, [1, 1, 1, 0, 1]),
        ({"tool_choice": allowed("auto", "stop", "get")}, [1, 1, 0, 1, 1]),
        ({"tool_choice": allowed("auto")}, [1, 0, 0, 0, 0]),
        ({"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [FLAT]}}, [0, 1, 0, 1, 0]),
        ({"tool_choice": FLAT}, [0, 1, 0, 0, 0]),
    ]
    output, could = replies(tokenizer, *wishes * len(expected), per_row=[row for row, _ in expected for _ in wishes])
    assert could == [bool(flag) for _, flags in expected for flag in flags]
    assert list(map(len, output.tool_calls[:10])) == [0, 1, 1, 2, 1, 0, 0, 0, 0, 0]


def test_without_a_tag_only_the_start_of_a_reply_opens_a_call():
    tokenizer = chat_tokenizer("llama")
    call = written(tokenizer, [WEATHER])
    wishes = "<|py|>" + call, "\n" + call, "the " + call, '{"cat": 1}', 'the {"name": "cat"}', "the<|py|>" + call
    output, could = replies(tokenizer, *wishes, call + call)
    assert could == [True] * 6 + [False] and list(map(len, output.tool_calls)) == [1, 1, 0, 0, 0, 0, 1]
    assert replies(tokenizer, *wishes, tool_choice="none")[1] == [False, False, True, True, True, True]


def test_a_tag_in_pieces_opens_a_call_unless_it_is_a_special_token():
    for style, opener, is_call in [("qwen", "<tool_call>", True), ("tekken", "[TOOL_CALLS]", False)]:
        tokenizer = chat_tokenizer(style)
        pieces = [token for letter in opener for token in tokenizer.encode(letter)]
        call = tokenizer.encode(written(tokenizer, [STOP]))[1:]
        output, could = replies(tokenizer, pieces + call, pieces + tokenizer.encode("the end"))
        assert could == [True, not is_call] and output.tool_calls[0] == [STOP] * is_call


@pytest.mark.parametrize("choice", ["auto", "none"])
@pytest.mark.parametrize("style", ["qwen", "llama", "mistral"])
def test_text_is_stocks_until_a_call_opens(style, choice):
    tokenizer = chat_tokenizer(style)
    model, inputs = tiny_model("llama", vocab_size=len(tokenizer)), encoded(tokenizer)
    openers = [tokenizer.get_vocab().get(text, 2) for text in ("<tool_call>", "[TOOL_CALLS]", "ÿ")]  # and the byte FF
    options = dict(inputs, do_sample=True, top_k=0, temperature=3.0, seed=0, num_return_sequences=8, max_new_tokens=40)
    free = fast(model, **options, suppress_tokens=openers)
    assert {0, 3} & set(free[:, -40:-20].flatten().tolist())
    held = fast(model, **options, suppress_tokens=openers, tokenizer=tokenizer, tools=TOOLS, tool_choice=choice)
    assert torch.equal(held, free)


@each_value
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("style", ["thinking", "spelt thinking"])
def test_a_thought_that_is_closed_holds_no_call(style, choice):
    tokenizer = chat_tokenizer(style)
    call, other = (written(tokenizer, [one]).partition("</think>\n\n")[2] for one in (WEATHER, STOP))
    rest = f"the <tool_call> end {other}</think>\n\n{call}"
    output, could = replies(tokenizer, "<think>" + rest, call, tool_choice=choice)
    assert all(could) and output.tool_calls == [[WEATHER]] * 2
    tokenizer.chat_template = tokenizer.chat_template.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    output, could = replies(tokenizer, rest, tool_choice=choice)
    assert all(could) and output.tool_calls == [[WEATHER]]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("style", ["qwen", "llama"])
def test_a_call_that_the_prompt_has_begun_goes_on(style, choice):
    tokenizer = chat_tokenizer(style)
    begun, name, rest = written(tokenizer, [WEATHER]).partition("get_weather")
    chat = [*CHAT, {"role": "assistant", "content": begun + name}]
    output, could = replies(tokenizer, rest, chat=chat, template={"continue_final_message": True}, tool_choice=choice)
    assert all(could) and output.tool_calls == [[WEATHER]]


def test_a_call_that_is_cut_short_is_left_out():
    tokenizer = chat_tokenizer("mistral")
    calls = calls_for("mistral", STOP, WEATHER)
    script = tokenizer.encode(written(tokenizer, calls))
    limits = [{"max_new_tokens": count} for count in (5, len(script) - 7, len(script) - 20)]
    output, _ = replies(tokenizer, *[script] * 3, per_row=limits)
    assert output.tool_calls == [[], calls[:1], calls[:1]] and output.finish_reasons == ["length"] * 3


def test_rows_have_their_own_tools_and_forms():
    tokenizer, own = chat_tokenizer("qwen"), tool_of("add", x={"const": 1})
    rows = [{}, {"tools": [own], "tool_choice": "required"}, {"regex": "a"}, {"tools": [], "tool_choice": "auto"}]
    wishes = [written(tokenizer, [call]) for call in (STOP, call_of("add", x=1), STOP, call_of("go"))]
    output, could = replies(tokenizer, *wishes, tool_choice="stop", per_row=rows)
    assert could == [True, True, False, True] and output.texts[2] == "a"
    assert output.tool_calls == [[STOP], [call_of("add", x=1)], [], []]
    assert replies(tokenizer, "the", regex="a", tool_choice="none")[0].texts == ["a"]


def test_tools_and_a_json_schema_meet_from_the_call_and_from_a_row():
    tokenizer, number = chat_tokenizer("qwen"), {"json_schema": {"const": 1}}
    wishes = written(tokenizer, [STOP]), "1", "2"

    def could(row, **options):
        return replies(tokenizer, *wishes, per_row=[row] * 3, **options)[1]

    assert could({}, **number) == could(number) == could({"tools": TOOLS}, tools=None, **number) == [True, True, False]
    assert could({"tool_choice": "required"}, **number) == [True, False, False]
    assert could({"tool_choice": "none"}, **number) == could(number, tool_choice="stop") == [False, True, False]
    assert could({"json_schema": {"const": 2}}, **number) == [True, False, True]


def test_schemas_keep_their_meaning():
    tokenizer = chat_tokenizer("qwen")
    point = {"properties": {"at": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"type": "integer"}}}
    tools = [
        {"name": "flat", "description": "", "parameters": point},
        {"name": "open", "input_schema": {"properties": {}, "additionalProperties": {"type": "boolean"}}},
        {"name": "any", "parameters": {"type": "object"}},
        tool_of("named", enum={"type": "string", "nullable": True}, nullable={"type": "boolean"}),
        TOOLS[0],
    ]
    right = [call_of("flat", at=1), call_of("open", b=True), call_of("any", b=[]), call_of("flat")]
    right += [call_of("named", enum=None, nullable=True), call_of("get_weather", city="Rome", days=None)]
    wrong = [call_of("flat", at="1"), call_of("flat", b=1), call_of("open", b=1), call_of("get_weather", city=None)]
    could = replies(tokenizer, *(written(tokenizer, [call]) for call in right + wrong), tools=tools)[1]
    assert could == [True] * len(right) + [False] * len(wrong)


OTHER_FORMATS = {
    "arguments first": each_call('<call>{"arguments": {{ f.arguments | tojson }}, "name": "{{ f.name }}"}</call>'),
    "name in the tag": each_call("<function={{ f.name }}>{{ f.arguments | tojson }}</function>", "\n"),
    "compact": each_call("{{ f | tojson(separators=(',', ':')) }}", "; "),
    "indented": "Action: [\n" + each_call("{{ f | tojson(indent=4) }}", ",\n") + "\n]",
    "in words": each_call("Action: {{ f.name }}\nInput: {{ f.arguments | tojson }}", "\n"),
    "nested": each_call("{{ {'type': 'function', 'function': f} | tojson }}", "\n"),
    "name last": each_call("Use {{ f.arguments | tojson }} with {{ f.name }}.", " "),
    "numbered": each_call('<call>{"n": {{ loop.index }}, "name": "{{ f.name }}", "a": {{ f.arguments | tojson }}}'),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_other_formats_with_json_arguments_are_learnt(name):
    tokenizer = chat_tokenizer("spelt")
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": template_of(OTHER_FORMATS[name])}
    calls = [GET, WEATHER][: 1 if name == "numbered" else 2]
    output, could = replies(tokenizer, written(tokenizer, calls), written(tokenizer, [call_of("get_weather")]))
    assert could == [True, False] and output.tool_calls[0] == calls


@pytest.mark.parametrize(("name", "text"), [("in words", "Action: none\nInput: {"), ("indented", "Action: [1]")])
def test_text_may_begin_as_a_call_without_a_tag_does(name, text):
    tokenizer = chat_tokenizer("spelt")
    tokenizer.chat_template = template_of(OTHER_FORMATS[name])
    output, could = replies(tokenizer, text, written(tokenizer, [STOP]) + "\nDone.")
    assert all(could) and output.tool_calls == [[], [STOP]]


def test_a_call_may_end_with_an_eos_of_its_own():
    tokenizer = chat_tokenizer("llama")
    tokenizer.chat_template = template_of(each_call("<|py|>{{ f | tojson }}<mask>"))
    output, _ = replies(tokenizer, written(tokenizer, [STOP]), eos_token_id=[EOS, tokenizer.mask_token_id])
    assert output.tool_calls == [[STOP]] and output.sequences[0, -1] == tokenizer.mask_token_id


REFUSED = {
    "has no chat template": None,
    "leaves out a message's `tool_calls`": "{% for m in messages %}{{ m.content }}</s>{% endfor %}",
    "does not take a message with `tool_calls`: No": template_of("{{ raise_exception('No.') }}"),
    "nothing before a call": template_of(each_call("{{ f.name }}\n{{ f.arguments | tojson }}")),
    "unknown way.*sample as '<call>zq7tool0 zq7a zq7b": template_of(
        each_call("<call>{{ f.name }} {{ f.arguments | join(' ') }}")
    ),
}


def generate(tokenizer, **options):
    model = tiny_model("gpt2", vocab_size=310)
    return fast(model, input_ids=torch.tensor([[9, 10]]), tokenizer=tokenizer, max_new_tokens=2, **options)


@pytest.mark.parametrize("message", REFUSED)
def test_other_formats_are_refused(message):
    tokenizer = tokenizer_of("byte_level")
    tokenizer.chat_template = REFUSED[message]
    with pytest.raises(ValueError, match=f"Cannot use `tools`.*{message}"):
        generate(tokenizer, tools=TOOLS)
    assert torch.equal(generate(tokenizer, tools=TOOLS, tool_choice="none"), generate(tokenizer))
    rows = [{"tools": TOOLS, "tool_choice": "none", "regex": "a"}]
    assert generate(tokenizer, per_row=rows, return_dict_in_generate=True).texts == ["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": NOTE}, "`tools` has to be a list"),
        ({"tools": "get"}, "not valid JSON"),
        ({"tools": [NOTE, 5]}, "Entry 1 of `tools` has to be a dict or a function"),
        ({"tools": [call_of]}, "Entry 0 of `tools` has no schema.*docstring"),
        ({"tools": [{"type": "web_search"}]}, "Entry 0 of `tools` needs a name"),
        ({"tools": [NOTE, NOTE]}, "two tools with the name 'get'"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "parameters of 'f'.*an object"),
        ({"tools": [{"name": "f", "parameters": {"schema": {"type": "object"}}}]}, "parameters of 'f'.*an object"),
        ({"tools": [tool_of("f", x={"type": "string", "pattern": "(a"})]}, "'f', at #/properties/x/pattern"),
        ({"tools": [tool_of("f", x={"$ref": "other.json"})]}, "'f', at #/properties/x/.ref"),
        ({"tools": [{"name": "f", "args": {"type": "object"}}]}, "'f'.*unknown key 'args'"),
        ({"tools": [{"name": "f", "type": "object", "properties": {"a": {}}}]}, "'f'.*unknown key 'properties'"),
        ({"tools": [{"function": {"name": "f", "schema": '{"type": "object"}'}}]}, "'f'.*unknown key 'schema'"),
        ({"tools": [{"name": "f", "parameters": {"type": "dict"}}]}, "'f', at #/type, 'dict'.*Write \"object\""),
        ({"tools": [tool_of("f", x={"type": "float"})]}, "at #/properties/x/type, 'float'.*Write \"number\""),
        ({"tools": [tool_of("f", x={"items": {"type": ["null", "Tuple[int]"]}})]}, 'Write "array"'),
        ({"tools": [tool_of("f", x={"type": "STRING"})]}, 'Write "string"'),
        ({"tools": [tool_of("f", x={"type": "any"})]}, "Leave out `type`"),
        ({"tools": [tool_of("f", x={"type": "Point"})]}, "Its types are object, array"),
        ({"json_schema": {"type": "int"}}, 'in `json_schema`, at #/type.*Write "integer"'),
        ({"tool_choice": allowed("auto", "go")}, "`tool_choice` allows 'go'.*get_weather"),
        ({"tool_choice": allowed("required")}, "`tool_choice` has to be"),
        ({"tool_choice": allowed("any", "get")}, "`tool_choice` has to be"),
        ({"tool_choice": "any"}, "`tool_choice` is 'any'.*get_weather"),
        ({"tool_choice": {"name": "get"}}, "`tool_choice` has to be"),
        ({"tool_choice": "required", "tools": []}, "the call has no `tools`"),
        ({"per_row": [{"tool_choice": "get"}], "tools": None}, "that entry of `per_row` has no `tools`"),
        ({"regex": "a"}, "also has `regex`"),
        ({"tokenizer": None}, "`tools` works on text"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        generate(**{"tokenizer": chat_tokenizer("qwen"), "tools": TOOLS, **options})


def test_a_forced_call_with_beams_in_stocks_loop_and_in_explain():
    model, options = forced_call()
    output = fast(model, **options, return_dict_in_generate=True)
    assert output.generated_lengths.tolist() == [30] and output.tool_calls[0][0]["function"]["name"] in output.texts[0]
    with hf_fastgen.install("processors"):
        assert torch.equal(model.generate(**options), output.sequences)
    beams = fast(model, **options, num_beams=3, num_return_sequences=3, return_dict_in_generate=True)
    bodies = [json.loads(text.removeprefix("<tool_call>").removesuffix("</tool_call>")) for text in beams.texts]
    assert beams.tool_calls == [[call_of(options["tool_choice"], **body["arguments"])] for body in bodies]
    assert "ToolCallLogitsProcessor" in paths(model, **options).fast


def test_a_forced_call_of_30_tokens_takes_few_passes():
    model, options = forced_call()
    with tokens_fed(model) as undrafted:
        expected = fast(model, **options, speculate=False)
    with tokens_fed(model) as passes:
        assert torch.equal(fast(model, **options), expected)
    assert len(undrafted) == 30 and len(passes) <= 12
