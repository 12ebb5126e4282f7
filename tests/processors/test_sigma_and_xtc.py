import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper

import hf_fastgen
from hf_fastgen.controls.processors.warpers.sigma import TopNSigmaLogitsWarper
from hf_fastgen.controls.processors.warpers.xtc import XTCLogitsWarper
from hf_fastgen.planning import plan
from tests.support.compare import EVERYTHING, assert_close, fast, paths
from tests.support.models import inputs_for, tiny_model


def scores_of(seed):
    generator = torch.Generator().manual_seed(seed)
    scores = 2 * torch.randn(3, 12, generator=generator) + seed
    return scores.index_fill(1, torch.randperm(12, generator=generator)[: seed % 12], -torch.inf)


def within_sigmas(row, n):
    finite = [score for score in row if score > -math.inf]
    floor = max(finite) - n * statistics.pstdev(finite) if n > 0 else -math.inf
    return [score if score >= floor else -math.inf for score in row]


def without_top_choices(row, threshold):
    ranked = sorted(zip(row.softmax(0).tolist(), range(len(row)), strict=True), reverse=True)
    top = [token for share, token in ranked if share >= threshold and share > 0][:-1]
    return row.index_fill(0, torch.tensor(top, dtype=torch.long), -torch.inf)


@given(seed=st.integers(0, 999), n=st.sampled_from([-1, 0, 0.3, 1, 2.5]))
def test_top_n_sigma_equals_a_plain_reference(device, either_path, seed, n):
    scores = scores_of(seed)
    expected = [within_sigmas(row, n) for row in scores.tolist()]
    for value in (n, torch.full((3, 1), n, device=device)):
        assert TopNSigmaLogitsWarper(value)(None, scores.to(device)).tolist() == expected
    finite_bans = TopNSigmaLogitsWarper(n)(None, scores.nan_to_num())
    assert torch.equal(finite_bans > -1e30, torch.tensor(expected).isfinite())


@given(seed=st.integers(0, 999), chance=st.sampled_from([0, 0.3, 1]), threshold=st.sampled_from([0, 0.02, 0.1, 0.6]))
def test_xtc_gives_the_distribution_of_a_coin_and_a_cut(device, seed, chance, threshold):
    scores = scores_of(seed)
    cut = torch.stack([without_top_choices(row, threshold) for row in scores])
    result = XTCLogitsWarper(chance, threshold)(None, scores.to(device)).cpu()
    assert_close(result.softmax(1), chance * cut.softmax(1) + (1 - chance) * scores.softmax(1))
    assert chance == 0.3 or torch.equal(result, cut if chance else scores)


def test_enough_tokens_stay():
    scores = torch.tensor([[0.5, 0.3, 0.2, 0.0]]).log()
    assert XTCLogitsWarper(1.0, 0.25, 2)(None, scores).isfinite().tolist() == [[False, True, True, False]]
    assert torch.equal(XTCLogitsWarper(1.0, 0.1, 2)(None, scores), scores)
    assert TopNSigmaLogitsWarper(0.01, 2)(None, scores).isfinite().tolist() == [[True, True, False, False]]


@pytest.mark.parametrize("level", [True, "processors"])
def test_sigma_comes_before_the_other_warpers_and_xtc_after_them(either_path, level):
    model = tiny_model("gpt2", vocab_size=300)
    options = dict(do_sample=True, top_n_sigma=1.0, temperature=1.5, top_k=8, xtc_probability=1.0, max_new_tokens=5)
    with hf_fastgen.install(level):
        output = model.generate(**inputs_for(model), **options, eos_token_id=None, **EVERYTHING)
    for scores, logits in zip(output.scores, output.logits, strict=True):
        kept = TopKLogitsWarper(8)(None, torch.tensor([within_sigmas(row, 1.0) for row in logits.tolist()]) / 1.5)
        assert_close(scores, torch.stack([without_top_choices(row, 0.1) for row in kept]))
    assert plan.NARROWING in paths(model, **inputs_for(model), **options).fast


@pytest.mark.parametrize("beams", [1, 3])
def test_xtc_follows_the_seed(beams):
    model = tiny_model("gpt2")
    options = {**inputs_for(model), "do_sample": True, "max_new_tokens": 20, "num_beams": beams, "seed": 1}
    before = torch.get_rng_state()
    first, second = (fast(model, **options, xtc_probability=0.6, top_n_sigma=3.0).tolist() for _ in range(2))
    assert first == second != fast(model, **options).tolist()
    assert torch.equal(before, torch.get_rng_state())
