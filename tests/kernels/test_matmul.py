import threading

import pytest
import torch
from transformers.pytorch_utils import Conv1D

import hf_fastgen
from hf_fastgen.runtime.kernels import checks, matmul, onednn, product
from tests.kernels.helpers import either_layout, needs_kernels, operands
from tests.support.compare import EVERYTHING, assert_close, fast, paths
from tests.support.forcing import small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to

pytestmark = needs_kernels
needs_onednn = pytest.mark.skipif(not onednn._works(), reason="this torch has no oneDNN")


@pytest.fixture
def small(ours):
    with small_products():
        yield ours


@pytest.mark.parametrize("family", ["llama", "gpt2", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
def test_it_gives_stocks_answer_and_leaves_no_trace(small, family, beams):
    model, forwards = tiny_model(family), (torch.nn.Linear.forward, Conv1D.forward)
    options = dict(inputs_for(model, (5, 3)), num_beams=beams, max_new_tokens=6, min_new_tokens=6, **EVERYTHING)
    output, expected = fast(model, **options), model.generate(**options)
    assert torch.equal(output.sequences, expected.sequences) and "fast_matmul" in paths(model, **options).fast
    assert_close(output.logits, expected.logits)
    weights = {layer.weight.data_ptr() for layer in model.modules() if isinstance(layer, torch.nn.Linear | Conv1D)}
    assert {weight.data_ptr() for _, weight, *_ in small} == weights  # all of them, and no copy
    assert (torch.nn.Linear.forward, Conv1D.forward) == forwards


def test_it_serves_the_layers_under_peft(small):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), config).eval()
    options = dict(inputs_for(model), max_new_tokens=6)
    assert torch.equal(fast(model, **options), model.generate(**options))
    assert any(weight is model.model.model.layers[0].self_attn.q_proj.weight for _, weight, *_ in small)


def test_it_leaves_other_threads_autograd_and_autocast_alone(small):
    layer, inputs = torch.nn.Linear(8, 8), torch.randn(2, 8)
    expected = layer(inputs)
    torch.compiler.reset()  # torch 2.6 runs code eagerly that it has given up on in an earlier test
    with matmul.products(layer, None, keeps_bits=False):
        assert layer(inputs).requires_grad
        with torch.no_grad():
            thread = threading.Thread(target=torch.no_grad()(layer), args=(inputs,))
            thread.start()
            thread.join()
            with torch.autocast("cpu"):
                assert layer(inputs).dtype == torch.bfloat16
            assert_close(torch.compile(layer, backend="eager", fullgraph=True)(inputs), expected)
            assert not small
            assert_close(layer(inputs.T.contiguous().T), expected)
    assert len(small) == 1


def run_layer(rows, size, dtype, is_transposed, **allowed):
    """Runs a square layer, and compares it with a product in float64."""
    inputs, weight, bias, _ = operands(rows, size, size, dtype, is_transposed)
    layer = (Conv1D if is_transposed else torch.nn.Linear)(size, size)
    layer.weight, layer.bias = torch.nn.Parameter(weight / size**0.5), torch.nn.Parameter(bias)
    with torch.no_grad():
        expected = inputs.double() @ (layer.weight if is_transposed else layer.weight.T).double() + bias
        with matmul.products(layer, None, **allowed):
            found = layer(inputs)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4)
    torch.testing.assert_close(found, expected.to(dtype), atol=tolerance, rtol=tolerance)


@needs_onednn
@pytest.mark.parametrize(
    ("make", "rows", "size", "is_transposed", "expected"),
    [
        ("AMD", 1, 384, False, "ours"),
        ("AMD", 64, 384, True, "ours"),
        ("AMD", 128, 384, False, "ours"),
        ("AMD", 129, 384, False, "onednn"),
        ("AMD", 65, 384, True, "onednn"),
        ("AMD", 1, 64, False, "torch"),
        ("AMD", 512, 64, False, "onednn"),
        ("AMD", 0, 384, False, "torch"),
        ("Intel", 32, 384, False, "ours"),
        ("Intel", 33, 384, False, "onednn"),
        ("Intel", 17, 384, True, "torch"),
        ("Intel", 57, 384, False, "torch"),
        (None, 16, 384, False, "ours"),
        (None, 33, 384, False, "torch"),
    ],
)
def test_the_rule_in_float32(monkeypatch, ours, onednns, make, rows, size, is_transposed, expected):
    monkeypatch.setattr(onednn, "cpu_make", lambda: make)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    run_layer(rows, size, torch.float32, is_transposed, keeps_bits=False)
    assert (len(ours), len(onednns)) == (expected == "ours", expected == "onednn")


@needs_onednn
@pytest.mark.parametrize(
    ("capability", "threads", "rows", "count"),
    [("AVX2", 1, 577, 0), ("AVX2", 1, 256, 1), ("AVX2", 2, 577, 1), ("AVX512", 1, 577, 1)],
)
def test_many_rows_on_one_avx2_core_stay_with_torch(monkeypatch, onednns, capability, threads, rows, count):
    monkeypatch.setattr(onednn, "cpu_make", lambda: "AMD")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    run_layer(rows, 384, torch.float32, False, keeps_bits=False)
    assert len(onednns) == count


