"""No padding is fed, and a common prefix is computed once and stored once."""

import pytest
import torch
from transformers import BartForCausalLM

from hf_fastgen.planning import plan
from hf_fastgen.runtime.cache.layers import PooledLayer
from tests.support.cases import pairwise
from tests.support.compare import EOS_IDS, EVERYTHING, assert_close, assert_same_layout, fast, paths
from tests.support.forcing import cheap_passes
from tests.support.models import inputs_for, left_padded, random_ids, tiny_model
from tests.support.spies import calls_to, tokens_fed

SEARCHES = {
    "greedy": {},
    "samples": dict(do_sample=True, top_k=1, num_return_sequences=3),
    "beams": dict(num_beams=3, num_return_sequences=2),
}


def tree():
    """One system prompt, two documents, and three questions of different lengths on each. 180 tokens are distinct."""
    system, documents = random_ids(40, 0), [[4 + place, *random_ids(29 + 20 * place, place + 1)] for place in range(2)]
    return [system + document + [4 + n, *random_ids(5 + 4 * n, 9)] for n in range(3) for document in documents]


def largest_store(stores):
    return max(call[1] * call[2] for call in stores)


@pairwise
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", {}), ("gpt2", {"attn_implementation": "eager"}), ("mistral", {"sliding_window": 16})],
    ids=str,
)
def test_a_tree_of_prompts_is_computed_once(device, either_path, family, overrides, search):
    model = tiny_model(family, device, **overrides)
    options = {**left_padded(tree(), device), **SEARCHES[search], "max_new_tokens": 40, "eos_token_id": EOS_IDS[:3]}
    expected = model.generate(**options, **EVERYTHING)
    with cheap_passes():
        with tokens_fed(model) as fed:
            fast(model, **options | {"max_new_tokens": 1})
        assert sum(fed) == 180
        assert {plan.PREFIX_ONCE, plan.UNPADDED, plan.SHARED_CACHE} <= set(paths(model, **options).fast)
        assert torch.equal(fast(model, **options), expected.sequences)
        output = fast(model, **options, **EVERYTHING)
    assert_same_layout(output, expected)
    assert_close(output.logits[0], expected.logits[0])


def test_by_default_a_common_header_is_fed_and_stored_once(device):
    model = tiny_model("llama", device)
    prompts = [random_ids(600, 0) + [4 + row, *random_ids(10 + row % 4, row)] for row in range(16)]
    options = {**left_padded(prompts, device), "max_new_tokens": 4, "min_new_tokens": 4}
    with tokens_fed(model) as fed, calls_to(PooledLayer, "set_stores") as stores:
        output = fast(model, **options)
    distinct = 600 + sum(len(prompt) - 600 for prompt in prompts)
    assert sum(fed[:-3]) <= 1.1 * distinct and largest_store(stores) < 1.3 * distinct
    assert torch.equal(output, model.generate(**options))


