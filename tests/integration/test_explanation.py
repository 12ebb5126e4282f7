import pytest
from transformers import TemperatureLogitsWarper

import hf_fastgen
from tests.support.models import FAMILIES, inputs_for, tiny_model
from tests.support.spies import calls_to


@pytest.mark.parametrize("family", FAMILIES)
def test_names_each_part_and_generates_nothing(family):
    model = tiny_model(family)
    options = dict(bad_words_ids=[[9]], forced_eos_token_id=1, logits_processor=[TemperatureLogitsWarper(2.0)])
    with hf_fastgen.install(), calls_to(type(model), "forward") as passes:
        explanation = hf_fastgen.explain(model, **inputs_for(model), **options, max_new_tokens=4)
    assert not passes
    assert "fast   FastNoBadWordsLogitsProcessor" in explanation and "FastEosTokenCriteria" in explanation.fast
    assert "no faster version" in explanation.stock["ForcedEOSTokenLogitsProcessor"]
    assert "passed by the caller" in explanation.stock["TemperatureLogitsWarper"]


def test_says_why_nothing_is_fast():
    model = tiny_model("gpt2")
    assert "install()" in hf_fastgen.explain(model, **inputs_for(model))
    with hf_fastgen.install():
        explanation = hf_fastgen.explain(model, **inputs_for(model), fastgen=False)
    assert not explanation.fast and explanation.stock["EosTokenCriteria"] == "`fastgen` is False"
