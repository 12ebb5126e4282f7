import functools
import inspect

import pytest
from transformers import TextGenerationPipeline, pipeline

import hf_fastgen
from hf_fastgen.pipelines.batch_rules import BATCHING
from tests.support.models import tiny_model
from tests.support.tools import CHAT, TOOLS, call_of, chat_tokenizer, encoded, tool_of, wishing, written

OPTIONS = dict(do_sample=False, max_new_tokens=90)
ADD, STOP = tool_of("add", x={"const": 1}), call_of("stop")


def generator_of(style="qwen", **options):
    tokenizer = chat_tokenizer(style)
    return pipeline("text-generation", tiny_model("llama", vocab_size=len(tokenizer)), tokenizer=tokenizer, **options)


@pytest.mark.parametrize("level", [True, "processors"])
@pytest.mark.parametrize("style", ["qwen", "llama", "mistral"])
def test_the_chat_that_comes_back_can_go_on(style, level):
    generator = generator_of(style)
    with hf_fastgen.install(level):
        (result,) = generator(CHAT, tools=TOOLS, tool_choice="get_weather", **OPTIONS)
        options = dict(OPTIONS, tokenizer=generator.tokenizer, tools=TOOLS, tool_choice="get_weather", fastgen=True)
        output = generator.model.generate(**encoded(generator.tokenizer), **options, return_dict_in_generate=True)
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
