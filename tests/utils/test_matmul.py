import threading
from unittest import mock

import pytest
import torch
from transformers.pytorch_utils import Conv1D

import hf_fastgen
from hf_fastgen.kernels import matmul
from hf_fastgen.planning import plan
from tests.support.compare import EVERYTHING, assert_close, fast, paths
from tests.support.forcing import small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to

pytestmark = pytest.mark.skipif(not matmul._has_onednn(), reason="this torch has no oneDNN")


@pytest.fixture
def products(monkeypatch):
    """Ours of both kinds, under AMD's rule and for weights of any size."""
    calls = []
    for name in "_onednn", "_blocked":
        real = getattr(matmul, name)
        monkeypatch.setattr(matmul, name, lambda *arguments, real=real: calls.append(arguments) or real(*arguments))
    with small_products():
        yield calls


@pytest.mark.parametrize("family", ["llama", "gpt2", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
def test_it_gives_stocks_answer_and_leaves_no_trace(products, family, beams):
    model, forwards = tiny_model(family), (torch.nn.Linear.forward, Conv1D.forward)
    options = dict(inputs_for(model), num_beams=beams, max_new_tokens=6, min_new_tokens=6, **EVERYTHING)
    output, expected = fast(model, **options), model.generate(**options)
    assert torch.equal(output.sequences, expected.sequences) and plan.MATMUL in paths(model, **options).fast
    assert_close(output.logits, expected.logits)
    weights = {layer.weight.data_ptr() for layer in model.modules() if isinstance(layer, torch.nn.Linear | Conv1D)}
    assert {weight.data_ptr() for _, weight, _ in products} == weights  # all of them, and no copy
    assert (torch.nn.Linear.forward, Conv1D.forward) == forwards


def test_it_serves_the_layers_under_peft(products):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        tiny_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    ).eval()
    options = dict(inputs_for(model), max_new_tokens=6)
    assert torch.equal(fast(model, **options), model.generate(**options))
    assert any(weight is model.model.model.layers[0].self_attn.q_proj.weight for _, weight, _ in products)


def test_it_leaves_other_threads_autograd_and_autocast_alone(products):
    layer, inputs = torch.nn.Linear(8, 8), torch.randn(2, 8)
    with matmul.products(layer, None):
        assert layer(inputs).requires_grad
        with torch.no_grad():
            thread = threading.Thread(target=torch.no_grad()(layer), args=(inputs,))
            thread.start()
            thread.join()
            with torch.autocast("cpu"):
                assert layer(inputs).dtype == torch.bfloat16
            assert_close(
                torch.compile(layer, backend="eager", fullgraph=True)(inputs), inputs @ layer.weight.T + layer.bias
            )
            assert not products
            assert_close(layer(inputs.T.contiguous().T), inputs @ layer.weight.T + layer.bias)
    assert len(products) == 1


@pytest.mark.parametrize(
    ("make", "rows", "is_served"),
    [("Intel", 1, False), ("Intel", 16, True), ("Intel", 512, False), ("AMD", 1, True), (None, 16, False)],
)
def test_the_rule(products, make, rows, is_served):
    layer = torch.nn.Linear(8, 8)
    for option, count in (False, 0), (None, is_served), (True, is_served or make is None):
        products.clear()
        with mock.patch.object(matmul, "cpu_make", lambda: make), matmul.products(layer, option), torch.no_grad():
            layer(torch.ones(rows, 8))
        assert len(products) == count


@pytest.mark.parametrize("kind", [torch.nn.Linear, Conv1D])
@pytest.mark.parametrize(
    ("leading", "features", "outputs", "expected"),
    [
        ((1, 1), 256, 320, "_blocked"),
        ((2, 1), 256, 320, "_blocked"),
        ((1, 2), 512, 320, "_blocked"),
        ((2,), 256, 320, "_blocked"),
        ((1, 1), 513, 321, "_onednn"),  # blocks do not divide it
        ((3, 1), 512, 320, "_onednn"),
        ((3, 1), 256, 320, None),
        ((3, 10), 256, 320, "_onednn"),
        ((1, 1), 64, 64, None),
        ((0, 1), 512, 320, None),
    ],
)
def test_each_product_on_amd_equals_torchs(monkeypatch, kind, leading, features, outputs, expected):
    monkeypatch.setattr(matmul, "cpu_make", lambda: "AMD")
    layer = kind(outputs, features) if kind is Conv1D else kind(features, outputs)
    torch.nn.init.normal_(layer.bias)
    inputs = torch.randn(*leading, 2 * features)[..., ::2]
    with torch.no_grad():
        reference = layer(inputs.contiguous())
        with matmul.products(layer, None), calls_to(matmul, "_blocked") as blocked, calls_to(matmul, "_onednn") as dnn:
            found = layer(inputs if expected else inputs.contiguous())
    torch.testing.assert_close(found, reference, atol=1e-5, rtol=1e-5)
    assert found.is_contiguous()
    assert (len(blocked), len(dnn)) == (expected == "_blocked", expected == "_onednn")


def test_it_steps_aside_unless_the_call_asks(products, monkeypatch):
    model = tiny_model("llama")
    options = dict(inputs_for(model), max_new_tokens=2)
    with hf_fastgen.install(fast_matmul=False):
        model.generate(**options)
    with hf_fastgen.install():
        model.generate(**options, fastgen="processors")
    with hf_fastgen.install(fast_matmul=True):
        tiny_model("llama").bfloat16().generate(**options)
    with pytest.raises(ValueError, match="Cannot use `fast_matmul`: it serves float32"):
        fast(tiny_model("llama").bfloat16(), **options, fast_matmul=True)
    monkeypatch.setattr(matmul, "_has_onednn", lambda: False)
    assert torch.equal(fast(model, **options), model.generate(**options)) and not products
