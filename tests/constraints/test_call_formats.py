"""Calls in each kind of format: in templates of our own, and in all that the installed trl ships."""

import random

import pytest
from transformers import pipeline

import hf_fastgen
from tests.fuzz.call_formats import check_random_model, check_round_trip
from tests.integration.test_tool_streams import as_deltas, joined
from tests.support.compare import fast, paths
from tests.support.spies import tokens_fed
from tests.support.templates import (
    OF_TRL,
    OURS,
    STRINGS,
    TAGGED_CALLS,
    VOCABULARIES,
    arguments_for,
    ending_ids,
    functions,
    model_for,
    tokenizer_for,
    turn_of,
    wanting,
    with_ids,
    writes_calls,
)
from tests.support.tools import CHAT, NOTE, call_of, tool_of, wishing

STOP, TOOLS = call_of("stop"), [NOTE, tool_of("stop"), tool_of("upload"), tool_of("user_info")]
GET = call_of("get", text="a b", is_done=True)


def of_trl(*names):
    """tox installs trl beside the newest transformers."""
    marks = [pytest.mark.any_version, pytest.mark.slow, pytest.mark.skipif(not OF_TRL, reason="needs trl")]
    return [pytest.param(name, marks=marks) for name in names]


# One of each way to write a call. For the first ones, trl has a response template that keeps a string a string.
PARSED = ["qwen3_coder", "qwen3_6", "nemotron_3_nano", "gemma4", "gptoss", "deepseekv3", "glm4moe", "lfm2_2_5"]
PARSED += ["lfm2_2_5_v3", "olmo3_instruct"]
FAMILIES = [*PARSED, "minicpm5", "deepseekv4_1_flash", "inkling", "muse_spark"]


def turn(tokenizer, *calls, **message):
    return turn_of(tokenizer, with_ids(calls), **message)


# The copies for training differ only in which tokens they mark, so they are left to the fuzz.
@pytest.mark.parametrize("name", [*OURS, *of_trl(*(name for name in OF_TRL if "training" not in name))])
def test_a_valid_call_comes_back_as_it_was(name):
    tokenizer = tokenizer_for(name)
    if name in (*OURS, *FAMILIES) or writes_calls(tokenizer):
        check_round_trip(tokenizer, random.Random(name), 2)
    else:
        with pytest.raises(ValueError, match=r"the chat template (leaves out|does not take)"):
            fast(model_for(tokenizer), **tokenizer("a", return_tensors="pt"), tokenizer=tokenizer, tools=TOOLS)


@pytest.mark.parametrize("name", ["tags", "quotes", *of_trl(*FAMILIES)])
def test_a_random_models_calls_are_valid(name):
    pick = random.Random(name)
    assert check_random_model(tokenizer_for(name, pick.choice(sorted(VOCABULARIES))), pick, 4) >= 2


@pytest.mark.parametrize(
    "name", ["tags", *of_trl("gemma4", "deepseekv4_1_flash", "lfm2_2_5", "lfm2_2_5_v3", "minicpm5")]
)
def test_a_string_keeps_every_character(name):
    tokenizer, tool = tokenizer_for(name, "special"), tool_of("f", a={"type": "string"}, b={"type": "array"})
    calls = [call_of("f", a=text, b=[text]) for text in STRINGS]
    output, _ = wanting(tokenizer, *(turn(tokenizer, call) for call in calls), tools=[tool])
    assert output.tool_calls == [[call] for call in calls]


def test_the_schema_gives_a_value_without_quotes_its_type():
    cases = [
        ({"type": "string"}, "7", "true", "[1]", "null"),
        ({"type": ["string", "integer"], "minLength": 3}, 7, "7.5", "seven"),
        ({"type": ["string", "integer"], "maximum": 5}, 5, "7"),
        ({"type": ["string", "array"], "maxLength": 2}, [1, 2, 3], "[a"),
        ({"enum": ["nil", None, [1]]}, "nil", None, [1]),
        ({}, 1.5, False, {"a": "b"}, "{a"),
    ]
    tokenizer, tools = tokenizer_for("tags"), [tool_of(f"f{n}", x=schema) for n, (schema, *_) in enumerate(cases)]
    calls = [call_of(f"f{n}", x=value) for n, (_, *values) in enumerate(cases) for value in values]
    output, _ = wanting(tokenizer, *(turn(tokenizer, call) for call in calls), tools=tools)
    assert list(map(functions, output.tool_calls)) == [functions([call]) for call in calls]


