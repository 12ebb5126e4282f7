import pytest

from hf_fastgen.planning import plan
from tests.sweep.compare import compare


@pytest.mark.parametrize(
    ("kind", "model_type", "variants", "speed"),
    [
        ("causal", "llama", {"plain", "rope"}, "fast"),
        ("causal", "qwen2", {"plain", "window", "rope"}, "fast"),
        ("causal", "gemma2", {"plain", "window"}, "partly fast"),
        ("causal", "deepseek_v3", {"plain"}, "partly fast"),
        ("causal", "gpt_neo", {"plain", "window"}, "partly fast"),
        ("causal", "mamba", {"plain"}, "partly fast"),
        ("causal", "recurrent_gemma", {"plain", "window"}, "partly fast"),
        ("seq2seq", "bart", {"plain"}, "fast"),
        ("seq2seq", "longt5", {"plain", "window"}, "partly fast"),
        ("seq2seq", "encoder-decoder", {"plain"}, "partly fast"),
        ("masked", "modernbert", {"plain", "window"}, "fast"),
        ("masked", "funnel", {"plain"}, "partly fast"),
    ],
)
def test_equals_stock(device, kind, model_type, variants, speed):
    outcome = compare(kind, model_type, device)
    assert outcome.faults == [] and outcome.speed == speed
    assert {name.partition(",")[0] for name in outcome.compared} >= variants


def test_the_sweep_finds_a_missing_guard(monkeypatch):
    monkeypatch.setattr(plan, "rows_fallback", lambda *_: None)
    assert compare("causal", "mamba").faults
