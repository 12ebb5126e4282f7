import pytest

from hf_fastgen.controls.processors.dry import DRYLogitsProcessor
from tests.fuzz.controls import compare


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 25])
def test_random_controls_agree_across_loops_and_batches(first):
    assert sum(map(compare, range(first, first + 25))) > 20


@pytest.mark.slow
def test_the_fuzz_finds_a_planted_fault(monkeypatch):
    monkeypatch.setattr(DRYLogitsProcessor, "row_attributes", ())
    with pytest.raises((AssertionError, RuntimeError)):
        for seed in range(100):
            compare(seed)
