"""Requests share passes and prefixes, and none holds up another. Threads meet at events, so nothing is timed."""

import contextlib
import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest
import torch

from hf_fastgen.controls.constraints.grammar import processor as grammar
from hf_fastgen.engine.engine import Engine
from hf_fastgen.engine.preparation import jobs
from hf_fastgen.engine.scheduler import Scheduler
from hf_fastgen.planning.split_costs import Costs
from hf_fastgen.protocol.fields import CHAT, COMPLETION
from hf_fastgen.protocol.requests import RequestReader
from hf_fastgen.runtime.runner.forward import Forward
from hf_fastgen.serve import app, worker
from hf_fastgen.serve.worker import Limits
from tests.serve.helpers import ENDLESS, HI, WAIT, client_for, parts, post_unread, serving, until
from tests.support.forcing import early_recordings, small_products
from tests.support.spies import calls_to, jobs_per_pass
from tests.support.threads import in_thread

PROMPTS = ["the cat", "a dog ran to the end", "banana", "stop stops"]
STORY = [{"role": "system", "content": "the dog ran to the end of it, and then it ran back. " * 8}, *HI]


@pytest.fixture(scope="module")
def roomy(device):
    with serving(*parts(positions=10**7, device=device)) as running:
        yield running


@contextlib.contextmanager
def held_up(owner, name, when=lambda *_: True):
    """A call of that function does not return before the block ends. Yields an event that says that one has begun."""
    has_begun, may_go_on, original = threading.Event(), threading.Event(), getattr(owner, name)

    def slow(*args, **kwargs):
        if when(*args):
            has_begun.set()
            may_go_on.wait()
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, slow):
        try:
            yield has_begun
        finally:
            may_go_on.set()


def all_at_once(served, **options):
    """Each prompt's text and log-probabilities, and the number of requests in each pass."""
    options = {"logprobs": 0, "max_tokens": 16, **options}
    with ThreadPoolExecutor(len(PROMPTS)) as pool, jobs_per_pass() as passes:
        with held_up(Scheduler, "step"):
            replies = pool.map(lambda prompt: served.complete(prompt, **options).choices[0], PROMPTS)
            until(lambda: len(served.worker.tickets) == len(PROMPTS))
        return [(choice.text, choice.logprobs.token_logprobs) for choice in replies], passes


def test_requests_share_passes(either_path, device):
    with serving(*parts(device=device)) as served:
        replies, passes = all_at_once(served)
        assert [text for text, _ in replies] == [served.stock(prompt, 16)[0] for prompt in PROMPTS]
    assert max(passes) == len(PROMPTS)


@pytest.mark.parametrize("exact", [False, True])
def test_they_keep_stocks_bits_where_that_costs_no_sharing(our_order, exact):
    with small_products(), early_recordings(), serving(*parts(torch.bfloat16), exact=exact) as served:
        replies, passes = all_at_once(served)
        assert replies == [served.stock(prompt, 16) for prompt in PROMPTS] and max(passes) == len(PROMPTS)


