import pytest
from transformers import TemperatureLogitsWarper, TextStreamer, pipeline

import hf_fastgen
from hf_fastgen.pipelines.batch_rules import BATCHING, PADDING
from tests.support.models import FAMILIES, inputs_for, tiny_model
from tests.support.spies import calls_to, tokens_fed
from tests.support.tokenizers import tokenizer_of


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


def test_a_text_generation_pipeline(capsys):
    generator = pipeline("text-generation", tiny_model("gpt2", vocab_size=300), tokenizer=tokenizer_of("byte_level"))
    prompts = ["the cat", "the dog ran"]
    assert "install()" in hf_fastgen.explain(generator, prompts)
    hf_fastgen.install()
    with tokens_fed(generator.model) as passes:
        explanation = hf_fastgen.explain(generator, prompts, stop_strings=".")
        assert {BATCHING, PADDING, "decoding loop", "FastStopStringCriteria"} <= set(explanation.fast)
        assert "decoding loop" in hf_fastgen.explain(generator, prompts[0]).fast
        assert "`batch_size` is 1" in hf_fastgen.explain(generator, prompts, batch_size=1).stock[BATCHING]
        streamer = TextStreamer(generator.tokenizer)
        assert "`streamer`" in hf_fastgen.explain(generator, prompts, streamer=streamer).stock[BATCHING]
        generator.model.bfloat16()
        assert 'bfloat16, so it needs `batch_size="auto"`' in hf_fastgen.explain(generator, prompts).stock[BATCHING]
        assert BATCHING in hf_fastgen.explain(generator, (text for text in prompts), batch_size="auto").fast
    assert not passes and not capsys.readouterr().out and not generator.call_count
    with pytest.raises(ValueError, match="needs the pipeline's input"):
        hf_fastgen.explain(generator)
    with pytest.raises(ValueError, match="does not take a FeatureExtractionPipeline"):
        hf_fastgen.explain(pipeline("feature-extraction", generator.model, tokenizer=generator.tokenizer), prompts)
