import pytest

from hf_fastgen.runtime.cache import native_attention
from hf_fastgen.runtime.kernels import attention_checks
from tests.fuzz.attention import compare, compare_bits
from tests.kernels.helpers import needs_kernels

pytestmark = [needs_kernels, pytest.mark.slow]


def test_float32_gives_what_torchs_attention_gives():
    assert sum(map(compare, range(40))) > 10


def test_one_row_in_half_precision_has_stocks_bits():
    for seed in range(12):
        compare_bits(seed)


@pytest.mark.parametrize(
    ("check", "owner", "name", "fault"),
    [
        (compare, native_attention, "as_mask", lambda *_: None),
        (compare_bits, attention_checks, "torchs_orders", lambda _: (0, 0)),
    ],
    ids=["no mask", "an unchecked order"],
)
def test_the_fuzz_finds_a_planted_fault(monkeypatch, check, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError):
        for seed in range(40):
            check(seed)