@pytest.mark.parametrize("exact", [False, True])
def test_elsewhere_they_share_unless_the_server_is_exact(other_order, exact):
    with serving(*parts(torch.bfloat16), exact=exact) as served:
        replies, passes = all_at_once(served)
        assert max(passes) == (1 if exact else len(PROMPTS)) and bool(served.worker.jobs.why_unshared) == exact
        if exact:
            assert replies == [served.stock(prompt, 16) for prompt in PROMPTS]
            assert [served.chat(STORY).usage.prompt_tokens_details.cached_tokens for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(("limits", "most"), [(Limits(rows=2), 2), (Limits(tokens=1), 1)])
def test_no_more_run_than_the_limits_allow(limits, most):
    with serving(*parts(), limits=limits) as served, mock.patch.object(worker, "PATIENCE", 0):  # all prepare at once
        assert max(all_at_once(served)[1]) == most


def test_a_chats_history_is_computed_once_for_each_caller(served):
    def tokens_fed(client, chat):
        with calls_to(Forward, "prefill") as passes:
            reply = client.chat.completions.create(model="tiny", messages=chat, max_tokens=8, temperature=0)
        fed = sum(inputs.tokens for _, inputs in passes)
        assert fed == reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens
        assert reply.choices[0].message.content == served.stock(chat)[0]
        return fed

    longer = [*STORY, {"role": "assistant", "content": "the end"}, *HI]
    first, both = len(served.ids_of(STORY)), len(served.ids_of(longer))
    with client_for(served.port, "one") as one, client_for(served.port, "other") as other:
        assert tokens_fed(one, STORY) == first and tokens_fed(one, longer) <= both - first
        assert tokens_fed(other, longer) == both and tokens_fed(other, longer) == 1


def test_requests_that_are_prepared_side_by_side_compute_their_prefix_once(served):
    """As agents' first requests are, while their tools compile."""
    chats = [[STORY[0], {"role": "user", "content": text}] for text in PROMPTS]
    with client_for(served.port, "new") as client, ThreadPoolExecutor(len(chats)) as pool:
        ask = functools.partial(client.chat.completions.create, model="tiny", max_tokens=1)
        with held_up(jobs, "_forward"):  # which follows the look-up in the cache
            replies = pool.map(lambda chat: ask(messages=chat), chats)
            until(lambda: len(served.worker._preparing) == len(chats))
        first, *others = sorted(reply.usage.prompt_tokens_details.cached_tokens for reply in replies)
    assert first == 0 and min(others) > len(served.tokenizer.encode(STORY[0]["content"]))


SLOW_PARTS = {
    "tokenizing": (RequestReader, "_plain", lambda *_: True),
    "compiling": (grammar, "matcher_of", lambda *_: True),
    "first token": (grammar.GrammarLogitsProcessor, "_banned", lambda _, state, *__: not state.tokens),
    "later token": (grammar.GrammarLogitsProcessor, "_banned", lambda _, state, *__: len(state.tokens) == 2),
}


@pytest.mark.parametrize("part", SLOW_PARTS)
def test_a_slow_request_delays_no_other(served, part):
    with held_up(*SLOW_PARTS[part]) as has_begun:
        slow = in_thread(lambda: served.complete("a", extra_body={"regex": "xyzxyz"}))
        assert has_begun.wait(WAIT)
        assert served.chat().choices[0].message.content == served.stock(HI)[0] and not slow.done()
    assert slow.result(WAIT).choices[0].text == "xyzxyz"


def test_the_first_and_the_last_token_wait_for_no_clock(roomy):
    with mock.patch.object(worker, "_SEND_EVERY", math.inf):
        with roomy.chat(stream=True, **ENDLESS) as stream:
            assert next(stream).choices[0].delta.role == "assistant"
        assert list(roomy.chat(stream=True))[-1].choices[0].finish_reason == "length"
    until(lambda: not roomy.worker.requests)


def test_a_client_that_does_not_read_delays_no_other(roomy):
    body = {"messages": HI, **ENDLESS, "max_tokens": 150, "stream": True, "logprobs": True, "top_logprobs": 20}
    with jobs_per_pass() as passes, post_unread(roomy.port, CHAT, body) as connection:
        until(lambda: passes and not roomy.worker.requests)
        assert roomy.chat().choices and len(roomy.server.server_state.tasks) >= 1  # which is still sending
        with connection.makefile("rb") as reply:
            assert any(line == b"data: [DONE]\n" for line in reply)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_rows_within_a_pass(roomy, stream):
    body = {"prompt": "a", "n": 2, "stream": stream, **ENDLESS}
    with calls_to(Engine, "run") as passes:
        with held_up(Scheduler, "step", lambda scheduler: len(scheduler.running) == 2) as has_begun:
            with post_unread(roomy.port, COMPLETION, body):
                assert has_begun.wait(WAIT)
            (ticket,), before = roomy.worker.tickets, len(passes)
            until(lambda: ticket.is_closed)
        until(lambda: not roomy.worker.requests)
    fed = [job for *_, group in passes[before:] for job in group]
    assert len(fed) == len(set(fed)) <= 2 and roomy.worker._scheduler.is_idle


def test_a_disconnect_ends_a_prompt_of_several_passes_too(roomy):
    with calls_to(Forward, "prefill") as passes, mock.patch.object(Costs, "chunk", lambda *_: 10):
        with held_up(Forward, "prefill") as has_begun:
            with post_unread(roomy.port, COMPLETION, {"prompt": [7] * 100}):
                assert has_begun.wait(WAIT)
            (ticket,) = roomy.worker.tickets
            until(lambda: ticket.is_closed)
        until(lambda: not roomy.worker.requests)
    assert [inputs.tokens for _, inputs in passes] == [10]


@pytest.mark.parametrize("route", ["chat", "responses"])
def test_an_error_in_a_stream_reaches_its_client_alone(roomy, route):
    run = Engine.run

    def failing(engine, member, passes):
        if any(job.requests[0].limit == 99 for job in passes):
            raise RuntimeError("planted")
        return run(engine, member, passes)

    options = {"stream": True, "extra_body": {"logit_bias": {"70": 100}}}  # a token with a text of its own
    with mock.patch.object(Engine, "run", failing):
        other = in_thread(lambda: roomy.chat(max_tokens=40))
        if route == "chat":
            with pytest.raises(openai.APIError, match="planted"):
                list(roomy.chat(max_tokens=99, **options))
        else:
            *_, last = roomy.client.responses.create(model="tiny", input="a", max_output_tokens=99, **options)
            assert last.type == "response.failed" and "planted" in last.response.error.message
        assert other.result(WAIT).choices[0].message.content == roomy.stock(HI, 40)[0]


def test_shutting_down_waits_for_no_client_that_does_not_read():
    body = {"messages": HI, **ENDLESS, "max_tokens": 150, "stream": True, "logprobs": True, "top_logprobs": 20}
    with mock.patch.object(app, "GRACE", 0.05), serving(*parts()) as served, post_unread(served.port, CHAT, body):
        until(lambda: served.worker.requests)
        served.server.should_exit = True
        until(lambda: not served.thread.is_alive())
