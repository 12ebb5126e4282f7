import pytest

from hf_fastgen.runtime.cache.shared import SharedCache
from tests.fuzz.scoring import compare


@pytest.mark.parametrize("first", [0, pytest.param(20, marks=pytest.mark.slow)])
def test_random_pairs_score_as_in_plain_passes(first):
    assert all(map(compare, range(first, first + 20)))


def test_the_fuzz_finds_a_planted_fault(monkeypatch):
    monkeypatch.setattr(SharedCache, "load", lambda cache, hits: None)
    with pytest.raises((AssertionError, TypeError, RuntimeError)):
        all(map(compare, range(60)))
