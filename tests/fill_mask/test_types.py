import json

import pytest
import transformers

from hf_fastgen.tasks.fill_mask import tested
from hf_fastgen.utils import compat
from tests.fill_mask.measure import measure
from tests.sweep.compare import compare
from tests.sweep.tiny import KINDS

# One of each kind of head, of last layer and of dependence on padding. The others are slow.
_QUICK = {"bart", "esm", "eurobert", "gte", "mobilebert", "mra", "nomic_bert", "perceiver", "xlm"}
TYPES = [pytest.param(name, marks=() if name in _QUICK else pytest.mark.slow) for name in KINDS["masked"][1]]


@pytest.mark.parametrize("model_type", TYPES)
def test_the_table_is_what_is_measured_and_the_pipeline_equals_stock(model_type):
    name, traits = measure(model_type) or (KINDS["masked"][1][model_type], tested.Traits())
    if transformers.__version__ in json.loads(tested.TABLE.read_text()):
        assert tested._traits_of(name) == traits
    assert not compare("masked", model_type).faults


def test_a_version_between_two_tested_ones_gets_what_both_bear(tmp_path, monkeypatch):
    tables = {"1.0": {"A": {"head": True, "tail": ["a"]}}, "3.0": {"A": {"head": True, "padding": True, "tail": ["b"]}}}
    (tmp_path / "table").write_text(json.dumps(tables))
    monkeypatch.setattr(tested, "TABLE", tmp_path / "table")
    monkeypatch.setattr(compat, "installed_version", lambda: "2.0")
    assert tested._traits_of.__wrapped__("A") == tested.Traits(head=True)
