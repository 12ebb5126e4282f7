import copy
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationMixin, pipeline

import hf_fastgen
from hf_fastgen.engine.drafts.assistant_runner import AssistantRunner
from hf_fastgen.engine.drafts.costs import draft_costs
from hf_fastgen.engine.drafts.ngrams import NgramIndex
from hf_fastgen.engine.drafts.proposer import Draft
from hf_fastgen.planning import plan
from hf_fastgen.planning.reasons.assistants import step_cost
from hf_fastgen.runtime.kernels import matmul, product
from hf_fastgen.runtime.runner.forward import Forward
from hf_fastgen.utils import device as device_paths
from tests.kernels.helpers import needs_kernels
from tests.support.assistants import free_assistants, noisy_copy, priced_at
from tests.support.cases import pairwise
from tests.support.compare import EOS_IDS, EVERYTHING, assert_close, assert_same_layout, fast, paths
from tests.support.device_checks import watching
from tests.support.forcing import early_recordings, small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to, tokens_fed
from tests.support.tokenizers import tokenizer_of

PATH = "assistant_model"
MODELS = [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 5}), ("bloom", {})]
LONG = dict(max_new_tokens=48, eos_token_id=None)


@pytest.fixture(autouse=True)
def no_ngrams(monkeypatch):
    """So that all gain is the assistant's."""
    monkeypatch.setattr(NgramIndex, "draft", lambda *_: Draft([], []))


@pairwise
@pytest.mark.parametrize("lengths", [(9,), (9, 3, 40, 9, 5, 2, 7, 7, 11)], ids=len)
@pytest.mark.parametrize(("family", "overrides"), MODELS, ids=str)
def test_the_tokens_are_those_without_an_assistant(device, either_path, family, overrides, lengths):
    model = tiny_model(family, device, **overrides)
    options = dict(inputs_for(model, lengths), max_new_tokens=30, min_new_tokens=10, eos_token_id=EOS_IDS, **EVERYTHING)
    expected = model.generate(**options)
    with free_assistants(), tokens_fed(model) as fed:
        output = fast(model, **options, assistant_model=noisy_copy(model, 0.03))
    assert_same_layout(output, expected)
    assert max(fed[-5:]) > 1 and len(fed) < len(expected.scores) + 4 * (len(lengths) > 1)


@pairwise
@pytest.mark.parametrize("lengths", [(9,), (9, 3, 40)], ids=len)
@pytest.mark.parametrize(("family", "overrides"), MODELS, ids=str)
def test_the_assistants_cache_follows_the_text(either_path, family, overrides, lengths):
    """A twin is wrong only where a ban overrules it, and then has to take its guesses back."""
    model = tiny_model(family, **overrides)
    twin, catch_up, checked = copy.deepcopy(model), AssistantRunner.catch_up, []

    def checking(runner, rows, texts):
        logits = catch_up(runner, rows, texts)
        for row, text, own in zip(rows, texts, logits, strict=True):
            assert_close(own, model(torch.tensor([text[runner._skipped[row] :]])).logits[0, -1].float())
        checked.append(len(rows))
        return logits

    options = dict(inputs_for(model, lengths), **LONG, suppress_tokens=list(range(10, 20)), assistant_model=twin)
    with free_assistants(), mock.patch.object(AssistantRunner, "catch_up", checking):
        fast(model, **options, per_row=[{"max_new_tokens": limit} for limit in (48, 10, 20)[: len(lengths)]])
    assert len(checked) > 2 and checked[0] == len(lengths) and checked[-1] < max(len(lengths), 2)


def test_seeds_samples_and_a_prefix_cache():
    model, cache = tiny_model("llama"), hf_fastgen.PrefixCache("1MB")
    options = dict(inputs_for(model, (30, 4)), **LONG, do_sample=True, temperature=0.1, seed=3, num_return_sequences=3)
    expected = fast(model, **options, speculate=False)
    for _ in range(2):
        with free_assistants(), tokens_fed(model) as fed:
            assert torch.equal(
                fast(model, **options, assistant_model=noisy_copy(model, 0), prefix_cache=cache), expected
            )
        assert len(fed) < 40
    assert fed[0] <= 2


