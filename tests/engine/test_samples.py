"""A call that samples without a seed may round in any way, and so needs no permission for any path."""

import pytest
import torch
from transformers import DynamicCache, TopKLogitsWarper, pipeline

import hf_fastgen
from hf_fastgen.engine.drafts.verifier import Verifier
from hf_fastgen.engine.engine import Engine
from hf_fastgen.planning import plan
from hf_fastgen.runtime.runner.rowwise import RowwiseRunner
from hf_fastgen.tasks.text_generation.batch_rules import BATCHING
from tests.sampling.test_distribution import fits
from tests.support.assistants import free_assistants, noisy_copy
from tests.support.compare import fast, paths
from tests.support.forcing import guesses, small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to, tokens_fed
from tests.support.threads import in_thread, shared
from tests.support.tokenizers import tokenizer_of

pytestmark = pytest.mark.usefixtures("other_order")
PROMPTS = [f"the cat {'ran ' * (number % 5)}{number}" for number in range(16)]
SAMPLED = dict(do_sample=True, temperature=0.7, max_new_tokens=12, min_new_tokens=12)
RETURNED = dict(return_dict_in_generate=True)


def half_model(**overrides):
    return tiny_model("llama", **overrides).bfloat16()


def half_generator():
    return pipeline("text-generation", half_model(vocab_size=300), tokenizer=tokenizer_of("byte_level"), device="cpu")


@pytest.mark.parametrize("more", [{}, RETURNED, {"top_k": 2, "top_p": 0.5}, {"num_return_sequences": 2}], ids=str)
def test_a_sample_takes_drafts_and_shares_passes(either_path, more):
    model = half_model()
    found = paths(model, **inputs_for(model, (9,)), **SAMPLED, **more).fast
    assert {plan.ROUNDING, plan.DRAFTS, plan.SHARED_PASSES, plan.MATMUL} <= set(found)


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ({"do_sample": False, "temperature": None}, "greedy"),
        ({"top_k": 1}, "`top_k=1`"),
        ({"temperature": 0.01}, "`temperature=0.01`"),
        ({"top_p": 0.001}, "`top_p=0.001`"),
        ({"min_p": 1.0}, "`min_p=1.0`"),
        ({"seed": 0}, "`seed`"),
        ({"per_row": [{"seed": 3}]}, "`seed`"),
        ({"per_row": [{"temperature": 0}]}, "greedy"),
        ({**RETURNED, "output_scores": True}, "`output_scores`"),
        ({**RETURNED, "output_logits": True}, "`output_logits`"),
        ({**RETURNED, "output_logprobs": "raw"}, "`output_logprobs`"),
        ({**RETURNED, "top_logprobs": 2}, "`top_logprobs`"),
        ({**RETURNED, "prompt_logprobs": True}, "`prompt_logprobs`"),
        ({"logits_processor": [TopKLogitsWarper(1)]}, "processors"),
        ({"past_key_values": DynamicCache()}, "cache"),
        ({"num_beams": 2}, "beam search"),
        ({"exact": True}, "`exact` is True"),
        ({"fastgen": "processors", "fast_matmul": False}, "stock's loop"),
        ({"prefill_chunk_size": 4}, "stock's loop"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bits_are_kept_where_the_caller_could_tell(more, why):
    model = half_model()
    explanation = paths(model, **inputs_for(model, (9,)), **SAMPLED | more)
    assert why in explanation.stock[plan.ROUNDING] and plan.DRAFTS not in explanation.fast


def test_a_list_makes_no_more_passes_than_one_batch(either_path):
    generator = half_generator()
    with hf_fastgen.install(), calls_to(Engine, "run") as passes, calls_to(RowwiseRunner, "logits") as apart:
        assert len(generator(PROMPTS, **SAMPLED)) == 16
    assert len(passes) == SAMPLED["max_new_tokens"] - 1 and not apart


@pytest.mark.parametrize("entry", [{"seed": 1}, {"do_sample": False}, {"temperature": 0}], ids=str)
def test_one_entry_that_could_tell_keeps_the_list_apart(entry):
    generator, options = half_generator(), dict(SAMPLED, per_row=[None, None, entry])
    with hf_fastgen.install():
        assert BATCHING in hf_fastgen.explain(generator, PROMPTS[:3], **SAMPLED).fast
        assert BATCHING in hf_fastgen.explain(generator, PROMPTS[:3], **options).stock
        assert generator(PROMPTS[:3], **options)[2] == generator(PROMPTS[2], **SAMPLED, per_row=[entry], exact=True)


def test_sampling_threads_share_their_passes(either_path):
    model = half_model()
    calls = [dict(inputs_for(model, (5 + number,)), **SAMPLED) for number in range(8)]
    # Without our product there are no lanes, as on a GPU.
    with hf_fastgen.install(fast_matmul=False, speculate=False), shared() as groups:
        futures = [in_thread(lambda call=call: model.generate(**call | {"max_new_tokens": 60}).shape) for call in calls]
        assert all(isinstance(future.result(120), torch.Size) for future in futures)
    assert max(groups) > 1


def test_a_sample_takes_an_assistant():
    model = half_model()
    with free_assistants():
        found = paths(model, **inputs_for(model, (9,)), **SAMPLED, assistant_model=noisy_copy(model, 0)).fast
    assert {"assistant_model", plan.ROUNDING} <= set(found)


def test_samples_repeat_whether_or_not_recordings_exist(either_path):
    generator, results = half_generator(), []
    with hf_fastgen.install(), calls_to(Verifier, "logits") as drafted:
        for _ in range(3):
            torch.manual_seed(1)
            options = dict(SAMPLED, max_new_tokens=40, top_k=2)
            results.append([generator(prompts, **options) for prompts in (PROMPTS, "ab ab ab ab ab")])
    assert drafted and results[0] == results[1] == results[2]


def test_drafted_samples_follow_float32():
    model = half_model(initializer_range=0.15)
    wide, inputs = half_model(initializer_range=0.15).float(), inputs_for(model, (6,))
    options = dict(inputs, do_sample=True, top_k=0, max_new_tokens=3, eos_token_id=None, pad_token_id=0)
    with small_products(), guesses(model.generate(**inputs, max_new_tokens=3), 1), tokens_fed(model) as fed:
        tokens = fast(model, **options, num_return_sequences=6000, speculate=True)
    assert max(fed) == 2 * 6000  # the second token came from a pass with a draft
    prompt = inputs["input_ids"]
    texts = torch.cat([prompt.expand(48, -1), torch.arange(48)[:, None]], 1)
    with torch.no_grad():
        logits = wide(texts).logits[:, -2:]

    def second(temperature):
        first, following = (logits / temperature).softmax(2).unbind(1)
        return first[0] @ following

    assert fits(tokens[:, 7], second(1)) and not fits(tokens[:, 7], second(0.7))
