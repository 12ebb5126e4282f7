"""/v1/completions, through OpenAI's client."""

import pytest
import torch
from openai.types import Completion

from tests.support.models import EOS

TEXT = "the cat sat on the mat"


def lenient(served, prompt, **options):
    """The client's types lack the nulls that OpenAI itself sends, for a prompt's first token and within a stream."""
    client = served.client.copy(_extra_kwargs={"_strict_response_validation": False})
    return client.completions.create(model="tiny", prompt=prompt, **{"temperature": 0, **options})


def test_each_prompt_has_its_choices_in_order(served):
    prompts = [TEXT, "a", "banana"]
    reply = served.complete(prompts, n=2, max_tokens=6)
    assert [choice.text for choice in reply.choices] == [served.stock(one, 6)[0] for one in prompts for _ in range(2)]
    assert [choice.index for choice in reply.choices] == list(range(6))
    ids = served.tokenizer(prompts).input_ids
    assert reply.usage.prompt_tokens == sum(map(len, ids))
    assert served.complete(ids, n=2, max_tokens=6).choices == reply.choices


@pytest.mark.parametrize("count", [0, 3])
def test_echo_scores_the_prompt_as_a_plain_pass_does(served, count):
    ids = served.tokenizer.encode(TEXT)
    reply = lenient(served, TEXT, echo=True, logprobs=2, max_tokens=count)
    (choice,), (text, following) = reply.choices, served.stock(TEXT, count) if count else ("", [])
    with torch.no_grad():
        table = served.model(torch.tensor([ids], device=served.model.device)).logits[0, :-1].log_softmax(1)
    expected = [row[token].item() for row, token in zip(table, ids[1:], strict=True)] + following
    logprobs = choice.logprobs
    assert choice.text == TEXT + text and reply.usage.completion_tokens == count
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    best = [max(top.values()) for top in logprobs.top_logprobs[1 : len(ids)]]
    assert best == pytest.approx(table.amax(1).tolist(), abs=1e-4)
    for token, offset in zip(logprobs.tokens[: len(ids)], logprobs.text_offset, strict=False):
        assert TEXT.startswith(token, offset)


def test_with_echo_even_an_eos_has_its_place(served):
    """lm-eval drops the last entry, which it takes for the generated token's."""
    (choice,) = lenient(served, TEXT, echo=True, logprobs=1, max_tokens=1, logit_bias={str(EOS): 100}).choices
    assert len(choice.logprobs.tokens) == len(served.tokenizer.encode(TEXT)) + 1 and choice.finish_reason == "stop"


def test_a_stream_adds_up_to_the_whole_reply(served):
    options = {"echo": True, "logprobs": 1, "max_tokens": 9}
    whole = lenient(served, [TEXT, "a"], **options)
    *chunks, last = lenient(served, [TEXT, "a"], stream=True, stream_options={"include_usage": True}, **options)
    assert isinstance(last, Completion) and last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text and len(own) > 2
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset"):
            assert sum((getattr(part.logprobs, name) for part in own), []) == getattr(choice.logprobs, name)


def test_a_stop_string_is_left_out(served):
    with served.wishing("the dog ran to the end"):
        (choice,) = served.complete("ran", stop=" ran", logprobs=0).choices
    assert (choice.text, choice.finish_reason, "".join(choice.logprobs.tokens)) == ("the dog", "stop", "the dog")
