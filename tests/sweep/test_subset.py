import functools

import pytest

from hf_fastgen.planning import plan, planner
from hf_fastgen.planning.model import tested
from hf_fastgen.utils import compat
from tests.sweep.compare import compare

ROWS = {plan.DROPPING, plan.PROMPT_ONCE}
ALL = ROWS | {plan.SHARED_CACHE, plan.UNPADDED, plan.PREFIX_ONCE, plan.PREFIX_CACHE, plan.DRAFTS}
REPLAYED = ALL | {plan.REPLAY}
slow_case = functools.partial(pytest.param, marks=pytest.mark.slow)
IS_OLD = compat.installed_version().startswith(("4.", "5.0."))  # hybrids have caches of their own there


@pytest.mark.parametrize(
    ("kind", "model_type", "variants", "paths"),
    [
        ("causal", "llama", {"plain", "rope"}, REPLAYED),
        slow_case("causal", "qwen2", {"plain", "window", "rope"}, REPLAYED),
        ("causal", "gemma2", {"plain", "window"}, REPLAYED),
        slow_case("causal", "deepseek_v3", {"plain"}, ALL),
        slow_case("causal", "gpt_oss", {"plain", "window"}, ALL),
        slow_case("causal", "diffllama", {"plain"}, ALL),  # it changes its values after the cache has given them
        slow_case("causal", "gpt_neo", {"plain", "window"}, ROWS),
        ("causal", "lfm2", {"plain"}, set() if IS_OLD else ALL - {plan.DRAFTS}),
        ("causal", "mamba", {"plain"}, set()),
        slow_case("causal", "recurrent_gemma", {"plain", "window"}, set()),
        ("seq2seq", "bart", {"plain"}, ROWS | {plan.SHARED_CACHE, plan.UNPADDED, plan.DRAFTS}),
        slow_case("seq2seq", "longt5", {"plain", "window"}, ROWS),
        slow_case("seq2seq", "encoder-decoder", {"plain"}, ROWS),
        ("speech", "whisper", {"plain"}, ROWS | {plan.SHARED_CACHE}),
        ("masked", "modernbert", {"plain", "window"}, {"head at the masks", "padding"}),
        ("masked", "funnel", {"plain"}, {"batching"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_equals_stock(device, kind, model_type, variants, paths):
    outcome = compare(kind, model_type, device)
    assert outcome.faults == [] and outcome.fast >= paths
    assert {name.partition(",")[0] for name in outcome.compared} >= variants


@pytest.mark.slow
def test_the_sweep_finds_a_missing_guard(monkeypatch):
    monkeypatch.setattr(planner, "why_not_select_rows", lambda *_: None)
    assert compare("causal", "recurrent_gemma").faults


@pytest.mark.slow
def test_the_sweep_finds_a_wrong_entry(monkeypatch):
    monkeypatch.setattr(tested, "traits_of", lambda _: set(tested.TRAITS))
    assert compare("causal", "bart").faults  # it counts positions from the first column
