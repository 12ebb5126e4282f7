import pytest

from hf_fastgen.runtime.runner.model_runner import ModelRunner
from tests.fuzz.compare import compare, compare_half
from tests.support.cases import slow


@pytest.mark.parametrize("first", [0, *slow(25, 50, 75)])
def test_random_calls_equal_stock(first):
    assert sum(map(compare, range(first, first + 25))) > 21


@pytest.mark.parametrize("first", [0, pytest.param(20, marks=pytest.mark.slow)])
def test_random_calls_in_half_precision_have_stocks_bits(first):
    assert sum(map(compare_half, range(first, first + 20))) > 12


@pytest.mark.slow
def test_the_fuzz_finds_a_planted_fault(monkeypatch):
    monkeypatch.setattr(ModelRunner, "reorder", lambda runner, parents: None)
    with pytest.raises(AssertionError):
        for seed in range(100):
            compare(seed)
