import functools
import inspect

import pytest
from transformers import TextGenerationPipeline, pipeline

import hf_fastgen
from hf_fastgen.batch.generation import Generation
from hf_fastgen.tasks.text_generation.batch_rules import BATCHING
from tests.batch.helpers import answers
from tests.support.models import tiny_model
from tests.support.tools import CHAT, TOOLS, call_of, chat_tokenizer, encoded, tool_of, wishing, written

OPTIONS = dict(do_sample=False, max_new_tokens=90)
ADD, STOP = tool_of("add", x={"const": 1}), call_of("stop")
TAG = tool_of("tag", names={"type": "array", "items": {"type": "string"}, "uniqueItems": True})


def generator_of(style="qwen", **options):
    tokenizer = chat_tokenizer(style)
    return pipeline("text-generation", tiny_model("llama", vocab_size=len(tokenizer)), tokenizer=tokenizer, **options)


@pytest.mark.parametrize("level", [True, "processors"])
@pytest.mark.parametrize("style", ["qwen", "llama", "mistral"])
def test_the_chat_that_comes_back_can_go_on(style, level):
    generator = generator_of(style)
    tokenizer, call = generator.tokenizer, {**call_of("get_weather", days=7, city="Rome"), "id": "abcdefghi"}
    inputs = encoded(tokenizer)
    wish = wishing([tokenizer.encode(written(tokenizer, [call]))], inputs["input_ids"].shape[1])
    options = dict(OPTIONS, tools=TOOLS, tool_choice="get_weather", logits_processor=[wish], max_new_tokens=110)
    with hf_fastgen.install(level):
        (result,) = generator(CHAT, **options)
        options |= dict(tokenizer=tokenizer, fastgen=True, return_dict_in_generate=True)
        output = generator.model.generate(**inputs, **options)
    assert [result["tool_calls"]] == output.tool_calls != [[]] and result["finish_reason"] == "eos"
    assert result["generated_text"] == [*CHAT, {"role": "assistant", "content": "", "tool_calls": output.tool_calls[0]}]
    prompt = encoded(generator.tokenizer, [result["generated_text"]])["input_ids"][0]
    assert generator.tokenizer.decode(prompt).startswith(generator.tokenizer.decode(output.sequences[0]))


@pytest.mark.parametrize("begun", ["", "the", 'the cat\n<tool_call>\n{"name": "'])
def test_the_text_before_a_call_is_the_content(begun):
    generator = generator_of()
    tokenizer, chat = generator.tokenizer, [*CHAT, *[{"role": "assistant", "content": begun}] * bool(begun)]
    length = encoded(tokenizer, [chat], **({"continue_final_message": True} if begun else {}))["input_ids"].shape[1]
    wish = wishing([tokenizer.encode(("the cat\n" + written(tokenizer, [STOP])).removeprefix(begun))], length)
    with hf_fastgen.install():
        (result,) = generator(chat, tools=TOOLS, tool_choice="auto", logits_processor=[wish], **OPTIONS)
    assert result["generated_text"] == [*CHAT, {"role": "assistant", "content": "the cat", "tool_calls": [STOP]}]


def wishing_for(tokenizer, text, tools=TOOLS):
    script = tokenizer.encode(text)
    wish = wishing([script], encoded(tokenizer, tools=tools)["input_ids"].shape[1])
    return dict(tools=tools, tool_choice="auto", logits_processor=[wish], max_new_tokens=len(script) + 1)


def test_the_text_after_a_call_is_content_too():
    generator = generator_of()
    text = f"One.\n{written(generator.tokenizer, [STOP])}\nTwo."
    with hf_fastgen.install():
        (result,) = generator(CHAT, **wishing_for(generator.tokenizer, text))
    assert result["generated_text"][-1] == {"role": "assistant", "content": "One.\nTwo.", "tool_calls": [STOP]}


@pytest.mark.parametrize("level", [True, "processors"])
@pytest.mark.parametrize("valid", [[], [call_of("add", x=1)]], ids=["alone", "beside a valid one"])
def test_an_invalid_call_is_reported_and_stays_out_of_the_chat(valid, level):
    generator, bad = generator_of(), call_of("tag", names=["a", "a"])
    options = wishing_for(generator.tokenizer, written(generator.tokenizer, [bad, *valid]), [TAG, ADD])
    with hf_fastgen.install(level):
        (result,) = generator(CHAT, **options)
    (invalid,) = result["invalid_tool_calls"]
    assert invalid == {**bad, "error": "At $.names, ['a', 'a'] has non-unique elements."}
    assert result["tool_calls"] == result["generated_text"][-1].get("tool_calls", []) == valid
    *earlier, last = hf_fastgen.stream(generator, CHAT, **options)
    assert (last.tool_calls, last.invalid_tool_calls, earlier[0].invalid_tool_calls) == (valid, [invalid], None)


