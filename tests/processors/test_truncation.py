import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.controls.processors.warpers import truncation
from tests.processors.compare import both
from tests.support.device_checks import watching

IDS = torch.zeros(1, 1, dtype=torch.long)
filters = st.sampled_from([-torch.inf, -1e4])
minimums = st.sampled_from([1, 1, 2, 70])


@st.composite
def logits(draw):
    """Flat to peaked, with ties as in bfloat16, and with most tokens banned."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    shape = draw(st.integers(1, 4)), draw(st.sampled_from([5, 4099, 20_011]))
    scores = torch.randn(shape, generator=generator) * draw(st.sampled_from([0, 0.01, 1, 4, 40]))
    if draw(st.booleans()):
        scores = scores.bfloat16().float()
    banned = torch.rand(shape, generator=generator) < draw(st.sampled_from([0, 0.5, 0.999]))
    banned[:, 3] = False
    return scores.masked_fill(banned, -torch.inf)


def assert_same_cut(stock, fast, scores):
    """The same values are kept, but for tokens at the cut that rounding moves across it."""
    scores = scores.to(fast.device)
    probabilities = scores.softmax(-1)
    kept_by_stock, kept = ((result == scores) & scores.isfinite() for result in (stock, fast))
    assert ((fast == scores) | (fast == -torch.inf) | (fast == -1e4)).all()
    for row in range(len(scores)):
        one, other = (probabilities[row][chosen[row]].sort().values for chosen in (kept_by_stock, kept))
        shared = min(len(one), len(other))
        torch.testing.assert_close(one[-shared:], other[-shared:], rtol=1e-6, atol=0)
        surplus = max(one, other, key=len)[:-shared]
        assert len(surplus) <= 1 or surplus.sum() < 1e-5


@given(logits(), st.integers(1, 200), filters, minimums)
def test_top_k(device, scores, k, filter_value, minimum):
    assert torch.equal(*both("TopKLogitsWarper", (k, filter_value, minimum), IDS, scores, device))


@given(logits(), st.sampled_from([0, 0.02, 0.5, 1]), filters, st.just(1) | minimums)
def test_min_p(device, scores, p, filter_value, minimum):
    stock, fast = both("MinPLogitsWarper", (p, filter_value, minimum), IDS, scores, device)
    if minimum == 1:
        assert torch.equal(stock, fast)
    else:
        assert_same_cut(stock, fast, scores)


@given(logits(), st.sampled_from([0, 0.1, 0.9, 0.999, 1]), filters, minimums)
def test_top_p(device, scores, p, filter_value, minimum):
    assert_same_cut(*both("TopPLogitsWarper", (p, filter_value, minimum), IDS, scores, device), scores)


@given(logits(), st.sampled_from([0.1234, 0.9012]), filters, minimums)
def test_typical_p(device, scores, mass, filter_value, minimum):
    stock, fast = both("TypicalLogitsWarper", (mass, filter_value, minimum), IDS, scores, device)
    assert ((stock.sort().values != fast.sort().values).sum(1) <= 1).all() or (stock != fast).sum(1).max() <= 1


@pytest.mark.parametrize("warper", [truncation.FastTopPLogitsWarper(0.9), truncation.FastTypicalLogitsWarper(0.9)])
def test_a_cpu_does_not_sort_the_vocabulary(warper, monkeypatch):
    monkeypatch.setattr(type(warper).__base__, "__call__", lambda *args: pytest.fail("took stock's path"))
    assert 0 < warper(IDS, torch.randn(2, 9000)).isinf().sum() < 18_000


@pytest.mark.parametrize("name", ["TopPLogitsWarper", "TypicalLogitsWarper", "MinPLogitsWarper"])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, "all banned"])
def test_a_broken_row_is_treated_as_stock_does(device, name, fault):
    scores = torch.randn(2, 5000)
    scores[1] = -torch.inf if fault == "all banned" else scores[1].index_fill(0, torch.tensor(7), fault)
    torch.testing.assert_close(*both(name, (0.9,), IDS, scores, device), rtol=0, atol=0, equal_nan=True)


@given(logits(), st.integers(0, 100))
def test_largest_equals_topk(scores, k):
    k = min(k, scores.shape[1])
    values, columns = largest(scores, k)
    assert torch.equal(values, scores.topk(k).values) and torch.equal(scores.gather(1, columns), values)
    assert all(len(set(row)) == k for row in columns.tolist())


def test_largest_takes_its_shortcut_and_finds_nan():
    scores = torch.randn(2, 20_011)
    scores[0, 77], scores[1, -1] = torch.nan, 99
    with watching("cpu") as watch:
        columns = largest(scores, 3)[1]
    assert "amax" in watch.ops and columns[:, 0].tolist() == [77, 20_010]
