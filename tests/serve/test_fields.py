"""Each parameter in the `openai` package's types works, or gets an error with its name."""

import json
import typing

import pytest
from openai.types import CompletionCreateParams, ErrorObject
from openai.types.chat import CompletionCreateParams as ChatParams
from openai.types.responses import ResponseCreateParams
from openai.types.shared import ReasoningEffort

from hf_fastgen.protocol.fields import CHAT, COMPLETION, FIELDS, RESPONSE, SAME_NAME, THINKING_BUDGETS
from tests.batch.helpers import url_of
from tests.batch.test_generation import BAD
from tests.serve.helpers import HI, WEATHER

pytestmark = pytest.mark.any_version
TYPES = {CHAT: ChatParams, COMPLETION: CompletionCreateParams, RESPONSE: ResponseCreateParams}
PLAIN = {
    CHAT: {"messages": HI, "max_tokens": 6, "temperature": 0},
    COMPLETION: {"prompt": "the cat", "max_tokens": 6, "temperature": 0},
    RESPONSE: {"input": HI, "max_output_tokens": 6, "temperature": 0},
}
# Values that change no answer.
IDLE = {
    **{"model": "gpt-4o", "user": "a", "safety_identifier": "a", "metadata": {"a": "b"}, "service_tier": "flex"},
    **{"store": True, "prompt_cache_key": "a", "prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}},
    **{"prediction": {"type": "content", "content": "a"}, "verbosity": "low", "modalities": ["text"]},
    **{"frequency_penalty": 0, "presence_penalty": 0.0, "logit_bias": {}, "top_p": 1, "seed": -1, "stop": []},
    **{"n": 1, "best_of": 1, "echo": False, "stream": False, "stream_options": {"include_obfuscation": False}},
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "max_tool_calls": 3, "top_logprobs": 0},
    **{"response_format": {"type": "text"}, "text": {"format": {"type": "text"}, "verbosity": "low"}},
    **{"reasoning_effort": "high", "reasoning": {"effort": "low", "summary": "auto"}, "max_completion_tokens": 6},
    **{"include": ["reasoning.encrypted_content"], "truncation": "disabled", "background": False, "instructions": ""},
    **dict.fromkeys(["logprobs", "conversation", "previous_response_id"]),
}


def names_in(url):
    return {name for kind in typing.get_args(TYPES[url]) for name in typing.get_type_hints(kind)}


def answer_to(served, url, **fields):
    reply = served.http.post(url, json=PLAIN[url] | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["output"][0]["content"] if url == RESPONSE else reply.json()["choices"]


def error_in(reply, status=400):
    assert reply.status_code == status, reply.text
    return ErrorObject.model_validate(reply.json()["error"], strict=True)


@pytest.mark.parametrize("url", FIELDS)
def test_those_that_cannot_change_the_answer_are_accepted(served, url):
    idle = {name: IDLE[name] for name in names_in(url) & FIELDS[url].keys() - PLAIN[url].keys()}
    nulls = dict.fromkeys(names_in(url) - PLAIN[url].keys())
    assert answer_to(served, url, **idle) == answer_to(served, url, **nulls) == answer_to(served, url)


@pytest.mark.parametrize("url", FIELDS)
def test_any_other_is_refused_by_name(served, url):
    for name in ["frobnicate", *names_in(url) - FIELDS[url].keys()]:
        error = error_in(served.http.post(url, json={**PLAIN[url], name: {"a": 1}}))
        assert (error.param, error.code) == (name, "unknown_parameter") and name in error.message


@pytest.mark.parametrize("url", FIELDS)
def test_a_value_of_the_wrong_type_is_refused_by_name(served, url):
    unread = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
    for name in FIELDS[url].keys() - unread:
        wrong = 0.5 if name not in SAME_NAME or name == "seed" else [[0.5]]
        assert error_in(served.http.post(url, json={**PLAIN[url], name: wrong})).param == name


def test_we_invent_no_name_but_those_of_per_row():
    assert set(THINKING_BUDGETS) == set(typing.get_args(typing.get_args(ReasoningEffort)[0]))
    known = {name for url in FIELDS for name in names_in(url)} | SAME_NAME.keys() | {"chat_template_kwargs"}
    assert {name for fields in FIELDS.values() for name in fields} <= known


BLAMED = {
    "modalities": {"messages": HI, "modalities": ["text", "audio"]},
    "best_of": {"prompt": "a", "best_of": 2},
    "stream_options.a": {"prompt": "a", "stream_options": {"a": 1}},
    "response_format": {
        "messages": HI,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}},
    },
    "text": {"input": "a", "text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
    "tools": {"messages": HI, "tools": [{"type": "custom", "custom": {"name": "a"}}]},
    "tool_choice": {"messages": HI, "tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "a"}}},
    "logit_bias": {"prompt": "a", "logit_bias": {"99999": 1}},
    "regex": {"prompt": "a", "regex": "(", "stream": True},
    "input": {"input": [{"type": "item_reference", "id": "a"}]},
    "truncation": {"input": "a", "truncation": "auto"},
}


@pytest.mark.parametrize("param", BLAMED)
def test_an_error_names_its_parameter(served, param):
    assert error_in(served.http.post(url_of(BLAMED[param]), json=BLAMED[param])).param == param


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"prompt": "a", "top_p": NaN}'], ids=len)
def test_a_body_that_is_no_request(served, body):
    assert error_in(served.http.post(COMPLETION, content=body)).message


def test_what_the_batch_runner_refuses_gets_400(served):
    for cause, body in BAD.items():
        if not any(word in cause for word in ("`stream`", "chat template", "512", "600")):  # that hold only there
            assert cause in error_in(served.http.post(url_of(body), content=json.dumps(body))).message