def test_the_batch_runner_reports_an_invalid_call():
    tokenizer = chat_tokenizer("qwen")
    never = tool_of("never", x={"type": "string", "pattern": "^(?=a)b", "maxLength": 0})
    task = Generation(tiny_model("llama", vocab_size=len(tokenizer)), tokenizer, "tiny", {"max_tokens": 150})
    (result,) = answers(task, [{"messages": CHAT, "tools": [never], "tool_choice": "never", "temperature": 0}])
    (choice,) = result.body["choices"]
    (call,) = choice["message"]["invalid_tool_calls"]
    assert call["function"] == {"name": "never", "arguments": '{"x": ""}'} and "(?=a)b" in call["error"]
    assert "tool_calls" not in choice["message"] and choice["finish_reason"] == "stop"


@pytest.mark.skipif(
    "tools" not in inspect.signature(TextGenerationPipeline.preprocess).parameters, reason="stock takes no `tools`"
)
def test_tools_alone_keep_stocks_answer():
    generator = generator_of()
    opener = generator.tokenizer.convert_tokens_to_ids("<tool_call>")
    call = functools.partial(
        generator, [CHAT, CHAT], do_sample=False, max_new_tokens=6, sequence_bias=[[[opener], 5.0]]
    )
    expected = call(tools=TOOLS)
    assert "<tool_call>" in expected[0][0]["generated_text"][-1]["content"] and expected != call()
    with hf_fastgen.install():
        assert call(tools=TOOLS) == call(per_row=[{"tools": TOOLS}] * 2) == expected
        assert call(generation_config=hf_fastgen.FastGenerationConfig(tools=TOOLS, pad_token_id=0)) == expected
        free, held = call(tools=TOOLS, per_row=[{}, {"tool_choice": "auto"}])
    assert free == expected[0] and held[0]["generated_text"] != free[0]["generated_text"]


ROWS = [
    {"tools": [ADD], "tool_choice": "add"},
    {"tool_choice": "stop"},
    {"tool_choice": "none", "max_new_tokens": 4},
    {"tools": [ADD], "max_new_tokens": 4},
]


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_a_rows_tools_reach_its_prompt_and_its_grammar(batch_size):
    generator = generator_of()
    with hf_fastgen.install():
        options = dict(OPTIONS, tools=TOOLS, batch_size=batch_size, return_tensors=True)
        results = [result for (result,) in generator([CHAT] * 4, **options, per_row=ROWS)]
        assert (BATCHING in hf_fastgen.explain(generator, [CHAT] * 4, **options, per_row=ROWS).fast) == (not batch_size)
    assert [result.get("tool_calls") for result in results] == [[call_of("add", x=1)], [STOP], [], None]
    texts = [generator.tokenizer.decode(result["generated_token_ids"]) for result in results]
    assert ["tools\nadd </s>" in text for text in texts] == [True, False, False, True]
    assert ["tools\nget_weather get stop </s>" in text for text in texts] == [False, True, True, False]


def test_a_bad_tool_costs_only_its_prompt():
    generator = generator_of()
    with hf_fastgen.install():
        results = generator([CHAT] * 3, tools=TOOLS, tool_choice="stop", **OPTIONS)
        assert [result["tool_calls"] for (result,) in results] == [[STOP]] * 3
        for bad in ({"tools": [5]}, {"tools": [ADD], "tool_choice": "go"}):
            rows = [bad, {"tools": TOOLS}, {"tools": TOOLS}]
            chats = (CHAT for _ in rows)
            results = iter(generator(chats, per_row=rows, tool_choice="stop", batch_size="auto", **OPTIONS))
            with pytest.raises(ValueError, match="`tools`"):
                next(results)
            assert [result["tool_calls"] for (result,) in results] == [[STOP]] * 2


def test_tools_may_come_from_the_constructor_or_a_saved_config(tmp_path):
    hf_fastgen.FastGenerationConfig(tools=TOOLS, tool_choice="get", **OPTIONS).save_pretrained(tmp_path)
    with hf_fastgen.install():
        expected = generator_of()(CHAT, tools=TOOLS, tool_choice="get", **OPTIONS)
        assert generator_of(tools=TOOLS)(CHAT, tool_choice="get", **OPTIONS) == expected
    config = hf_fastgen.FastGenerationConfig.from_pretrained(tmp_path)
    assert generator_of()(CHAT, generation_config=config) == expected and expected[0]["tool_calls"]


def test_a_stream_of_a_pipeline_has_each_rows_calls():
    pieces = hf_fastgen.stream(generator_of(), [CHAT] * 4, tools=TOOLS, per_row=ROWS, **OPTIONS)
    calls = {piece.row: piece.tool_calls for piece in pieces}
    assert calls == {0: [call_of("add", x=1)], 1: [STOP], 2: [], 3: []}
