import json

import pytest

import hf_fastgen
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.text.calls.call_reader import CallReader
from tests.support.models import tiny_model
from tests.support.tools import (
    TOOLS,
    call_of,
    calls_for,
    chat_tokenizer,
    encoded,
    forced_call,
    wishing,
    written,
)

WEATHER, GET, STOP = call_of("get_weather", city="Rome"), call_of("get", text='é"}', is_done=True), call_of("stop")


def streamed(tokenizer, wish, **options):
    """The pieces of a model that would like to write `wish`, and the output."""
    inputs, script = encoded(tokenizer), tokenizer.encode(wish)
    stream = hf_fastgen.stream(
        tiny_model("gpt2", vocab_size=len(tokenizer)),
        **inputs,
        **{"tools": TOOLS, "max_new_tokens": len(script) + 1, **options},
        logits_processor=[wishing([script], inputs["input_ids"].shape[1])],
        tokenizer=tokenizer,
        return_dict_in_generate=True,
    )
    return list(stream), stream.output


def read(tokenizer, text, **options):
    """The deltas of a reader that is fed that text, without a model."""
    reader = CallReader(tokenizer, {"tools": TOOLS, **options}, PerRow([])).row(
        0, encoded(tokenizer)["input_ids"][0].tolist()
    )
    tokens = tokenizer.encode(text)
    return [reader.add(token, count == len(tokens)) for count, token in enumerate(tokens, 1)]


def joined(pieces):
    """The thought, the text, and each call's name and JSON."""
    calls = []
    for delta in (delta for piece in pieces for delta in piece.tool_call_deltas):
        calls += [[delta["name"], ""]] if "name" in delta else []
        assert delta["index"] == len(calls) - 1
        calls[-1][1] += delta["arguments"]
    return "".join(piece.thought for piece in pieces), "".join(piece.text for piece in pieces), calls


def as_deltas(calls):
    return [[call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)] for call in calls]


@pytest.mark.parametrize("style", ["qwen", "spelt thinking", "llama", "mistral"])
def test_a_stream_has_calls_as_deltas_and_not_as_text(style):
    tokenizer, calls = chat_tokenizer(style), calls_for(style, GET, STOP)
    pieces, output = streamed(tokenizer, written(tokenizer, calls) + "\nDone.")
    assert joined(pieces) == ("", "Done.", as_deltas(calls))
    assert sum(bool(piece.tool_call_deltas) for piece in pieces) > 5  # while they are written
    assert ["".join(piece.raw_text for piece in pieces)] == output.texts
    assert [piece.tool_calls for piece in pieces] == [None] * (len(pieces) - 1) + [calls] and output.tool_calls == [
        calls
    ]


def test_drafted_tokens_give_the_same_deltas():
    model, options = forced_call()
    pieces = list(stream := hf_fastgen.stream(model, **options, return_dict_in_generate=True))
    assert (
        joined(pieces) == ("", "", as_deltas(pieces[-1].tool_calls))
        and [pieces[-1].tool_calls] == stream.output.tool_calls
    )
    assert len([token for piece in pieces for token in piece.token_ids]) == 30


CALL = '<tool_call>\n{"name": "stop", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize("style", ["thinking", "spelt thinking"])
@pytest.mark.parametrize(
    ("text", "thought", "answer", "count"),
    [
        ("<think>\na é\n</think>\n\nb <tool_c", "a é", "b <tool_c", 0),
        (f"<think>a</think>One.\n{CALL}\n{CALL} Two. ", "a", "One.\nTwo.", 2),
        (f"<think>a {CALL} b</think>c", f"a {CALL} b", "c", 0),
        (f"<think>a <tool_call> b\n{CALL}", "a <tool_call> b", "", 1),
        ("a <think>b</think> ", "", "a <think>b</think> ", 0),
        ("<think>a </thi", "a </thi", "", 0),
        (f"a {CALL[:15]}", "", "a", 0),
    ],
)
def test_the_thought_and_the_answer_come_apart(style, text, thought, answer, count):
    assert joined(read(chat_tokenizer(style), text)) == (thought, answer, [["stop", "{}"]] * count)


def test_a_thought_comes_apart_without_calls_too():
    tokenizer = chat_tokenizer("thinking")
    tokenizer.chat_template = tokenizer.chat_template.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    assert joined(read(tokenizer, f"a</think>{CALL}", tools=None)) == ("a", CALL, [])
    assert joined(streamed(tokenizer, "a</think>b", tool_choice="none")[0]) == ("a", "b", [])
    assert joined(streamed(tokenizer, "a</think>b", tools=None)[0]) == ("", "a</think>b", [])


def test_without_a_tag_text_waits_only_while_it_could_be_a_call():
    tokenizer, text = chat_tokenizer("llama"), '{"name": "Oslo", "country": "Norway"}'
    deltas = read(tokenizer, text)
    assert joined(deltas) == ("", text, []) and next(filter(None, deltas)).text == '{"name": "Oslo",'
    assert joined(read(tokenizer, '{"parameters": {}, "name": "stop"}')) == ("", "", [["stop", "{}"]])
    assert joined(read(tokenizer, '{"name": "stop", "param')) == ("", "", [])


def test_a_call_that_is_cut_short_has_deltas_but_is_no_call():
    tokenizer = chat_tokenizer("qwen")
    text = written(tokenizer, [WEATHER])
    pieces, _ = streamed(tokenizer, text, max_new_tokens=len(tokenizer.encode(text.partition('me"}')[0])))
    assert joined(pieces) == ("", "", [["get_weather", '{"city": "Ro']]) and pieces[-1].tool_calls == []


def test_stop_strings_and_special_tokens_are_as_in_any_stream():
    tokenizer = chat_tokenizer("qwen")
    assert joined(streamed(tokenizer, "a st b stop c", stop_strings="stop")[0]) == ("", "a st b ", [])
    pieces, output = streamed(tokenizer, f"a {CALL} b", stop_strings="}\n</tool_call>")
    assert joined(pieces) == ("", "a", [["stop", "{}"]]) and [pieces[-1].tool_calls] == output.tool_calls == [[STOP]]
    assert joined(streamed(tokenizer, "a<mask>b")[0])[1] == "ab"
    assert joined(streamed(tokenizer, "a<mask>b", skip_special_tokens=False)[0])[1] == "a<mask>b</s>"