@needs_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_keeps_stocks_bits(our_order, dtype):
    model = tiny_model("llama").to(dtype)
    options = dict(inputs_for(model, (9,)), **LONG, **EVERYTHING)
    expected = model.generate(**options)
    with small_products(), early_recordings(), free_assistants(), tokens_fed(model) as fed:
        output = fast(model, **options, assistant_model=noisy_copy(model, 0.02))
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits)) and len(fed) < 36


def test_where_drafts_would_round_differently():
    model = tiny_model("llama").bfloat16()
    one, two = (dict(inputs_for(model, lengths), **LONG, replay=False) for lengths in ((9,), (9, 4)))
    assistant = noisy_copy(model, 0)
    with free_assistants():
        assert "half precision" in paths(model, **one, assistant_model=assistant).stock[plan.LOOP]
        assert PATH in paths(model, **two, assistant_model=assistant, exact=False).fast
        for options in (two, {**one, "do_sample": True, "seed": 0}):  # stock cannot serve these
            with pytest.warns(UserWarning, match="`assistant_model` has no effect.*half precision"):
                assert torch.equal(fast(model, **options, assistant_model=assistant), fast(model, **options))


def test_its_steps_are_replayed_with_our_product():
    model = tiny_model("llama")
    assistant, in_lanes, replayed = noisy_copy(model, 0), Forward.in_lanes, []

    def spy(forward, *args, **kwargs):
        logits = in_lanes(forward, *args, **kwargs)
        replayed.extend([forward.is_replaying] * (forward.model is assistant))
        return logits

    spying = mock.patch.object(Forward, "in_lanes", spy)
    with free_assistants(), small_products(), spying, calls_to(product, "linear") as products:
        fast(model, **inputs_for(model, (9,)), **LONG, assistant_model=assistant)
    assert sum(replayed) > len(replayed) / 2
    assert product.library() is None or any(weight is assistant.lm_head.weight for _, weight, *_ in products)


def _cost(model, assistant, share, options):
    """By the tables that drafts go by, in the model's steps."""
    with hf_fastgen.install(), priced_at(share), matmul.products(model, None, False):
        cost_of = draft_costs(model, model.device, False)
        with calls_to(Forward, "in_lanes") as steps, calls_to(Forward, "prefill") as others:
            model.generate(**options, assistant_model=assistant, prefix_cache=hf_fastgen.PrefixCache("1MB"))
    others += [(forward, inputs) for forward, (inputs,), *_ in steps]
    passes = [(forward.model, inputs.tokens) for forward, inputs in others]
    return sum(cost_of(tokens) * (1 if owner is model else share) for owner, tokens in passes)


@pairwise
@pytest.mark.parametrize("share", [0.05, 0.3])
@pytest.mark.parametrize(
    ("lengths", "tokens"), [((9,), 4), ((9,), 80), ((400,), 12), ((9, 30, 4, 8, 5, 6), 40)], ids=str
)
def test_a_poor_assistant_costs_under_five_percent(either_path, share, lengths, tokens):
    model = tiny_model("llama")
    options = dict(inputs_for(model, lengths), max_new_tokens=tokens, eos_token_id=None)
    alone = _cost(model, None, share, options)
    assert all(_cost(model, noisy_copy(model, noise), share, options) < 1.05 * alone for noise in (0.15, 2))


@pytest.mark.slow
@pytest.mark.parametrize(("lengths", "most"), [((9,), 0.5), ((9, 30, 4, 8, 5, 6), 0.85)], ids=str)
def test_a_good_assistant_gains_at_its_true_price(lengths, most):
    model = tiny_model("llama")
    options = dict(inputs_for(model, lengths), max_new_tokens=120, eos_token_id=None)
    assert _cost(model, noisy_copy(model, 0), 0.05, options) < most * _cost(model, None, 0.05, options)


def test_it_starts_on_the_end_of_a_long_text_and_keeps_within_its_positions():
    model, short = tiny_model("llama"), tiny_model("gpt2", n_positions=24)
    options = dict(inputs_for(model, (200,)), **LONG)
    with priced_at(0.1), calls_to(AssistantRunner, "start") as starts:
        fast(model, **options, assistant_model=noisy_copy(model, 0))
    assert starts[0][-1] == 32
    with free_assistants(), calls_to(AssistantRunner, "start") as starts:
        assert torch.equal(fast(model, **options, assistant_model=short), model.generate(**options))
    assert len(starts) > 1


