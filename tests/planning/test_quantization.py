"""Quantized weights take the fast paths with stock's answers. Quantized activations take none."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import transformers

import hf_fastgen
from hf_fastgen.planning import plan
from hf_fastgen.planning.reasons import replay
from hf_fastgen.planning.report import observe
from hf_fastgen.runtime.kernels import product
from hf_fastgen.utils.quantized import stored_tensors
from tests.fill_mask.test_pipeline import TEXTS, assert_same, pipelines
from tests.kernels.helpers import needs_kernels
from tests.replay.common import STEPS, logits_of, replayed
from tests.support import quantized as schemes
from tests.support.cases import slow
from tests.support.compare import EOS_IDS, assert_close, fast, paths
from tests.support.forcing import cheap_passes, early_recordings, guesses, small_products
from tests.support.models import inputs_for, left_padded, random_ids, tiny_model
from tests.support.quantized import SIZES, WEIGHT_ONLY, WITH_ACTIVATIONS, quantized, shared, with_lora
from tests.support.spies import calls_to, replays, rows_fed

ONE_OF_EACH = ["torchao int8", "bitsandbytes nf4", "optimum-quanto int4", "HQQ 4", "compressed-tensors W4A16"]
EACH_SCHEME = [*ONE_OF_EACH, *slow(*(scheme for scheme in WEIGHT_ONLY if scheme not in ONE_OF_EACH))]
HEADER = random_ids(40, 0)
FEW_SHOT = left_padded([HEADER + random_ids(length, length) for length in (3, 9, 5, 2, 9)])


def tokens_fed(model, **options):
    with observe((reports := []).append):
        output = fast(model, **options)
    return output, reports[-1].tokens_fed


def assert_stocks_bits(model, **options):
    """Of one row, with default settings, on every path that a real model would take."""
    options |= inputs_for(model, (6,))
    expected, sequences = logits_of(model, **options), model.generate(**options, **STEPS)
    with hf_fastgen.install(), small_products(), early_recordings(), guesses(sequences, 0.8), replays() as served:
        assert torch.equal(logits_of(model, **options), expected)
    assert served


@pytest.mark.parametrize("scheme", EACH_SCHEME)
def test_it_is_fed_as_few_tokens_as_the_plain_model(scheme):
    model, options = quantized(scheme), dict(FEW_SHOT, **STEPS, speculate=False)
    _, plain = tokens_fed(tiny_model("llama", **SIZES), **options)
    calls = [tokens_fed(model, **options) for _ in range(2)]  # compressed-tensors changes the model in the first
    expected = model.generate(**FEW_SHOT, **STEPS)
    for output, fed in calls:
        assert torch.equal(output, expected) and fed == plain < expected.numel() / 2


@pytest.mark.parametrize("scheme", EACH_SCHEME)
def test_one_row_in_half_precision_replays_with_stocks_bits(scheme):
    assert_stocks_bits(shared(scheme, torch.bfloat16))


@pytest.mark.parametrize("is_inference", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scheme", EACH_SCHEME)
def test_a_batch_replays(scheme, is_inference):
    if is_inference and scheme == "optimum-quanto int4":
        pytest.skip("it fails in stock")
    model = shared(scheme)
    model(**inputs_for(model))
    with torch.inference_mode(is_inference):
        served, reason = replayed(model, **inputs_for(model), speculate=False)
    assert served and reason is None


@pytest.mark.parametrize("beams", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scheme", ONE_OF_EACH)
def test_lora_on_top(scheme, beams):
    model = with_lora(quantized(scheme))
    options = dict(FEW_SHOT, eos_token_id=EOS_IDS, max_new_tokens=10, num_beams=beams)
    with early_recordings(), replays() as served, rows_fed(model) as rows:
        output, fed = tokens_fed(model, **options)
    assert torch.equal(output, model.generate(**options))
    assert served and fed < beams * FEW_SHOT["input_ids"].numel() and (beams > 1 or rows[-1] < 5)
    with model.disable_adapter():
        assert not torch.equal(output, model.generate(**options))


@pytest.mark.parametrize("scheme", [*ONE_OF_EACH, None])
def test_lora_in_float32_on_a_half_model_keeps_stocks_bits(scheme):
    model = with_lora(quantized(scheme, torch.bfloat16) if scheme else tiny_model("llama", **SIZES).bfloat16())
    with calls_to(product, "linear") as products:
        assert_stocks_bits(model)
    assert torch.float32 not in [weight.dtype for _, weight, *_ in products]


def test_bitsandbytes_may_compute_in_half_precision_in_a_float32_model():
    load = schemes.bitsandbytes(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    model = load(tiny_model("llama", **SIZES))
    assert_stocks_bits(model)
    assert "half precision" in paths(model, **inputs_for(model, (6,))).stock[plan.DRAFTS]


@needs_kernels
@pytest.mark.parametrize("scheme", ONE_OF_EACH[:4])
def test_our_product_takes_no_quantized_weight(scheme):
    model, inputs = shared(scheme), torch.ones(1, 128)
    with small_products(), calls_to(product, "linear") as products:
        fast(model, **inputs_for(model), max_new_tokens=3)
    assert {id(weight) for _, weight, *_ in products} == {id(model.lm_head.weight)}
    for weight in model.model.layers[0].mlp.up_proj.parameters():
        assert not product.can_multiply(inputs, weight, None, False)


@pytest.mark.parametrize("scheme", ONE_OF_EACH[:4])
def test_drafts_in_half_precision_need_permission(scheme):
    model = shared(scheme, torch.bfloat16)
    options = dict(inputs_for(model, (6,)), max_new_tokens=9)
    assert plan.DRAFTS in paths(model, **options, exact=False).fast
    reason = paths(model, **options).stock[plan.DRAFTS]
    assert scheme.split()[0] in reason or "our" in reason  # without the C extension, that comes first


def scales_of(layer):
    weight = getattr(layer, "weight", None)
    owners = {"scale": weight, "_scale": weight, "absmax": getattr(weight, "quant_state", None)}
    return next(((vars(one), name) for name, one in owners.items() if hasattr(one, name)), None) or (
        layer.meta,
        "scale",
    )


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("scheme", ["torchao int8", "bitsandbytes fp4", "optimum-quanto int8", "HQQ 4"])
def test_recordings_and_the_prefix_cache_follow_a_weights_scales(scheme, in_place):
    model = quantized(scheme)
    inputs = left_padded([HEADER])
    with hf_fastgen.install(prefix_cache="1MB", speculate=False), early_recordings(), cheap_passes():
        before = logits_of(model, **inputs)
        assert tokens_fed(model, **inputs, max_new_tokens=1)[1] == 1
        owner, name = scales_of(model.model.layers[0].self_attn.v_proj)
        old = owner[name]
        owner[name] = old.mul_(2) if in_place else old * 2
        with replays() as served:
            after = logits_of(model, **inputs)
    assert_close(after, logits_of(model, **inputs))
    assert served and not torch.allclose(before, after, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["torchao int4 with embeddings", "bitsandbytes nf4", "HQQ 4"])
def test_a_recording_keeps_no_weight_alive(scheme):
    model = quantized(scheme)
    assert replayed(model, **inputs_for(model), speculate=False)[0]
    weights = [weakref.ref(one) for layer in model.modules() for one in (*layer.parameters(), *stored_tensors(layer))]
    del model
    gc.collect()
    assert not any(weight() is not None for weight in weights)


@pytest.mark.parametrize("scheme", WITH_ACTIVATIONS)
def test_quantized_activations_keep_stocks_passes(scheme):
    model, options = quantized(scheme), dict(FEW_SHOT, max_new_tokens=4, min_new_tokens=4)
    expected = logits_of(model, **options)
    with hf_fastgen.install(), small_products():
        assert torch.equal(logits_of(model, **options), expected)
    closed = paths(model, **options).stock
    for path in (plan.DROPPING, plan.PREFIX_ONCE, plan.REPLAY, plan.MATMUL):
        assert f"quantizes activations with {scheme.split()[0]}" in closed[path]


def test_every_parameter_is_looked_at():
    """Experts have no `weight`."""
    library, model = pytest.importorskip("torchao.quantization"), tiny_model("llama", **SIZES)
    layer = torch.nn.Linear(8, 8)
    library.quantize_(layer, library.Int8DynamicActivationInt8WeightConfig())
    model.model.norm.register_parameter("gate_up_proj", layer.weight)
    assert "activations with torchao" in paths(model, **FEW_SHOT).stock[plan.DROPPING]


def test_a_librarys_other_layers_are_not_known():
    library, model = pytest.importorskip("bitsandbytes"), tiny_model("llama", **SIZES)
    model.model.embed_tokens = library.nn.StableEmbedding(48, 128).eval()
    assert "StableEmbedding of bitsandbytes" in paths(model, **FEW_SHOT).stock[plan.DROPPING]


@pytest.mark.parametrize("scheme", ONE_OF_EACH)
def test_a_patched_layer_is_not_known(scheme):
    model = shared(scheme)
    layer = model.model.layers[0].mlp.up_proj
    forward = type(layer).forward
    with mock.patch.object(type(layer), "forward", lambda self, states: forward(self, states)):
        assert "a `forward` from tests" in paths(model, **FEW_SHOT).stock[plan.DROPPING]


@pytest.mark.parametrize(
    ("method", "path", "reason"),
    [
        ("forward_aten_int8", plan.DROPPING, "quantizes activations with HQQ"),
        ("forward_pytorch_backprop_compile", plan.DROPPING, "compiled by HQQ"),
        ("forward_aten_backprop", plan.REPLAY, "HQQ's ATEN backend"),
    ],
)
def test_hqqs_other_backends(method, path, reason):
    model = shared("HQQ 4")
    kind = type(model.model.layers[0].mlp.up_proj)
    with mock.patch.object(kind, "forward", getattr(kind, method)):
        assert reason in paths(model, **FEW_SHOT).stock[path]


def test_weights_that_compressed_tensors_offloads_are_not_replayed():
    model = quantized("compressed-tensors W4A16")
    model(**FEW_SHOT)
    store = model.model.layers[0].mlp.up_proj._parameters
    if isinstance(store, dict):
        pytest.skip("this version leaves the layers' parameters alone")
    store.onload_device = "meta"
    assert "compressed-tensors moves offloaded weights" in paths(model, **FEW_SHOT).stock[plan.REPLAY]


def test_kernels_on_the_default_stream_are_not_captured():
    with mock.patch.object(replay, "GRAPH_TYPES", {"cpu"}):
        assert replay.why_not_graphs(shared("optimum-quanto int8")) is None
        with pytest.raises(ValueError, match="optimum-quanto runs its kernels"):
            fast(shared("optimum-quanto int4"), **FEW_SHOT, replay="graphs")


@pytest.mark.parametrize("scheme", ONE_OF_EACH[:3])
def test_an_encoder_and_a_decoder(scheme):
    plain = tiny_model("t5", d_model=128, d_kv=32, d_ff=128, initializer_factor=1.0)
    model = WEIGHT_ONLY[scheme](plain, auto=transformers.AutoModelForSeq2SeqLM)
    options = dict(inputs_for(model), **STEPS, num_beams=2)
    with early_recordings(), replays() as served:
        assert torch.equal(fast(model, **options), model.generate(**options)) and served


def test_fill_mask():
    library, (stock, fill) = pytest.importorskip("torchao.quantization"), pipelines()
    library.quantize_(fill.model.bert, library.Int8WeightOnlyConfig())
    assert_same(fill(TEXTS), stock(TEXTS))
    assert "head at the masks" in hf_fastgen.explain(fill).fast


@pytest.mark.checkpoint
@pytest.mark.slow
def test_a_real_checkpoint_as_it_loads_through_the_pipeline():
    config = transformers.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    name, options = "HuggingFaceTB/SmolLM2-135M-Instruct", {"quantization_config": config, "dtype": "auto"}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    generator = transformers.pipeline("text-generation", model, tokenizer=name)
    prompts, options = ["The sky is blue because", "Dear Ann,"], {"max_new_tokens": 10, "do_sample": False}
    expected = generator(prompts, **options)
    with hf_fastgen.install(), replays() as served:
        assert generator(prompts, **options) == expected
    assert served
