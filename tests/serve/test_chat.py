"""/v1/chat/completions, through OpenAI's client."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from hf_fastgen.protocol.requests import RequestReader
from tests.serve.helpers import HI, TIME, WEATHER, call_text, parts
from tests.support.spies import calls_to

LONG = {"max_tokens": 200}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_tame: bool


def streamed(served, **options):
    """The reply as the client's helper adds it up, and the chunks."""
    options = {"messages": HI, "temperature": 0, "stream_options": {"include_usage": True}, **LONG, **options}
    with served.client.chat.completions.stream(model="tiny", **options) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        return stream.current_completion_snapshot, chunks


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def test_a_reply_is_stocks(served):
    reply = served.chat(logprobs=True, top_logprobs=3)
    (choice,), (text, logprobs) = reply.choices, served.stock(HI)
    assert (choice.message.content, choice.finish_reason, reply.model) == (text, "length", "tiny")
    assert [step.logprob for step in choice.logprobs.content] == pytest.approx(logprobs, abs=1e-4)
    assert all(step.top_logprobs[0].bytes == step.bytes for step in choice.logprobs.content)
    assert {len(step.top_logprobs) for step in choice.logprobs.content} == {3}
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(served.ids_of(HI)), 8)


def test_a_stream_adds_up_to_the_whole_reply(served):
    options = {"n": 3, "temperature": 1, "seed": 5, "max_tokens": 12, "logprobs": True, "stop": ["e"]}
    whole, (added, chunks) = served.chat(**options), streamed(served, **options)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for one, other in zip(whole.choices, added.choices, strict=True):
        assert (one.message.content, one.finish_reason) == (other.message.content, other.finish_reason)
        assert [step.bytes for step in one.logprobs.content] == [step.bytes for step in other.logprobs.content]
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens and not chunks[-1].choices
    assert len({chunk.id for chunk in chunks}) == 1 and all(chunk.usage is None for chunk in chunks[:-1])


def test_a_stream_is_server_sent_events(served):
    reply = served.http.post("/v1/chat/completions", json={"messages": HI, "max_tokens": 3, "stream": True})
    *events, last, rest = reply.text.split("\n\n")
    assert reply.headers["content-type"].startswith("text/event-stream") and (last, rest) == ("data: [DONE]", "")
    assert all("usage" not in json.loads(event.removeprefix("data: ")) for event in events)


def test_requests_without_a_seed_differ(served):
    assert len({served.chat(temperature=1).choices[0].message.content for _ in range(3)}) > 1


def test_content_may_be_a_list_of_text_parts(served):
    given = [{"role": "developer", "content": [{"type": "text", "text": text} for text in ("the", "dog")]}]
    given += [{"role": "assistant", "content": "a", "refusal": None, "audio": None, "annotations": []}, *HI]
    plain = [{"role": "system", "content": "the\ndog"}, {"role": "assistant", "content": "a"}, *HI]
    assert served.chat(given).choices[0].message.content == served.stock(plain)[0]


def test_parse_gives_the_model(served):
    reply = served.client.chat.completions.parse(model="tiny", messages=HI, response_format=Pet, **LONG)
    assert isinstance(reply.choices[0].message.parsed, Pet)
    with served.client.chat.completions.stream(model="tiny", messages=HI, response_format=Pet, **LONG) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Pet)
    with pytest.raises(openai.LengthFinishReasonError):
        served.client.chat.completions.parse(model="tiny", messages=HI, response_format=Pet, max_tokens=2)


def test_tool_choice_is_kept_and_the_call_may_be_sent_back(served):
    choice = {"type": "function", "function": {"name": "Pet"}}
    options = {"model": "tiny", "tools": [openai.pydantic_function_tool(Pet)], **LONG}
    (first,) = served.client.chat.completions.parse(messages=HI, tool_choice=choice, **options).choices
    (call,) = first.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Pet) and first.finish_reason == "tool_calls"

    chat = [*HI, first.message, {"role": "tool", "tool_call_id": call.id, "content": "noted"}]
    with calls_to(RequestReader, "ids_of") as prompts:
        served.client.chat.completions.create(messages=chat, **{**options, "max_tokens": 1})
    assert call_text("Pet", **json.loads(call.function.arguments)) in prompts[0][1]


def test_calls_stream_as_deltas(served):
    wish = f"So.\n{call_text('get_weather', city='Rome')}\n{call_text('get_time', zone='UTC')}"
    with served.wishing(wish, wish):
        whole, (added, chunks) = served.chat(tools=[WEATHER, TIME], **LONG), streamed(served, tools=[WEATHER, TIME])
    for (choice,) in (whole.choices, added.choices):
        assert calls_in(choice.message) == [("get_weather", {"city": "Rome"}), ("get_time", {"zone": "UTC"})]
        assert (choice.message.content.strip(), choice.finish_reason) == ("So.", "tool_calls")
        assert len({call.id for call in choice.message.tool_calls}) == 2
    first, *rest = [call for chunk in chunks[:-1] for call in chunk.choices[0].delta.tool_calls or () if not call.index]
    assert first.function.name == "get_weather" and len(rest) > 3 and not any(call.id for call in rest)


def test_a_call_that_is_cut_short_is_no_call(served):
    with served.wishing(wish := call_text("get_weather", city="Rome")):
        (choice,) = served.chat(tools=[WEATHER], max_tokens=len(served.tokenizer.encode(wish)) - 6).choices
    assert choice.finish_reason == "length" and not choice.message.tool_calls
    assert "get_weather" in choice.message.content


@pytest.mark.parametrize("tools", [[], [WEATHER]], ids=["alone", "with tools"])
def test_the_thought_comes_apart_from_the_answer(thinker, tools):
    with thinker.wishing(*["<think>\nthe dog\n</think>\n\nthe end"] * 2):
        whole, (added, _) = thinker.chat(tools=tools, **LONG), streamed(thinker, tools=tools)
    for reply in (whole, added):
        message = reply.choices[0].message
        assert (message.reasoning_content.strip(), message.content) == ("the dog", "the end")
        assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens


@pytest.mark.parametrize(("effort", "least", "most"), [("none", 0, 0), ("minimal", 120, 128), ("low", 200, 200)])
def test_reasoning_effort_bounds_the_thought(thinker, effort, least, most):
    with thinker.wishing(f"<think>{'x' * 200}</think>y"):
        message = thinker.chat(reasoning_effort=effort, max_tokens=210).choices[0].message
    assert least <= getattr(message, "reasoning_content", "").count("x") <= most and message.content


@pytest.mark.parametrize(("asked", "given"), [("none", "low"), ("low", "low"), ("medium", "high"), ("max", "high")])
def test_a_template_gets_an_effort_that_it_knows(asked, given):
    model, tokenizer = parts()
    check = "{% if reasoning_effort | default('low') not in ['low', 'high'] %}{{ raise_exception('No.') }}{% endif %}"
    tokenizer.chat_template = check + "{{ reasoning_effort }}"
    assert RequestReader(model, tokenizer, 8).chat(HI, {"reasoning_effort": asked}).text == given