def test_num_assistant_tokens_is_the_longest_draft():
    model = tiny_model("llama")
    with free_assistants(), tokens_fed(model) as fed:
        fast(model, **inputs_for(model, (9,)), **LONG, assistant_model=noisy_copy(model, 0), num_assistant_tokens=3)
    assert max(fed[1:]) == 4


@pytest.mark.slow
def test_an_accelerator_is_read_once_a_draft(monkeypatch):
    monkeypatch.setattr(device_paths, "HOST_TYPES", set())
    model = tiny_model("llama")
    options = dict(inputs_for(model, (9, 4)), **LONG, assistant_model=noisy_copy(model, 0))
    with free_assistants(), tokens_fed(model) as fed, watching("cpu") as watch:
        fast(model, **options)
    assert len(fed) < 20 and watch.reads.count("tolist") <= 2 * len(fed) + 2


def test_a_costly_assistant_never_runs():
    model, large = tiny_model("llama"), tiny_model("llama", num_hidden_layers=12)
    options = dict(inputs_for(model, (9, 4)), **LONG)
    assert 0.15 < step_cost(model, large) < 0.2 and PATH in paths(large, **options, assistant_model=model).fast
    assert "cannot repay" in paths(model, **options, assistant_model=large).stock[PATH]
    with tokens_fed(large) as fed:
        assert torch.equal(fast(model, **options, assistant_model=large), model.generate(**options)) and not fed


def _hooked(family):
    model = tiny_model(family)
    model.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make_model", "make_assistant", "options", "reason"),
    [
        (lambda: tiny_model("llama"), lambda: _hooked("gpt2"), {}, "in the assistant, .* has a forward hook"),
        (lambda: _hooked("llama"), lambda: tiny_model("gpt2"), {}, "has a forward hook"),
        (lambda: tiny_model("bart"), lambda: tiny_model("bart"), {}, "has an encoder"),
        (lambda: tiny_model("llama"), lambda: tiny_model("gpt2"), {"prompt_lookup_num_tokens": 2}, "assisted"),
        (lambda: tiny_model("llama"), lambda: tiny_model("gpt2"), {"prefill_chunk_size": 8}, "prefill_chunk_size"),
    ],
    ids=["unknown assistant", "unknown model", "encoder", "prompt lookup", "chunks"],
)
def test_what_we_cannot_serve_is_stocks(make_model, make_assistant, options, reason):
    model = make_model()
    options = dict(inputs_for(model, (6,)), **options, max_new_tokens=8, assistant_model=make_assistant())
    expected = model.generate(**options)
    with hf_fastgen.install(), calls_to(GenerationMixin, "_get_candidate_generator") as stocks:
        assert torch.equal(model.generate(**options), expected) and stocks
        with pytest.raises(ValueError, match=f"Cannot use `seed`.*{reason}"):
            model.generate(**options, seed=1)
    assert "assisted" in paths(model, **options).stock[plan.LOOP]


def test_another_tokenizer_is_stocks():
    tokenizer, other = tokenizer_of("byte_level"), tokenizer_of("byte_fallback")
    model, assistant = (tiny_model("llama", vocab_size=len(one)) for one in (tokenizer, other))
    options = dict(inputs_for(model, (6,)), max_new_tokens=4, assistant_model=assistant)
    assert "another tokenizer" in paths(model, **options, tokenizer=tokenizer, assistant_tokenizer=other).stock[PATH]
    with hf_fastgen.install(), pytest.raises(ValueError, match="different tokenizers"):
        model.generate(**options)


def resized_twin(model, size):
    """Its further rows have the highest logits for about half of all texts."""
    twin, shared = copy.deepcopy(model), model.config.vocab_size
    twin.resize_token_embeddings(size, mean_resizing=False)
    twin.lm_head.weight.data[shared:] = 9 * model.lm_head.weight.data[0]
    return twin


