"""`explain` and a closed `stream` leave other people's code as a finished call leaves it."""

import itertools

import pytest
import torch
from transformers import GenerationMixin, TextGenerationPipeline

import hf_fastgen
from hf_fastgen.engine.preparation import empty_replies
from tests.integration.test_lists import PROMPTS, generator_of
from tests.support.compare import lazy_generators
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to
from tests.support.tokenizers import tokenizer_of

LONG = dict(max_new_tokens=40, min_new_tokens=40)


def close_early(subject, *args, **options):
    pieces = hf_fastgen.stream(subject, *args, **LONG, **options)
    next(pieces)
    pieces.close()
    assert pieces.output is None


def explain(subject, *args, **options):
    with hf_fastgen.install():
        explanation = hf_fastgen.explain(subject, *args, **LONG, **options)
    assert "of its own" not in explanation.stock.get("decoding loop", "")


def own_loop(model, input_ids, **kwargs):
    raise AssertionError("`explain` has entered the loop")


@pytest.mark.parametrize(
    ("leave", "options"),
    [
        (close_early, {}),
        (explain, {}),
        (explain, {"num_beams": 2}),
        (explain, {"fastgen": False}),
        (explain, {"custom_generate": own_loop}),
    ],
    ids=["stream", "explain", "beams", "stock's loop", "the caller's loop"],
)
def test_a_lora_model_keeps_its_adapter(leave, options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(tiny_model("llama", vocab_size=300), config).eval()
    inputs = inputs_for(model, (5,))
    expected = model.generate(**inputs, max_new_tokens=6)
    assert not torch.equal(model.generate(**inputs, max_new_tokens=6, adapter_names=["__base__"]), expected)
    more = {"tokenizer": tokenizer_of("byte_level")} if leave is close_early else {}
    leave(model, **inputs, **options, **more, adapter_names=["__base__"])
    assert torch.equal(model.generate(**inputs, max_new_tokens=6), expected)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize(("leave", "beams"), [(close_early, 1), (explain, 1), (explain, 2)])
def test_a_models_own_generate_gets_outputs_that_it_can_use(family, leave, beams):
    model, shapes = tiny_model(family, vocab_size=300), []

    def twice(**kwargs):
        for _ in range(2):
            output = GenerationMixin.generate(model, **kwargs, return_dict_in_generate=True, output_scores=True)
            shapes.append((len(output.sequences), output.scores[0].shape[1], "beam_indices" in output))
        return output.sequences

    model.generate = twice
    options = dict(num_beams=beams, do_sample=True, num_return_sequences=2, tokenizer=tokenizer_of("byte_level"))
    with calls_to(type(model), "forward") as passes:
        leave(model, **inputs_for(model), **options)
    assert shapes == [(6, 300, beams > 1)] * 2 and len(passes) < (15 if leave is close_early else 1)


def test_whispers_generate_returns():
    model = tiny_model("whisper")
    stock, returned = model.generate, []
    model.generate = lambda **kwargs: returned.append(stock(**kwargs))
    explain(model, **inputs_for(model))
    assert len(returned[0]) == 3


def test_a_wrapper_that_retries_for_ever_is_given_up(monkeypatch):
    monkeypatch.setattr(empty_replies, "_MOST_LATE_CALLS", 3)
    model = tiny_model("gpt2")

    def until_it_is_long(**kwargs):
        while GenerationMixin.generate(model, **kwargs).shape[1] < 20:
            pass

    model.generate = until_it_is_long
    explain(model, **inputs_for(model))


@lazy_generators
@pytest.mark.parametrize("leave", [close_early, explain])
@pytest.mark.parametrize("batch_size", ["auto", 1])
def test_a_pipeline_returns_and_runs_no_further_prompt(leave, batch_size):
    class Own(TextGenerationPipeline):
        def __call__(self, *args, **kwargs):
            results = super().__call__(*args, **kwargs)
            returned.append(results)
            return results

    generator, returned = generator_of(kind=Own), []
    leave(generator, PROMPTS, batch_size=batch_size)
    assert len(returned) == 1 and len(returned[0]) <= 1
    leave(generator, (prompt for prompt in itertools.cycle(PROMPTS[:2])), batch_size=batch_size)
