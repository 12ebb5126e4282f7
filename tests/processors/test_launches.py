"""Ops other than views on the accelerator's path. A small model there waits for their launches."""

import pytest
import torch
import transformers
from bench.launches import CASES, Launches, ops_in_a_step

import hf_fastgen
from hf_fastgen.controls.sampling.sampler import Sampler
from hf_fastgen.utils import device
from tests.support.cases import each_value
from tests.support.tokenizers import tokenizer_of

TOKENIZER = tokenizer_of("byte_level")


@pytest.fixture(autouse=True)
def as_an_accelerator(monkeypatch):
    monkeypatch.setattr(device, "HOST_TYPES", set())


def launches(step):
    arguments = torch.randint(4, 300, (3, 12)), torch.randn(3, 300)
    step(*arguments)  # tables are made at the first step
    with torch.no_grad(), Launches() as mode:
        step(*arguments)
    return mode.count


ARGUMENTS = {
    "StopStringCriteria": (TOKENIZER, ["the end", "Q:"]),
    "NoBadWordsLogitsProcessor": ([[5], [6, 7], [8, 9, 10]],),
    "SequenceBiasLogitsProcessor": ([[[6, 7], 1.0]],),
    "TopKLogitsWarper": (50,),
    "TopPLogitsWarper": (0.9,),
    "MinPLogitsWarper": (0.1,),
    "MinLengthLogitsProcessor": (99, 1),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_class_makes_at_most_one_more_than_stocks(name):
    ours, stock = getattr(hf_fastgen, f"Fast{name}"), getattr(transformers, name)
    assert 0 < launches(ours(*ARGUMENTS[name])) <= launches(stock(*ARGUMENTS[name])) + 1


def test_bad_words_makes_under_fifty():
    assert launches(hf_fastgen.BadWordsLogitsProcessor(["the cat", "dog", "世界"], TOKENIZER, prompt_length=5)) < 50


@pytest.mark.parametrize(("is_sampled", "top_k", "most"), [(False, 0, 1), (True, 0, 21), (True, 50, 23)])
def test_choosing_a_token_keeps_its_count(is_sampled, top_k, most):
    warpers, uniforms = [hf_fastgen.FastTopKLogitsWarper(top_k)] if top_k else [], torch.rand(3, 2)
    sampler = Sampler([], warpers, [is_sampled] * 3, [True] * 3, torch.device("cpu"))
    assert launches(lambda ids, scores: sampler(ids, scores, uniforms)) <= most


@each_value
@pytest.mark.parametrize("lengths", [(9,), (9, 5, 7)], ids=["one prompt", "padded"])
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_step_makes_no_more_than_stocks(case, lengths):
    counts = ops_in_a_step(case, TOKENIZER, lengths)
    assert 200 < counts["fast"] <= counts["stock"] * (1.1 if case == "bad_words" else 1)  # stock bans nothing