@pairwise
@pytest.mark.parametrize("lengths", [(9,), (9, 3, 40)], ids=len)
@pytest.mark.parametrize("size", [45, 64])
def test_the_assistants_embedding_may_be_padded_to_another_size(either_path, size, lengths):
    model = tiny_model("llama")
    options = dict(inputs_for(model, lengths), **LONG, sequence_bias=[[[47], 2.0]])
    options["input_ids"][:, -2] = 47
    expected = model.generate(**options)
    with free_assistants(), tokens_fed(model) as fed, calls_to(AssistantRunner, "catch_up") as drafts:
        assert torch.equal(fast(model, **options, assistant_model=resized_twin(model, size)), expected)
    assert 47 in expected[:, -48:] and drafts
    assert len(fed) < 48 or (size < 48 and len(lengths) > 1)  # there, some row often needs a token that it lacks


def test_a_padded_assistant_serves_a_pipelines_list():
    tokenizer, prompts = tokenizer_of("byte_level"), ["the cat", "a", "stop the dog"]
    model, options = tiny_model("llama", vocab_size=len(tokenizer)), dict(max_new_tokens=12, do_sample=False)
    expected = pipeline("text-generation", model, tokenizer=tokenizer)(prompts, **options)
    assistant = dict(assistant_model=resized_twin(model, 301), assistant_tokenizer=tokenizer_of("byte_level"))
    with hf_fastgen.install(), free_assistants(), calls_to(AssistantRunner, "start") as starts:
        assert pipeline("text-generation", model, tokenizer=tokenizer, **assistant)(prompts, **options) == expected
    assert len(starts[0][1]) == len(prompts)


def test_a_padded_assistant_that_would_round_differently_is_not_left_to_stock():
    model = tiny_model("llama").bfloat16()
    options, assistant = dict(inputs_for(model, (9,)), max_new_tokens=6), resized_twin(model, 64)
    with free_assistants(), pytest.warns(UserWarning, match="`assistant_model` has no effect.*half precision"):
        output = fast(model, **options, assistant_model=assistant, replay=False)
    assert torch.equal(output, model.generate(**options))


def test_another_size_with_other_special_tokens_is_another_tokenizer():
    model, assistant = tiny_model("llama"), tiny_model("llama", vocab_size=64, bos_token_id=5, eos_token_id=6)
    with hf_fastgen.install(), pytest.raises(ValueError, match="different tokenizers"):
        model.generate(**inputs_for(model, (6,)), max_new_tokens=4, assistant_model=assistant)


def test_beams_run_without_it():
    model = tiny_model("llama")
    options = dict(inputs_for(model, (6, 3)), max_new_tokens=6, num_beams=2)
    assert torch.equal(fast(model, **options, assistant_model=tiny_model("gpt2")), model.generate(**options))


def test_a_pipeline_and_a_stream_with_a_grammar():
    tokenizer, prompts = tokenizer_of("byte_level"), ["the cat", "a", "stop the dog", "banana", "Q:"]
    model = tiny_model("llama", vocab_size=len(tokenizer))
    options = dict(max_new_tokens=24, do_sample=False, regex=r"id=[^\n]{60}", return_full_text=False)
    with hf_fastgen.install(), free_assistants():
        expected = pipeline("text-generation", model, tokenizer=tokenizer)(prompts, **options)
        generator = pipeline("text-generation", model, tokenizer=tokenizer, assistant_model=noisy_copy(model, 0))
        with calls_to(AssistantRunner, "start") as starts:
            assert generator(prompts, **options) == expected
            streamed = "".join(text for _, text in hf_fastgen.stream(generator, prompts[0], **options))
        assert PATH in hf_fastgen.explain(generator, prompts, **options).fast
    assert streamed == expected[0][0]["generated_text"] and (len(starts[0][1]), len(starts[-1][1])) == (5, 1)


@pytest.mark.slow
@pytest.mark.checkpoint
def test_distilgpt2_is_too_costly_for_gpt2_though_its_guesses_are_good():
    names = "openai-community/gpt2", "distilbert/distilgpt2"
    model, assistant = map(AutoModelForCausalLM.from_pretrained, names)
    inputs = AutoTokenizer.from_pretrained(names[0])("The committee met on Tuesday to", return_tensors="pt")
    options = dict(inputs, max_new_tokens=24, pad_token_id=0)
    assert "about 64%" in paths(model, **options, assistant_model=assistant).stock[PATH]
    with free_assistants(), tokens_fed(model) as fed:
        output = fast(model, **options, assistant_model=assistant)
    assert torch.equal(output, model.generate(**options)) and len(fed) <= 16
