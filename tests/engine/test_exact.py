"""In half precision, drafts and lists keep the bits that stock gives each row alone."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import hf_fastgen
from hf_fastgen.planning import plan
from hf_fastgen.runtime.replay.store import store_of
from hf_fastgen.runtime.runner.rowwise import RowwiseRunner
from hf_fastgen.tasks.text_generation.batch_rules import BATCHING
from tests.support.cases import pairwise
from tests.support.compare import paths, skip_if_masks_cannot_be_recorded
from tests.support.forcing import early_recordings, guesses, small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to, replays, tokens_fed
from tests.support.tokenizers import tokenizer_of

pytestmark = pytest.mark.usefixtures("our_order")
MODELS = [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 17}), ("bloom", {}), ("bart", {})]
PROMPTS = ["the cat", "a", "the dog ran to the end of it, and then it ran back", "banana ab", "the cat"]


@pairwise
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("family", "overrides"), MODELS, ids=str)
def test_drafts_have_stocks_bits(family, overrides, dtype):
    skip_if_masks_cannot_be_recorded(family == "mistral")
    model = tiny_model(family, **overrides).to(dtype)
    options = dict(inputs_for(model, (9,)), max_new_tokens=50, min_new_tokens=50)
    options.update(return_dict_in_generate=True, output_logits=True)
    expected = model.generate(**options)
    with small_products(), early_recordings(), guesses(expected.sequences, 0.8, width=6), replays() as served:
        assert plan.DRAFTS in paths(model, **options).fast
        with hf_fastgen.install():
            output = model.generate(**options)
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits)) and max(served) == 6


def generator_of(family="llama", **overrides):
    model = tiny_model(family, vocab_size=300, **overrides).bfloat16()
    return pipeline("text-generation", model, tokenizer=tokenizer_of("byte_level"), device="cpu")


@pytest.mark.parametrize(("family", "overrides"), MODELS[:4], ids=str)
def test_a_list_has_the_bits_of_each_prompt_alone(family, overrides):
    skip_if_masks_cannot_be_recorded(family == "mistral")
    generator = generator_of(family, **overrides)
    options = dict(do_sample=False, max_new_tokens=24, eos_token_id=list(range(1, 9)), return_tensors=True)
    stock, wanted = generator(PROMPTS, **options), dict(output_logprobs="raw", top_logprobs=2)
    with hf_fastgen.install(), small_products(), early_recordings():
        assert BATCHING in hf_fastgen.explain(generator, PROMPTS, **options).fast
        alone = [generator(prompt, **options, **wanted, replay=False, fast_matmul=False) for prompt in PROMPTS]
        with replays() as served:
            assert generator(PROMPTS, **options) == stock
        assert generator(PROMPTS, **options, **wanted) == alone
    assert max(served) > 1


def test_a_list_with_seeds_a_prefix_cache_and_prompt_logprobs():
    generator = generator_of()
    options = dict(do_sample=True, max_new_tokens=12, prompt_logprobs=True)
    seeds = [{"seed": seed} for seed in range(len(PROMPTS))]
    with hf_fastgen.install(), calls_to(RowwiseRunner, "logits") as steps:
        together = generator(PROMPTS, **options, per_row=seeds)
        assert steps and together == generator(PROMPTS, **options, per_row=seeds, batch_size=1)
        cached = generator(
            [PROMPTS[2] * 3 + end for end in "ab"],
            do_sample=False,
            max_new_tokens=2,
            prefix_cache=hf_fastgen.PrefixCache("1MB"),
        )
    assert sorted(one["cached_tokens"] > 20 for (one,) in cached) == [False, True]


def test_a_list_keeps_its_bits_when_replay_fails_on_the_way():
    generator, options = generator_of(), dict(do_sample=False, max_new_tokens=12, output_logprobs="raw")
    with hf_fastgen.install():
        alone = generator(PROMPTS, **options, batch_size=1)
        results = generator(hf_fastgen.tasks.text_generation.columns._Column(PROMPTS), **options)
        with torch.overrides.BaseTorchFunctionMode(), calls_to(RowwiseRunner, "logits") as steps:
            assert list(results) == alone and steps


def test_exact_false_opens_wide_passes_and_whole_batches(either_path):
    generator = generator_of()
    model, inputs = generator.model, inputs_for(generator.model, (9, 4))
    assert "rounds differently" in paths(model, **inputs).stock[plan.DRAFTS]
    assert plan.DRAFTS in paths(model, **inputs, exact=False).fast
    with hf_fastgen.install(exact=False, replay=False), calls_to(RowwiseRunner, "logits") as steps:
        with tokens_fed(model) as fed:
            generator(PROMPTS, max_new_tokens=4, min_new_tokens=4)
        assert not steps and fed[-1] >= 4 and not store_of(model)


@pytest.mark.parametrize("option", ["replay", "fast_matmul"])
def test_without_its_means_a_wide_pass_is_closed(option):
    generator = generator_of()
    with hf_fastgen.install(**{option: False}):
        explanation = hf_fastgen.explain(generator, PROMPTS, do_sample=False)
    assert all(f"`{option}` is False" in explanation.stock[path] for path in (BATCHING, plan.DRAFTS))


@pytest.mark.checkpoint
@pytest.mark.slow
def test_a_real_model_as_it_loads():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    model, text = model.bfloat16(), "The committee met on Tuesday to weigh a plan for new ferry routes across the bay."
    options = dict(tokenizer(f"{text}\n{text}\nThe", return_tensors="pt"), max_new_tokens=24, min_new_tokens=24)
    options.update(return_dict_in_generate=True, output_logits=True)
    expected = model.generate(**options)
    assert plan.DRAFTS in paths(model, **options).fast
    with hf_fastgen.install(), replays() as served:
        assert torch.equal(torch.stack(model.generate(**options).logits), torch.stack(expected.logits))
    assert max(served) > 3
