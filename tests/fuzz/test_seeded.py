import pytest

from hf_fastgen.engine.runner import ModelRunner
from tests.fuzz.compare import compare


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(100, 500, 100))])
def test_random_calls_equal_stock(first):
    assert sum(map(compare, range(first, first + 100))) > 90


def test_the_fuzz_finds_a_planted_fault(monkeypatch):
    monkeypatch.setattr(ModelRunner, "reorder", lambda runner, parents: None)
    with pytest.raises(AssertionError):
        for seed in range(100):
            compare(seed)
