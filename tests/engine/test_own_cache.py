"""A `DynamicCache` that the caller keeps from turn to turn."""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

import hf_fastgen
from hf_fastgen.engine.engine import Engine
from hf_fastgen.planning import plan
from tests.support.compare import assert_close, fast, paths, skip_if_masks_cannot_be_recorded
from tests.support.forcing import early_recordings, guesses, small_products
from tests.support.models import inputs_for, random_ids, tiny_model
from tests.support.spies import calls_to, replays, tokens_fed

MODELS = [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 11})]


def chat(generate, cache, **options):
    """The loop in transformers' documentation. Gives the text, and the cache's contents after each turn."""
    text, contents = torch.zeros(1, 0, dtype=torch.long), []
    for turn, count in enumerate([14, 1, 20]):
        text = torch.cat([text, torch.tensor([random_ids(5, turn)])], 1)
        limits = dict(max_new_tokens=count, min_new_tokens=count)
        text = generate(
            input_ids=text, attention_mask=torch.ones_like(text), past_key_values=cache, **limits, **options
        )
        contents.append([(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers])
    return text, contents


@pytest.mark.parametrize(("family", "overrides"), MODELS, ids=str)
def test_a_chat_gets_replay_and_drafts(either_path, family, overrides):
    skip_if_masks_cannot_be_recorded(family == "mistral")
    model = tiny_model(family, **overrides)
    text, contents = chat(model.generate, DynamicCache(config=model.config))
    with hf_fastgen.install(speculate=False), early_recordings(), replays() as served:
        replayed = chat(model.generate, DynamicCache(config=model.config))
    with hf_fastgen.install(), early_recordings(), guesses(text, 0.8), calls_to(Engine, "run") as passes:
        drafted = chat(model.generate, DynamicCache(config=model.config))
    assert len(served) > 20 > len(passes)  # stock makes 32 after the prompts
    assert_close([replayed, drafted], [(text, contents)] * 2)


@pytest.mark.usefixtures("our_order")
@pytest.mark.parametrize(("family", "overrides"), MODELS, ids=str)
def test_in_half_precision_it_ends_with_stocks_bits(family, overrides):
    skip_if_masks_cannot_be_recorded(family == "mistral")
    model = tiny_model(family, **overrides).bfloat16()
    config = model.config if overrides else None
    text, contents = chat(model.generate, DynamicCache(config=config))
    with hf_fastgen.install(), small_products(), early_recordings(), guesses(text, 0.8), replays() as served:
        ours, our_contents = chat(model.generate, DynamicCache(config=config))
    assert torch.equal(ours, text) and max(served) > 1
    torch.testing.assert_close(our_contents, contents, atol=0, rtol=0)


def test_an_end_inside_a_draft_leaves_no_guess_behind(either_path):
    model = tiny_model("llama")
    options = dict(inputs_for(model, (7,)), max_new_tokens=20, return_dict_in_generate=True)
    text = model.generate(**options, eos_token_id=None).sequences
    for eos in text[0, 9:16].tolist():
        ours, theirs = DynamicCache(), DynamicCache()
        model.generate(**options, eos_token_id=eos, past_key_values=theirs)
        with guesses(text, 1, width=8):
            assert fast(model, **options, eos_token_id=eos, past_key_values=ours).past_key_values is ours
        assert_close([layer.keys for layer in ours.layers], [layer.keys for layer in theirs.layers])


def test_a_streamer_that_raises_leaves_stocks_cache():
    class Impatient:
        count = 0

        def put(self, value):
            self.count += 1
            if self.count == 7:
                raise KeyboardInterrupt

    model, caches = tiny_model("llama"), [DynamicCache(), DynamicCache()]
    options = dict(inputs_for(model, (7,)), max_new_tokens=20, min_new_tokens=20)
    text = model.generate(**options)
    for cache, level in zip(caches, [False, True], strict=True):
        with hf_fastgen.install(level), guesses(text, 0.7), pytest.raises(KeyboardInterrupt):
            model.generate(**options, past_key_values=cache, streamer=Impatient())
    theirs, ours = ([(layer.keys, layer.values) for layer in cache.layers] for cache in caches)
    assert list(map(type, caches[0].layers)) == list(map(type, caches[1].layers))
    assert_close(ours, theirs)


def test_a_copied_prompt_cache_serves_many_calls_and_is_not_fed_again():
    model, ids = tiny_model("llama"), torch.tensor([random_ids(40, 0)])
    with torch.no_grad():
        prompt_cache = model(ids[:, :36]).past_key_values
    expected = model.generate(ids, max_new_tokens=9)
    for _ in range(2):
        with tokens_fed(model) as fed:
            output = fast(model, input_ids=ids, max_new_tokens=9, past_key_values=copy.deepcopy(prompt_cache))
        assert torch.equal(output, expected) and fed[0] == 4


def test_other_calls_keep_the_cache_as_it_is_and_hear_of_prefix_cache():
    model, windowed = tiny_model("llama"), tiny_model("mistral", sliding_window=6)
    one, options = inputs_for(model, (7,)), dict(max_new_tokens=6, pad_token_id=0)

    @torch.no_grad()
    def pruned():
        cache = model(one["input_ids"][:, :6]).past_key_values
        cache.layers[1].keys, cache.layers[1].values = cache.layers[1].keys[:, :, 2:], cache.layers[1].values[:, :, 2:]
        return cache

    cases = {
        "different numbers": (model, one, pruned),
        "several rows": (model, inputs_for(model, (7, 4)), DynamicCache),
        "without padding": (
            model,
            {name: value[1:] for name, value in inputs_for(model, (7, 4)).items()},
            DynamicCache,
        ),
        "may read it": (model, {**one, "logits_processor": [lambda ids, scores: scores]}, DynamicCache),
        "no plain": (model, one, lambda: StaticCache(config=model.config, max_cache_len=16)),
        "usual ones": (windowed, one, DynamicCache),
    }
    for why, (own, inputs, new_cache) in cases.items():
        explanation = paths(own, **inputs, **options, past_key_values=new_cache())
        assert why in explanation.stock[plan.REPLAY] and "`prefix_cache=`" in explanation
        expected = own.generate(**inputs, **options, past_key_values=new_cache())
        assert torch.equal(fast(own, **inputs, **options, past_key_values=new_cache()), expected)