@pytest.mark.parametrize("name", [*OURS, *of_trl("gemma4", "gptoss", "muse_spark")])
def test_each_choice_allows_its_own_replies(name):
    tokenizer = tokenizer_for(name)
    wrong = call_of("get", text="too long", is_done=True), call_of("get", text="a"), call_of("stop", now=1)
    turns = [[], [GET], [call_of("upload")], [call_of("user_info")], *([call] for call in wrong)]
    texts = [turn(tokenizer, *calls) if calls else turn(tokenizer, content="Hi.") for calls in turns]
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[2:]}}
    expected = [("auto", [1, 1, 1, 1, 0, 0, 0]), ("none", [1, 0, 0, 0]), ("get", [0, 1, 0]), (only, [0, 0, 1, 1])]
    rows = [
        ({"tool_choice": choice}, *row) for choice, flags in expected for row in zip(texts, turns, flags, strict=False)
    ]
    options, wishes, meant, flags = zip(*rows, strict=True)
    output, could = wanting(tokenizer, *wishes, tools=TOOLS, per_row=list(options))
    assert could == list(map(bool, flags))
    assert all(got == calls for got, calls, flag in zip(output.tool_calls, meant, flags, strict=True) if flag)


@pytest.mark.parametrize("name", [*OURS, *of_trl("gemma4", "glm5", "olmo3_instruct", "inkling", "muse_spark")])
def test_several_calls_come_as_deltas(name):
    tokenizer, calls = tokenizer_for(name), [STOP, call_of("get", is_done=False, text='é"')]
    model, options = arguments_for(tokenizer, [turn(tokenizer, *calls)])
    pieces = list(hf_fastgen.stream(model, **options, tools=TOOLS, tool_choice="required"))
    assert joined(pieces) == ("", "", as_deltas(calls)) and pieces[-1].tool_calls == calls


def test_explain_names_the_processor_of_calls():
    model, options = arguments_for(tokenizer_for("tags"), ["a"])
    assert "ToolCallLogitsProcessor" in paths(model, **options, tools=TOOLS, json_schema={"const": 1}).fast


@pytest.mark.parametrize("name", of_trl("gptoss", "gemma4", "glm4moe", "inkling", "muse_spark", "mistral_large_4"))
def test_a_thought_in_the_templates_own_tags_comes_before_a_required_call(name):
    tokenizer = tokenizer_for(name)
    model, options = arguments_for(tokenizer, [turn(tokenizer, STOP, reasoning_content="Hm.", thinking="Hm.")])
    pieces = hf_fastgen.stream(model, **options, tools=TOOLS, tool_choice="required")
    assert joined(list(pieces)) == ("Hm.", "", as_deltas([STOP]))


@pytest.mark.parametrize("name", of_trl("gptoss"))
def test_a_call_may_name_its_channel_first_and_follow_a_text(name):
    tokenizer = tokenizer_for(name)
    tokenizer.add_tokens(["<|constrain|>"], special_tokens=True)
    text = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    text += "<|channel|>commentary to=functions.stop <|constrain|>json<|message|>{}<|call|>"
    model, options = arguments_for(tokenizer, [text])
    assert joined(list(hf_fastgen.stream(model, **options, tools=TOOLS))) == ("", "Wait.", as_deltas([STOP]))


@pytest.mark.parametrize("name", ["tags", "quotes", "channels", *of_trl("gemma4", "gptoss")])
def test_a_reply_that_the_prompt_has_begun_goes_on(name):
    tokenizer = tokenizer_for(name)
    for text, calls in [(turn(tokenizer, GET), [GET]), (turn(tokenizer, content="a b"), [])]:
        start, middle, rest = text.partition("a b")
        output, could = wanting(tokenizer, middle + rest, "too long" + rest, begun=start, tools=TOOLS)
        assert could == [True, not calls] and output.tool_calls[0] == calls


@pytest.mark.parametrize("name", ["tags", "python", "channels", *of_trl("llama3_1", "qwen3_6", "gptoss")])
def test_with_a_json_schema_the_reply_is_a_call_or_an_answer(name):
    tokenizer, answer = tokenizer_for(name), '{"name": "stop", "n": 1}'
    schema = tool_of("f", name={"type": "string"}, n={"type": "integer"})["function"]["parameters"]
    texts = [turn(tokenizer, GET), *(turn(tokenizer, content=text) for text in (answer, '{"name": 1}', "Hi."))]
    output, could = wanting(tokenizer, *texts, tools=TOOLS, json_schema=schema)
    assert could == [True, True, False, False] and output.tool_calls[:2] == [[GET], []]
    model, options = arguments_for(tokenizer, texts[1:2])
    assert joined(list(hf_fastgen.stream(model, **options, tools=TOOLS, json_schema=schema))) == ("", answer, [])


