"""Where our product has other bits than torch's, torch's own may take several lanes at once."""

import pytest
import torch
from transformers import pipeline

import hf_fastgen
from hf_fastgen.planning import plan
from hf_fastgen.runtime.kernels import vendor
from hf_fastgen.tasks.text_generation.batch_rules import BATCHING
from tests.support.compare import paths
from tests.support.forcing import early_recordings, guesses, small_products, stacking_vendor
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to
from tests.support.threads import shared, together
from tests.support.tokenizers import tokenizer_of

pytestmark = pytest.mark.usefixtures("our_order")  # for its C code
LOGITS = dict(return_dict_in_generate=True, output_logits=True, max_new_tokens=30, min_new_tokens=30)


def in_order(rows, matrix, bias, is_reversed):
    """A product that adds each row's terms one by one, in float32."""
    terms = rows.float()[:, :, None] * matrix.float()
    total = sum((terms.flip(1) if is_reversed else terms).unbind(1))
    return (total if bias is None else total + bias).to(rows.dtype)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("is_reversed", "verdict"),
    [
        (lambda rows, outputs: False, True),
        (lambda rows, outputs: rows > 1, False),
        (lambda rows, outputs: rows == 16, False),
        (lambda rows, outputs: rows > 1 and outputs > 1024, False),
    ],
)
def test_the_check_sees_another_order_at_any_width_or_size(monkeypatch, is_transposed, is_reversed, verdict):
    def multiply(rows, matrix, bias):
        return in_order(rows, matrix, bias, is_reversed(len(rows), matrix.shape[1]))

    monkeypatch.setattr(vendor, "_multiply", multiply)
    monkeypatch.setattr(vendor, "_verdicts", vendor.BoundedCache(8))
    matrix = torch.zeros(1100, 96).T if is_transposed else torch.zeros(96, 1100)
    assert vendor.keeps_row_bits(matrix.bfloat16(), has_bias=is_transposed) == verdict


@pytest.mark.parametrize("uses_onednn", [False, True])
@pytest.mark.parametrize("shape", [(576, 192), (1536, 576)], ids=str)
def test_a_verdict_holds_for_real_weights(monkeypatch, shape, uses_onednn):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", uses_onednn)
    matrix, rows = torch.randn(shape[::-1]).bfloat16().T, list(torch.randn(32, 1, shape[0]).bfloat16())
    counts = [2, 3, 7, 32] * 4
    alone = torch.cat([torch.mm(row, matrix) for row in rows])
    is_same = all(torch.equal(vendor.stacked(rows[:count], matrix, None), alone[:count]) for count in counts)
    assert is_same or not vendor.keeps_row_bits(matrix, has_bias=False)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_drafts_keep_stocks_bits(family):
    model = tiny_model(family).bfloat16()
    options = dict(inputs_for(model, (9,)), **LOGITS)
    expected = model.generate(**options)
    with small_products(), early_recordings(), stacking_vendor(), calls_to(vendor, "stacked") as products:
        explanation = paths(model, **options)
        with hf_fastgen.install(), guesses(expected.sequences, 0.8, width=6):
            output = model.generate(**options)
    assert {plan.STACKING, plan.DRAFTS} <= set(explanation.fast) and "another order" in explanation.stock[plan.MATMUL]
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))
    assert max(len(rows) for rows, *_ in products) == 6


def test_lists_and_threads_keep_stocks_bits():
    model = tiny_model("llama", vocab_size=300).bfloat16()
    generator = pipeline("text-generation", model, tokenizer=tokenizer_of("byte_level"), device="cpu")
    prompts, options = ["the cat", "a", "the dog ran to the end"], dict(do_sample=False, max_new_tokens=16)
    calls = [dict(inputs_for(model, (length,)), **LOGITS) for length in (4, 9, 6)]
    expected, alone = generator(prompts, **options), [model.generate(**call) for call in calls]
    with small_products(), early_recordings(), stacking_vendor(), hf_fastgen.install(speculate=False):
        with calls_to(vendor, "stacked") as in_list:
            assert generator(prompts, **options) == expected
        with shared(), calls_to(vendor, "stacked") as in_threads:
            outputs = together(model, calls)
    assert in_list and in_threads
    assert all(torch.equal(torch.stack(a.logits), torch.stack(b.logits)) for a, b in zip(outputs, alone, strict=True))


@pytest.mark.parametrize(("failing", "is_open"), [((48, 32), True), ((32, 48), False)], ids=str)
def test_a_shape_that_fails_runs_lane_by_lane(monkeypatch, failing, is_open):
    model = tiny_model("llama").bfloat16()
    options = dict(inputs_for(model, (9,)), **LOGITS)
    expected = model.generate(**options)
    with small_products(), early_recordings(), stacking_vendor(), calls_to(vendor, "stacked") as products:
        monkeypatch.setattr(vendor, "keeps_row_bits", lambda matrix, has_bias: matrix.shape != failing)
        assert (plan.DRAFTS in paths(model, **options).fast) == is_open
        with hf_fastgen.install(), guesses(expected.sequences, 0.8):
            assert torch.equal(torch.stack(model.generate(**options).logits), torch.stack(expected.logits))
    assert bool(products) == is_open and all(matrix.shape != failing for _, matrix, _ in products)


def test_it_is_off_on_a_device_that_has_not_run_it(monkeypatch):
    model = tiny_model("llama", vocab_size=300).bfloat16()
    generator = pipeline("text-generation", model, tokenizer=tokenizer_of("byte_level"), device="cpu")
    monkeypatch.setattr(vendor, "DEVICE_TYPES", set())
    with small_products(), stacking_vendor(), hf_fastgen.install():
        explanation = hf_fastgen.explain(generator, ["a", "b"], do_sample=False)
    assert "on this device" in explanation.stock[BATCHING] and plan.STACKING not in explanation.fast
