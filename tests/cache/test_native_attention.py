"""Which calls the C attention serves, and that a replay runs it with the rest of the step."""

import struct
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import hf_fastgen
from hf_fastgen.planning.plan import ATTENTION
from hf_fastgen.runtime.cache import native_attention
from hf_fastgen.runtime.kernels import attention_checks, matmul, onednn
from hf_fastgen.runtime.kernels.library import Library
from hf_fastgen.runtime.kernels.program import Code
from hf_fastgen.runtime.replay.executable import Executable
from tests.kernels.helpers import needs_kernels
from tests.replay.common import LOGITS, STEPS, logits_of, replayed
from tests.support.cases import pairwise
from tests.support.compare import assert_close, fast, paths, skip_if_masks_cannot_be_recorded
from tests.support.forcing import early_recordings, small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to

pytestmark = needs_kernels


@pytest.fixture
def native():
    """The arguments of each attention that C runs outside of a replay. The checks' are not among them."""
    with calls_to(native_attention, "attend") as calls:
        yield calls


def attentions_in(program, count):
    size = len(program) // count
    return sum(struct.unpack_from("q", program, place * size)[0] == Code.ATTEND for place in range(count))


def has_sdpa(model):
    return model.config._attn_implementation == "sdpa"  # T5 has none on transformers 4


@pairwise
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "mt5", "bart", "whisper"])
@pytest.mark.parametrize("lengths", [(9,), (9, 4, 30)], ids=["one row", "padded"])
@pytest.mark.parametrize("beams", [1, 3])
def test_float32_agrees_with_stock(native, family, lengths, beams):
    model = tiny_model(family, **({"sliding_window": 6} if family == "mistral" else {}))
    options = dict(inputs_for(model, lengths), num_beams=beams, **STEPS, **LOGITS)
    with early_recordings():
        output = fast(model, **options)
    assert bool(native) == has_sdpa(model) == (ATTENTION in paths(model, **options).fast)
    expected = model.generate(**options)
    assert torch.equal(output.sequences, expected.sequences)
    assert_close(torch.stack(output.logits), torch.stack(expected.logits))


@pytest.mark.parametrize(
    ("family", "lengths", "beams", "attentions"),
    [
        ("llama", (9,), 1, 2),
        ("llama", (9, 4), 1, 2),
        ("llama", (9,), 3, 2),
        ("gpt2", (9,), 1, 2),
        ("bart", (9, 4), 2, 4),
    ],
)
def test_a_replay_runs_each_attention_and_cache_write_in_c(native, family, lengths, beams, attentions):
    skip_if_masks_cannot_be_recorded(len(lengths) > 1)
    model = tiny_model(family)
    options = dict(inputs_for(model, lengths), num_beams=beams, speculate=False)
    with calls_to(Library, "run") as runs, calls_to(Executable, "run") as steps:
        served, _ = replayed(model, **options)
    replayed_attentions = sum(attentions_in(program, count) for _, program, count, *_ in runs) - len(native)
    assert served and replayed_attentions == attentions * len(steps)
    assert not [op for executable, *_ in steps for op in executable._tape.ops if op.writes_in_place]


def test_all_layers_of_a_plain_decoder_are_one_call():
    model = tiny_model("llama", num_hidden_layers=5, intermediate_size=64).bfloat16()
    with small_products(), calls_to(Library, "run") as runs:
        assert replayed(model, **inputs_for(model, (9,)), speculate=False, exact=False)[0]
    _, program, count, *_ = runs[-1]  # which ends with the logits
    assert attentions_in(program, count) == 5


def test_joined_calls_attend_in_one_instruction():
    model = tiny_model("llama", vocab_size=300)
    calls = [dict(inputs_for(model, (length,)), max_new_tokens=80, min_new_tokens=80) for length in (3, 9, 20)]
    expected = [model.generate(**one).tolist() for one in calls]
    hf_fastgen.install(speculate=False)
    with early_recordings(), calls_to(Library, "run") as runs, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda one: model.generate(**one).tolist(), calls)) == expected
    assert max(struct.unpack_from("q", run[5])[0] for run in runs if len(run) > 5 and run[5]) > 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_one_greedy_row_has_stocks_bits_whatever_the_verdict(native, family, dtype):
    model = tiny_model(family).to(dtype)
    options = inputs_for(model, (70,))
    expected = logits_of(model, **options)
    with hf_fastgen.install(), early_recordings():
        assert torch.equal(logits_of(model, **options), expected)
    has_steps = any(query.shape[2] == 1 for _, query, *_ in native)
    assert family == "t5" or has_steps == (ATTENTION in paths(model, **options, **STEPS).fast)


