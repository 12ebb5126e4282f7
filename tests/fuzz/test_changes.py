import pytest

from hf_fastgen.runtime.replay import replayer
from tests.fuzz.changes import compare_changed


@pytest.mark.slow
def test_calls_between_random_changes_equal_stock():
    assert sum(map(compare_changed, range(6))) >= 3


@pytest.mark.slow
def test_the_fuzz_finds_a_stale_recording(monkeypatch):
    monkeypatch.setattr(replayer, "is_same", lambda *_: True)
    with pytest.raises(AssertionError):
        for seed in range(40):
            compare_changed(seed)