@needs_onednn
def test_a_spared_layer_does_not_go_to_onednn(monkeypatch, onednns):
    monkeypatch.setattr(onednn, "cpu_make", lambda: "AMD")
    for spared, count in (384, 0), (383, 1):
        run_layer(129, 384, torch.float32, False, keeps_bits=False, spared_outputs=spared)
        assert len(onednns) == count


def test_fill_mask_keeps_our_own_order():
    with calls_to(product, "_program") as programs:
        for spared in 383, None:
            run_layer(16, 384, torch.float32, False, keeps_bits=False, spared_outputs=spared)
    assert [order for _, _, order, *_ in programs] == [product.OWN_ORDER, product.IN_COLUMNS]


@either_layout
@pytest.mark.parametrize(
    ("rows", "has_instructions", "expected"),
    [(1, False, "ours"), (63, False, "ours"), (64, False, "widened"), (16, True, "ours"), (17, True, "torch")],
)
def test_the_rule_in_half_precision(monkeypatch, ours, is_transposed, rows, has_instructions, expected):
    monkeypatch.setattr(onednn, "cpu_make", lambda: None)
    monkeypatch.setattr(matmul, "has_half_instructions", lambda _: has_instructions)
    monkeypatch.setattr(product, "has_pairs", lambda: False)
    with calls_to(matmul, "_widened") as widened:
        run_layer(rows, 256, torch.bfloat16, is_transposed, keeps_bits=False)
    assert (len(ours), len(widened)) == (expected == "ours", expected == "widened")


@pytest.mark.skipif(not product.has_pairs(), reason="this CPU has no AVX-512 BF16")
@pytest.mark.parametrize(("rows", "has_tiles", "count"), [(32, False, 1), (33, False, 0), (16, True, 1), (17, True, 0)])
def test_the_rule_for_pairs(monkeypatch, ours, rows, has_tiles, count):
    monkeypatch.setattr(matmul, "_has_tiles", lambda _: has_tiles)
    run_layer(rows, 256, torch.bfloat16, False, keeps_bits=False)
    assert len(ours) == count


def test_without_onednn_torch_has_no_use_of_half_instructions(monkeypatch, ours):
    monkeypatch.setattr(matmul, "has_half_instructions", lambda _: True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    run_layer(17, 256, torch.bfloat16, False, keeps_bits=False)
    assert len(ours) == 1


@pytest.mark.parametrize("verdict", [False, True])
def test_where_bits_are_kept_the_check_decides(monkeypatch, ours, verdict):
    monkeypatch.setattr(checks, "torchs_order", lambda *_: product.OWN_ORDER if verdict else None)
    monkeypatch.setattr(matmul, "has_half_instructions", lambda _: False)
    with calls_to(matmul, "_widened") as widened:
        run_layer(256, 256, torch.bfloat16, False, keeps_bits=True)
    assert len(ours) == verdict and not widened


@needs_onednn
@pytest.mark.parametrize("keeps_bits", [False, True])
@pytest.mark.parametrize("has_instructions", [False, True])
def test_wide_passes_are_left_to_arms_bfloat16_instructions(monkeypatch, ours, has_instructions, keeps_bits):
    monkeypatch.setattr(matmul, "has_half_instructions", matmul.has_half_instructions.__wrapped__)
    monkeypatch.setattr(matmul.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(product, "has_pairs", lambda: False)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: has_instructions)
    monkeypatch.setattr(checks, "torchs_order", lambda *_: product.OWN_ORDER)
    run_layer(32, 256, torch.bfloat16, False, keeps_bits=keeps_bits)
    assert len(ours) == (not has_instructions)


@needs_onednn
@either_layout
@pytest.mark.parametrize("step", [0, 1, 2])
def test_onednn_reads_strided_inputs_and_biases(is_transposed, step):
    inputs, weight, _, _ = operands(5, 24, 40, torch.float32, is_transposed)
    inputs, bias = inputs.T.contiguous().T, torch.randn(48).as_strided((24,), (step,))
    expected = inputs @ (weight if is_transposed else weight.T) + bias
    assert_close(onednn.linear(inputs, weight, bias, is_transposed), expected)


def test_it_steps_aside(small, monkeypatch):
    model = tiny_model("llama")
    options = dict(inputs_for(model), max_new_tokens=2)
    with hf_fastgen.install(fast_matmul=False):
        model.generate(**options)
    with hf_fastgen.install():
        model.generate(**options, fastgen="processors")
    with hf_fastgen.install(fast_matmul=True):
        tiny_model("llama").double().generate(**options)
    with pytest.raises(ValueError, match="Cannot use `fast_matmul`: it serves float32"):
        fast(tiny_model("llama").double(), **options, fast_matmul=True)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *arguments: torch._C._nn.linear(*arguments))
    assert torch.equal(fast(model, **options), model.generate(**options)) and not small
    assert "another library" in str(paths(model, **options).stock["fast_matmul"])
