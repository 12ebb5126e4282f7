"""/v1/responses, through OpenAI's client."""

import json
from itertools import groupby

import openai
import pytest

from hf_fastgen.protocol.requests import RequestReader
from tests.serve.helpers import HI, TIME, WEATHER, call_text
from tests.serve.test_chat import Pet
from tests.support.spies import calls_to

TOOLS = [{"type": "function", "strict": False, **tool["function"]} for tool in (WEATHER, TIME)]
OPTIONS = {"model": "tiny", "temperature": 0, "max_output_tokens": 200}


def streamed(served, **options):
    with served.client.responses.stream(**{"input": "the cat sat", **OPTIONS, **options}) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events[-1].response, events


def test_a_response_is_stocks(served):
    options = {"input": "the cat sat", "instructions": "the dog", "max_output_tokens": 8, "top_logprobs": 1}
    text, logprobs = served.stock([{"role": "system", "content": "the dog"}, *HI])
    last, events = streamed(served, **options)
    for response in (served.client.responses.create(**OPTIONS | options), last):
        assert (response.output_text, response.usage.output_tokens, response.status) == (text, 8, "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert [step.logprob for step in response.output[0].content[0].logprobs] == pytest.approx(logprobs, abs=1e-4)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == text


def test_parse_gives_the_model(served):
    assert isinstance(served.client.responses.parse(input=HI, text_format=Pet, **OPTIONS).output_parsed, Pet)
    assert isinstance(streamed(served, text_format=Pet)[0].output_parsed, Pet)


def test_the_thought_the_text_and_each_call_are_items(thinker):
    with thinker.wishing(f"<think>\nhm\n</think>\n\nSo.\n{call_text('get_weather', city='Rome')}"):
        response, events = streamed(thinker, tools=TOOLS)
    thought, message, call = response.output
    assert (thought.content[0].text.strip(), message.content[0].text.strip()) == ("hm", "So.")
    assert (call.name, json.loads(call.arguments), call.status) == ("get_weather", {"city": "Rome"}, "completed")
    prose = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done".format
    arguments = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done"
    order = f"created in_progress {prose('reasoning_text')} {prose('output_text')} {arguments} completed"
    assert [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)] == order.split()


def test_the_output_may_be_sent_back_as_input(served):
    with served.wishing(calls := f"{call_text('get_weather', city='Rome')}\n{call_text('get_time', zone='UTC')}"):
        first = served.client.responses.create(input=HI, tools=TOOLS, **OPTIONS)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": call.name} for call in first.output]
    with calls_to(RequestReader, "ids_of") as prompts, served.wishing("the end"):
        second = served.client.responses.create(input=[*HI, *first.output, *results], tools=TOOLS, **OPTIONS)
    assert f"assistant\n{calls}</s>\n<|turn|>tool\nget_weather</s>\n<|turn|>tool\nget_time" in prompts[0][1]
    assert (second.output_text, second.status) == ("the end", "completed")


NAMED = {"type": "function", "name": "get_time"}


@pytest.mark.parametrize("choice", [NAMED, {"type": "allowed_tools", "mode": "required", "tools": [NAMED]}])
def test_tool_choice_is_kept(served, choice):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, **OPTIONS}
    with served.wishing(call_text("get_weather", city="Rome")):
        (call,) = served.client.responses.create(input=HI, **options).output
    assert (call.name, json.loads(call.arguments)) == ("get_time", {"zone": "UTC"})


def test_no_response_is_stored(served):
    response = served.client.responses.create(input="a", store=True, **OPTIONS | {"max_output_tokens": 1})
    with pytest.raises(openai.NotFoundError):
        served.client.responses.retrieve(response.id)
    with pytest.raises(openai.BadRequestError, match="whole chat") as caught:
        served.client.responses.create(input="a", previous_response_id=response.id, **OPTIONS)
    assert caught.value.param == "previous_response_id"