@pytest.mark.parametrize("name", ["tags", "quotes", "channels", *of_trl("qwen3_coder", "deepseekv4_1_flash")])
def test_the_text_that_a_format_fixes_is_drafted(name):
    tokenizer = tokenizer_for(name)
    tool, call = tool_of("get_the_weather", the_city={"type": "string"}), call_of("get_the_weather", the_city="Rom")
    model, options = arguments_for(tokenizer, [turn(tokenizer, call)])
    with tokens_fed(model) as passes:
        output = fast(model, **options | {"speculate": True}, tools=[tool], tool_choice="get_the_weather")
    assert output.tool_calls == [[call]] and len(passes) < output.generated_lengths[0] / 2


def with_stocks_parser(name):
    from trl.chat_template_utils import add_response_schema

    return add_response_schema(tokenizer_for(name))


def last_message(tokenizer, text, tools):
    generator = pipeline("text-generation", model_for(tokenizer), tokenizer=tokenizer, do_sample=False, device="cpu")
    script, prompt = tokenizer.encode(text), tokenizer.apply_chat_template(CHAT, tools, add_generation_prompt=True)
    options = dict(max_new_tokens=len(script) + 1, eos_token_id=ending_ids(tokenizer), replay=False)
    wish = wishing([script], len(prompt["input_ids"]))
    with hf_fastgen.install():
        (result,) = generator(CHAT, tools=tools, tool_choice="auto", logits_processor=[wish], **options)
    tokenizer.apply_chat_template(result["generated_text"], tools)  # the chat can go on
    return result["generated_text"][-1]


@pytest.mark.parametrize("name", of_trl(*PARSED, "qwen3", "llama3_1"))
def test_transformers_own_parser_agrees(name):
    tokenizer, arguments = (
        with_stocks_parser(name),
        dict(city="Paris, 7", code="7", days=7, is_exact=True, hours=[1, 2]),
    )
    kinds = {str: "string", int: "integer", bool: "boolean", list: "array"}
    tools = [tool_of("f", **{key: {"type": kinds[type(value)]} for key, value in arguments.items()})]
    model, options = arguments_for(tokenizer, [turn(tokenizer, call_of("f", **arguments))])
    output, prompt = fast(model, **options, tools=tools), options["input_ids"][0]
    parsed = tokenizer.parse_response(output.sequences[0, len(prompt) :], prefix=prompt, tools=tools)
    assert functions(output.tool_calls[0]) == functions(parsed["tool_calls"]) == functions([call_of("f", **arguments)])


@pytest.mark.parametrize("name", of_trl("gemma4", "qwen3_coder"))
def test_a_pipeline_keeps_a_call_that_transformers_own_parser_misreads(name):
    tokenizer, call = with_stocks_parser(name), call_of("f", a='</tool_call> "', b=[None])
    message = last_message(tokenizer, turn(tokenizer, call), [tool_of("f", a={"type": "string"}, b={"type": "array"})])
    assert message == {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize("name", of_trl("gptoss", "inkling"))
def test_a_pipelines_message_has_no_headers(name):
    tokenizer, message = tokenizer_for(name), {"content": "Hi.", "reasoning_content": "Hm."}
    assert last_message(tokenizer, turn(tokenizer, **message), TOOLS[1:]) == {"role": "assistant", **message}


@pytest.mark.slow
@pytest.mark.checkpoint
def test_a_real_model_goes_on_in_the_format_that_its_chat_has_used():
    generator = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", do_sample=False, dtype="float32")
    generator.tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}"
        f"{{% if m.tool_calls %}}{TAGGED_CALLS}{{% endif %}}<|im_end|>\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    chat = [
        {"role": "user", "content": "The weather in Rome for 2 days?"},
        {"role": "assistant", "content": "", "tool_calls": [call_of("weather", city="Rome", days=2)]},
        {"role": "user", "content": "The weather in New York for 5 days?"},
    ]
    tool = tool_of("weather", city={"type": "string"}, days={"type": "integer"})
    with hf_fastgen.install():
        (result,) = generator(chat, tools=[tool], tool_choice="weather", max_new_tokens=60)
    assert result["tool_calls"] == [call_of("weather", city="New York", days=5)]