def test_with_other_bits_it_serves_only_the_calls_that_may_round(monkeypatch, native):
    monkeypatch.setattr(attention_checks, "torchs_orders", lambda _: None)
    model = tiny_model("llama").bfloat16()
    one, two = (dict(inputs_for(model, lengths), **STEPS) for lengths in [(9,), (9, 4)])
    assert torch.equal(fast(model, **one), model.generate(**one)) and not native
    assert "another order" in str(paths(model, **one).stock[ATTENTION])
    for options in {**one, "exact": False}, {**one, "do_sample": True}, {**one, "num_beams": 2}, two:
        native.clear()
        fast(model, **options)
        assert native and ATTENTION in paths(model, **options).fast


@pytest.mark.parametrize(("make", "is_served"), [("AMD", True), ("Intel", False), (None, False)])
def test_long_prompts_stay_with_a_quick_library(monkeypatch, native, make, is_served):
    monkeypatch.setattr(onednn, "cpu_make", lambda: make)
    model = tiny_model("llama")
    fast(model, **inputs_for(model, (40,)), max_new_tokens=1)
    assert bool(native) == is_served


@pytest.mark.parametrize(
    "change",
    [
        {"softcap": 30.0},
        {"s_aux": torch.zeros(2)},
        {"dropout": 0.1},
        {"is_causal": True},
        {"value": torch.ones(1, 2, 5, 4)},
        {"key": torch.ones(1, 2, 8, 5).mT},
        {"key": torch.ones(2, 2, 5, 8), "value": torch.ones(2, 2, 5, 8)},
        {"attention_mask": torch.ones(1, 5, dtype=torch.bool)},
    ],
    ids=lambda change: "+".join(change),
)
@torch.no_grad()
def test_what_it_does_not_know_stays_torchs(native, change):
    plain = {"query": torch.ones(1, 2, 1, 8), "key": torch.ones(1, 2, 5, 8), "value": torch.ones(1, 2, 5, 8)}
    with matmul.using(matmul.Products(False, None)), mock.patch.object(native_attention, "attention") as torchs:
        native_attention.sdpa(sdpa_attention_forward, None, **plain, dropout=0.0, softcap=None)
        native_attention.sdpa(sdpa_attention_forward, None, **plain | change)
    assert len(native) == torchs.call_count == 1


@torch.no_grad()
def test_fill_mask_keeps_torchs_attention(native):
    tensors = [torch.ones(1, 2, 5, 8)] * 3
    for spared_outputs, count in (48, 0), (None, 1):
        with matmul.using(matmul.Products(False, None, spared_outputs)):
            native_attention.sdpa(sdpa_attention_forward, None, *tensors)
        assert len(native) == count


def test_other_peoples_attention_keeps_running(monkeypatch, native):
    model = tiny_model("llama")
    options = dict(inputs_for(model, (9,)), max_new_tokens=3, min_new_tokens=3)
    with calls_to(functional, "scaled_dot_product_attention") as wrapped:
        fast(model, **options)
    modules = []

    def theirs(module, query, key, value, attention_mask, **kwargs):
        modules.append(module)
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)

    with mock.patch.dict(AttentionInterface._global_mapping, sdpa=theirs):
        fast(model, **options)
    fast(model, **options, fast_matmul=False)
    assert len(wrapped) == len(modules) == 6 and not native


@pytest.mark.slow
@pytest.mark.checkpoint
def test_a_long_chat_as_loaded_has_stocks_bits(native):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    text = " ".join(f"The year {year} had {year % 97} storms." for year in range(1900, 1990))
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :508]  # the reply crosses the edge of a block
    expected = logits_of(model, input_ids=ids)
    with hf_fastgen.install():
        assert torch.equal(logits_of(model, input_ids=ids), expected)
    assert any(query.shape[2] == 1 for _, query, *_ in native) == (ATTENTION in paths(model, input_ids=ids).fast)
