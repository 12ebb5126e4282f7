"""In a pipeline's list, a waiting prompt takes the place of one that has ended."""

from unittest import mock

import pytest
import torch

import hf_fastgen
from hf_fastgen.planning.report import observe
from hf_fastgen.runtime.runner.forward import Forward
from hf_fastgen.tasks.text_generation import batcher
from tests.integration.test_lists import generator_of
from tests.support.forcing import early_recordings, small_products
from tests.support.spies import jobs_per_pass

PROMPTS = [f"{'the cat sat ' * (place % 3)}{place} on" for place in range(40)]
# Each batch has one long reply, which a batch that drains would wait for.
PER_ROW = [{"max_new_tokens": 40 if place % 8 == 0 else 2 + place % 3} for place in range(40)]
OPTIONS = dict(do_sample=False, eos_token_id=299, max_new_tokens=40, return_tensors=True)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batcher, "MOST_ROWS", 8)


def alone(generator):
    rows = zip(PROMPTS, PER_ROW, strict=True)
    return [generator(prompt, **{**OPTIONS, **row}) for prompt, row in rows]


def listed(generator, prompts=PROMPTS, **options):
    return generator(prompts, **{**OPTIONS, "per_row": PER_ROW, **options})


@pytest.mark.parametrize(
    ("family", "overrides", "dtype"),
    [
        ("gpt2", {}, torch.float32),
        ("mistral", {"sliding_window": 6}, torch.float32),
        ("llama", {}, torch.bfloat16),
        ("bloom", {}, torch.bfloat16),
    ],
    ids=str,
)
def test_a_batch_does_not_drain(request, device, family, overrides, dtype):
    if dtype.itemsize == 2:
        request.getfixturevalue("our_order")
    generator = generator_of(family, device, **overrides)
    generator.model.to(dtype)
    expected = alone(generator)
    reporting = observe((reports := []).append)
    with small_products(), early_recordings(), hf_fastgen.install(), reporting, jobs_per_pass() as steps:
        assert listed(generator) == expected
    assert 39 <= len(steps) < 70  # five batches that drain take 195
    assert sum(report.stock_tokens for report in reports) >= sum(report.tokens_fed for report in reports)


def test_seeds_and_logprobs_do_not_depend_on_the_refills(either_path):
    generator = generator_of()
    generator.model.double()
    options = dict(speculate=False, do_sample=True, seed=1, num_return_sequences=2, output_logprobs="raw")
    with hf_fastgen.install():
        with jobs_per_pass() as steps:
            refilled = listed(generator, **options)
        with mock.patch.object(batcher, "MOST_ROWS", 256):
            whole = listed(generator, **options)
    assert max(steps) > 1
    for ours, theirs in zip(sum(refilled, []), sum(whole, []), strict=True):
        assert ours.pop("logprobs") == pytest.approx(theirs.pop("logprobs"), abs=1e-4) and ours == theirs


def test_a_prompt_that_fails_late_costs_no_other():
    generator = generator_of()
    generator.model.double()
    expected = alone(generator)
    with torch.no_grad():
        generator.model.transformer.wpe.weight[39:] = torch.nan  # only the long replies get there
    with hf_fastgen.install(), jobs_per_pass() as steps:
        results = iter(listed(generator, iter(PROMPTS), batch_size="auto", do_sample=True, top_k=1))
        for place, answer in enumerate(expected):
            if len(answer[0]["generated_token_ids"]) <= 40:
                assert next(results) == answer
            else:
                with pytest.raises((RuntimeError, ValueError), match=f"position {place}"):
                    next(results)
    assert max(steps) > 1 and any(len(answer[0]["generated_token_ids"]) > 40 for answer in expected)


def test_after_running_out_of_memory_fewer_rows_run():
    generator, in_one_batch, failures = generator_of(), Forward.in_one_batch, []
    generator.model.double()

    def needy(forward, passes, steps_left):
        if sum(inputs.shape[0] for inputs in passes) > 5:
            failures.append(len(passes))
            raise torch.OutOfMemoryError
        return in_one_batch(forward, passes, steps_left)

    with hf_fastgen.install(), mock.patch.object(Forward, "in_one_batch", needy):
        assert listed(generator) == alone(generator)
    assert 0 < len(failures) < 10


def test_a_stream_refills(either_path):
    generator = generator_of()
    generator.model.double()
    with jobs_per_pass() as passes:
        pieces = list(hf_fastgen.stream(generator, PROMPTS, **OPTIONS, per_row=PER_ROW, speculate=False))
    for row, (prompt, (expected,)) in enumerate(zip(PROMPTS, alone(generator), strict=True)):
        tokens = [token for piece in pieces if piece.row == row for token in piece.token_ids]
        assert generator.tokenizer.encode(prompt) + tokens == expected["generated_token_ids"]
    assert 39 <= len(passes) < 70


def test_beam_searches_refill():
    generator, options = generator_of(), dict(OPTIONS, num_beams=2, eos_token_id=list(range(1, 300, 12)))
    generator.model.double()
    expected = generator(PROMPTS[:16], **options)
    with hf_fastgen.install(), jobs_per_pass() as passes:
        assert generator(PROMPTS[:16], **options) == expected
    assert max(passes) > 1
