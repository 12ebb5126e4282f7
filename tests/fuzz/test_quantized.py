import pytest

from hf_fastgen.utils.adapters import RowAdapters
from tests.fuzz.quantized import compare_adapters, compare_quantized, compare_quantized_half


@pytest.mark.slow
@pytest.mark.parametrize("compare", [compare_quantized, compare_quantized_half])
def test_random_calls_on_quantized_models_equal_stock(compare):
    for library in ("torchao", "bitsandbytes", "optimum.quanto", "hqq", "compressed_tensors"):
        pytest.importorskip(library)
    assert sum(map(compare, range(8))) > 5


@pytest.mark.slow
def test_random_calls_with_an_adapter_for_each_row_equal_stock():
    assert sum(map(compare_adapters, range(20))) > 15


@pytest.mark.slow
def test_the_fuzz_finds_a_planted_fault(monkeypatch):
    monkeypatch.setattr(RowAdapters, "salted", lambda self, row, tokens: tokens)
    with pytest.raises(AssertionError):
        for seed in range(100):
            compare_adapters(seed)
