import pytest
import torch
from transformers import TemperatureLogitsWarper, TextStreamer, pipeline

import hf_fastgen
from hf_fastgen.api.explanation import Explanation
from hf_fastgen.tasks.text_generation.batch_rules import BATCHING, PADDING
from hf_fastgen.utils.reason import Reason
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
    assert "FastNoBadWordsLogitsProcessor" in explanation.splitlines()[0] and "FastEosTokenCriteria" in explanation.fast
    assert "no faster version" in explanation.stock["ForcedEOSTokenLogitsProcessor"]
    assert "passed by the caller" in explanation.stock["TemperatureLogitsWarper"]


def test_a_plain_call_leaves_out_what_has_nothing_to_gain():
    model = tiny_model("llama")
    with hf_fastgen.install():
        explanation = hf_fastgen.explain(model, torch.tensor([[5, 6, 7]]), max_new_tokens=4)
    assert explanation.startswith("This call gains from: ") and "replay" in explanation.splitlines()[0]
    assert explanation.stock["finished rows leave the batch"] == "there is one input"
    assert "one input" not in explanation and "no two rows" not in explanation


def test_the_verdict_comes_first_then_the_advice_then_the_rest():
    fixed, changeable = Reason("it is so"), Reason("it is off", "Turn it on.")
    explanation = Explanation.of({"a": fixed, "b": changeable, "c": changeable, "decoding loop": None})
    assert explanation.splitlines() == [
        "This call gains little, only from: decoding loop.",
        "What you can change:",
        "  b, c: it is off.",
        "    Turn it on.",
        "Left to stock:",
        "  a: it is so.",
    ]


def test_says_why_nothing_is_fast():
    model = tiny_model("gpt2")
    assert "install()" in hf_fastgen.explain(model, **inputs_for(model))
    with hf_fastgen.install():
        explanation = hf_fastgen.explain(model, **inputs_for(model), fastgen=False)
    assert explanation.startswith("This call does not gain.")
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
        explanation = hf_fastgen.explain(generator, prompts, num_beams=2)
        assert "round differently" in explanation.stock[BATCHING] and "`exact=False`" in explanation
        assert BATCHING in hf_fastgen.explain(generator, prompts, num_beams=2, exact=False).fast
        assert BATCHING in hf_fastgen.explain(generator, (text for text in prompts), batch_size="auto").fast
    assert not passes and not capsys.readouterr().out and not generator.call_count
    with pytest.raises(ValueError, match="needs the pipeline's input"):
        hf_fastgen.explain(generator)
    with pytest.raises(ValueError, match="does not take a FeatureExtractionPipeline"):
        hf_fastgen.explain(pipeline("feature-extraction", generator.model, tokenizer=generator.tokenizer), prompts)
