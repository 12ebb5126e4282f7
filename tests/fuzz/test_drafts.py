import pytest

from hf_fastgen.runtime.cache.shared import SharedCache
from tests.fuzz.drafts import compare


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 20])
def test_assistants_and_fixed_text_change_no_token(first):
    assert sum(map(compare, range(first, first + 20))) > 5


@pytest.mark.slow
def test_the_fuzz_finds_a_planted_fault(monkeypatch):
    monkeypatch.setattr(SharedCache, "trim", lambda *_: None)
    with pytest.raises(AssertionError):
        for seed in range(40):
            compare(seed)