def test_no_row_attends_over_the_whole_batch():
    model, work = tiny_model("llama"), []
    for rows in (16, 160):
        prompts = [random_ids(100, 0) + random_ids(20, row + 1) for row in range(rows)]
        with (
            calls_to(torch.nn.functional, "scaled_dot_product_attention") as calls,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr("hf_fastgen.planning.call.foreign_code", lambda *_: None)  # the spy
            fast(model, **left_padded(prompts), max_new_tokens=8, min_new_tokens=8, speculate=False)
        work.append(sum(query.shape[:3].numel() * key.shape[2] for query, key, *_ in calls))
    assert work[1] <= 12 * work[0]


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
def test_an_encoder_is_fed_no_padding(family, beams):
    model = tiny_model(family)
    options = {**inputs_for(model, (200, 20, 100, 20, 100)), "num_beams": beams, "max_new_tokens": 6}
    with tokens_fed(model.get_encoder()) as fed:
        output = fast(model, **options)
    assert sum(fed) == 440 and torch.equal(output, model.generate(**options))


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoders_passes_are_bounded(family):
    model = tiny_model(family)
    options = {**inputs_for(model, (64,) * 40), "max_new_tokens": 3}
    with tokens_fed(model.get_encoder()) as fed:
        output = fast(model, **options, **EVERYTHING)
    expected = model.generate(**options, **EVERYTHING)
    assert max(fed) <= 1024 and sum(fed) == 40 * 64 and torch.equal(output.sequences, expected.sequences)
    assert_close(output.logits[0], expected.logits[0])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda inputs: {name: value.flip(1) for name, value in inputs.items()}, "ends in padding"),
        (
            lambda inputs: inputs | {"attention_mask": inputs["attention_mask"] * (torch.arange(90) != 80)},
            "at the left",
        ),
        (lambda inputs: inputs | {"position_ids": torch.arange(90).repeat(3, 1)}, "position_ids"),
    ],
)
def test_other_padding_keeps_stocks_answer(change, reason):
    model = tiny_model("gpt2")
    options = {**change(inputs_for(model, (90, 20, 15))), "max_new_tokens": 8}
    assert torch.equal(fast(model, **options), model.generate(**options))
    assert reason in paths(model, **options).stock[plan.UNPADDED]


def test_a_model_whose_answer_depends_on_its_padding_keeps_it():
    config = tiny_model("bart", encoder_layers=2).config
    model = BartForCausalLM(config).eval()  # it counts positions from the first column
    options = {**left_padded([random_ids(90, 0), random_ids(9, 1)]), "max_new_tokens": 8}
    assert torch.equal(fast(model, **options), model.generate(**options))
    assert plan.UNPADDED in paths(model, **options).stock


def test_a_window_holds_no_more_than_it_needs():
    model = tiny_model("mistral", sliding_window=64)
    options = dict(inputs_for(model, (300,)), **SEARCHES["samples"], max_new_tokens=20, min_new_tokens=20)
    with calls_to(PooledLayer, "set_stores") as stores:
        assert torch.equal(fast(model, **options, speculate=False), model.generate(**options))
    assert largest_store(stores[-2:]) < 3 * 63


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_roll_out_in_training_mode(dropout):
    model = tiny_model("llama", attention_dropout=dropout).train()
    inputs = {name: value.repeat_interleave(4, 0) for name, value in inputs_for(model, (30, 30)).items()}
    with tokens_fed(model) as fed:
        output = fast(model, **inputs, max_new_tokens=4)
    assert fed[0] == (240 if dropout else 60) and model.training
    assert dropout or torch.equal(output, model.generate(**inputs, max_new_tokens=4))


def test_dropout_that_a_trainer_has_set_to_zero_closes_nothing():
    model = tiny_model("gpt2").train()
    assert "training mode" in paths(model, **inputs_for(model)).stock[plan.DROPPING]
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    assert plan.DROPPING in paths(model, **inputs_for(model)).fast
    assert torch.equal(
        fast(model, **inputs_for(model), max_new_tokens=4), model.generate(**inputs_for(model), max_new_tokens=4)
    )


@pytest.mark.parametrize("family", ["gpt2", "t5", "bart", "opt", "bloom", "phi", "gpt_neox"])
def test_no_rate_of_dropout_is_missed(family):
    rates = [name for name in vars(tiny_model(family).config) if "drop" in name and "classifier" not in name]
    for name in rates:
        model = tiny_model(family, **{**dict.fromkeys(rates, 0.0), name: 0.5}).train()
        options = dict(inputs_for(model), max_new_tokens=1, **EVERYTHING)
        runs = [torch.stack(model.generate(**options).logits) for _ in range(6)]
        is_random = not all(torch.equal(runs[0], run) for run in runs)
        assert not is_random or "training mode" in paths(model, **options).stock[plan.DROPPING], name
    assert rates
