"""Who may call the server, what it never does, and its limits."""

import hmac
import socket
from unittest import mock

import openai
import pytest

from hf_fastgen.protocol.fields import CHAT, COMPLETION, FIELDS, RESPONSE
from hf_fastgen.serve.guards import MOST_BYTES
from hf_fastgen.serve.jobs import Jobs
from hf_fastgen.serve.ticket import logger
from hf_fastgen.serve.worker import Limits
from tests.serve.helpers import ENDLESS, HI, WAIT, client_for, parts, post_unread, serving, until
from tests.serve.test_fields import PLAIN, error_in
from tests.support.spies import calls_to
from tests.support.tools import tool_of

pytestmark = pytest.mark.any_version


@pytest.fixture(scope="module")
def locked():
    with serving(*parts(), keys=["first", "second"]) as running:
        yield running


def test_it_has_one_model_whatever_is_asked_for(served):
    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        served.client.models.retrieve("some/other")
    assert served.http.post(CHAT, json={**PLAIN[CHAT], "model": "some/other"}).json()["model"] == "tiny"


def test_it_has_no_other_routes(served):
    for path, status in {"/docs": 404, "/openapi.json": 404, "/v1/embeddings": 404, CHAT: 405}.items():
        assert CHAT in error_in(served.http.get(path), status).message


@pytest.mark.parametrize("given", ["", "Bearer", "Bearer firs", "Bearer first,second", "Basic first", "first"])
def test_all_but_health_needs_a_key(locked, given):
    headers = {"Authorization": given} if given else {}
    replies = [locked.http.post(url, json=PLAIN[url], headers=headers) for url in FIELDS]
    replies += [locked.http.get(path, headers=headers) for path in ("/v1/models", "/v1/models/tiny")]
    assert {error_in(reply, 401).code for reply in replies} == {"invalid_api_key"}
    assert locked.http.get("/health", headers=headers).json() == {"status": "ok"}


@pytest.mark.parametrize("key", ["first", "second"])
def test_a_key_is_compared_with_all_in_constant_time(locked, key):
    with calls_to(hmac, "compare_digest") as comparisons, client_for(locked.port, key) as client:
        assert client.models.list().data
    assert [list(map(len, pair)) for pair in comparisons] == [[32, 32]] * 2


PAGES = [{"Origin": "http://page.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "page.test"}]


@pytest.mark.parametrize("headers", [*PAGES, {"Host": "localhost.page.test"}], ids=str)
def test_a_page_cannot_call_it(served, headers):
    with calls_to(Jobs, "read") as reads:
        replies = [served.http.post(CHAT, json=PLAIN[CHAT], headers={"Content-Type": "text/plain", **headers})]
    replies += [served.http.get(path, headers=headers) for path in ("/v1/models", "/health")]
    assert all(error_in(reply, 403) for reply in replies) and not reads
    preflight = served.http.options(CHAT, headers={"Access-Control-Request-Method": "POST", **headers})
    assert preflight.is_error and not any(name.startswith("access-control") for name in preflight.headers)


def test_programs_can(served, locked):
    for headers in ({"Host": "LocalHost:80"}, {"Host": "[::1]:80"}, {"Sec-Fetch-Mode": "cors"}):  # the last is Node's
        assert served.http.get("/v1/models", headers=headers).is_success
    assert locked.http.get("/v1/models", headers={"Host": "box.test", "Authorization": "bearer first"}).is_success


def test_it_fetches_no_url(served):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        bodies = [
            (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}),
            (RESPONSE, {"input": [{"role": "user", "content": [{"type": "input_file", "file_url": url}]}]}),
            (RESPONSE, {"input": "a", "tools": [{"type": "mcp", "server_label": "a", "server_url": url}]}),
            (CHAT, {"messages": HI, "json_schema": {"$ref": url}}),
            (CHAT, {"messages": HI, "tools": [tool_of("get", value={"$ref": url})]}),
        ]
        assert all(error_in(served.http.post(route, json=body)) for route, body in bodies)
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


@pytest.mark.parametrize("url", [CHAT, RESPONSE])
def test_it_takes_no_template(served, url):
    for fields in ({"chat_template": "a"}, {"chat_template_kwargs": {"chat_template": "a"}}):
        assert error_in(served.http.post(url, json=PLAIN[url] | fields)).param in fields


def test_a_large_body_is_refused_before_it_is_sent(served):
    with socket.create_connection(("127.0.0.1", served.port), WAIT) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MOST_BYTES + 1}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    body = b'{"prompt": "a", "max_tokens": 1}'.ljust(MOST_BYTES)
    assert served.http.post(COMPLETION, content=body).is_success
    assert error_in(served.http.post(COMPLETION, content=iter([body, b" "])), 413).code == "request_too_large"


def test_too_many_choices_are_refused(served):
    for param, fields in ("n", {"n": 129}), ("n", {"prompt": ["a", "b"], "n": 65}), ("prompt", {"prompt": ["a"] * 129}):
        assert error_in(served.http.post(COMPLETION, json=PLAIN[COMPLETION] | fields)).param == param
    assert len(served.complete("a", n=128, max_tokens=1).choices) == 128


def test_a_prompt_that_is_too_long_is_refused(served):
    for length, count in ((1024, None), (1020, 5)):
        with pytest.raises(openai.BadRequestError, match="takes 1024 tokens") as caught:
            served.complete([5] * length, max_tokens=count, stream=True)
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
    assert served.complete([5] * 1020, logit_bias=ENDLESS["logit_bias"]).usage.total_tokens == 1024


def test_one_that_is_far_too_long_is_refused_by_its_beginning(served):
    with calls_to(type(served.tokenizer)) as encodings:
        error = error_in(served.http.post(RESPONSE, json={"input": "x" * 10**6}))
    assert (error.code, error.param) == ("context_length_exceeded", "input")
    assert 0 < sum(len(text) for _, text in encodings) < 20_000


def test_a_full_queue_refuses_until_it_has_room():
    with serving(*parts(positions=10**7), limits=Limits(requests=2, rows=1)) as served:
        body = {"prompt": "a", **ENDLESS}
        with post_unread(served.port, COMPLETION, body), post_unread(served.port, COMPLETION, body):
            until(lambda: len(served.worker.tickets) == 2)
            with pytest.raises(openai.RateLimitError) as caught:
                served.chat()
            assert caught.value.response.headers["retry-after"] and served.http.get("/health").is_success
        until(lambda: not served.worker.requests)
        assert served.chat().choices


def test_an_error_is_logged_without_the_prompt(served):
    secret = "the cat's secret"
    with mock.patch.object(Jobs, "prepare", side_effect=KeyError(secret)), calls_to(logger, "error") as logged:
        assert error_in(served.http.post(COMPLETION, json={"prompt": secret}), 500).type == "server_error"
    assert "KeyError" in str(logged) and "secret" not in str(logged) and served.chat().choices
