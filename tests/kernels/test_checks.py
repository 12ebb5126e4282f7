import pytest
import torch

from hf_fastgen.runtime.kernels import checks, library, matmul, product
from tests.kernels import reference
from tests.kernels.helpers import HALF, Ops, cancelling, either_layout, needs_kernels, operands, threads
from tests.support.compare import EVERYTHING, fast, paths
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to

pytestmark = needs_kernels
either_half = pytest.mark.parametrize("dtype", HALF, ids=str)


def in_our_order(*arguments):
    return reference.linear(*arguments, library.library().name)


def in_another_order(inputs, weight, bias, is_transposed, _order=None):
    order = torch.randperm(inputs.shape[-1], generator=torch.Generator().manual_seed(1))
    return in_our_order(inputs[..., order], weight.index_select(int(not is_transposed), order), bias, is_transposed)


@either_half
@either_layout
@pytest.mark.parametrize("features", [256, 203])
def test_it_rejects_an_order_that_ordinary_inputs_do_not_show(monkeypatch, dtype, is_transposed, features):
    cases = (operands(1, 4, features, dtype, is_transposed) for _ in range(20))
    case = next(case for case in cases if torch.equal(in_another_order(*case), product.linear(*case)))
    monkeypatch.setattr(checks, "torch_product", in_our_order)
    assert checks._matching_order(*case) == product.OWN_ORDER
    monkeypatch.setattr(checks, "torch_product", in_another_order)
    assert not checks.torchs_order(*case)


@either_half
@pytest.mark.parametrize("features", [64, 65, 203, 577])
def test_its_inputs_cancel_at_any_width(dtype, features):
    inputs, weight, _ = checks.cancelling(3, 8, features, dtype)
    assert (inputs.double() @ weight.double().T).abs().max() < 1e-9


@either_half
@either_layout
@pytest.mark.parametrize("shape", [(1, 96, 256), (1, 70, 211), (1, 192, 576), (3, 96, 256), (20, 192, 576)], ids=str)
def test_its_verdict_holds_on_other_inputs(dtype, is_transposed, shape):
    verdict = checks.torchs_order(*operands(*shape, dtype, is_transposed))
    others = [cancelling(*shape, dtype, is_transposed) for _ in range(4)]
    orders = product.orders_for(*others[0][:2], is_transposed)
    right = [
        order
        for order in orders
        if all(torch.equal(product.linear(*case, order), checks.torch_product(*case)) for case in others)
    ]
    assert verdict == (right[0] if right else None)


def test_a_verdict_is_for_one_type_shape_and_number_of_threads(monkeypatch):
    monkeypatch.setattr(checks, "torch_product", in_our_order)
    first = operands(1, 8, 64, torch.bfloat16, False)
    others = [operands(*shape, torch.bfloat16, False) for shape in [(2, 8, 64), (1, 9, 64), (1, 8, 65)]]
    others += operands(1, 8, 64, torch.float16, False), (*first[:2], None, False)
    assert checks.torchs_order(*first)
    monkeypatch.setattr(checks, "torch_product", lambda *arguments: in_our_order(*arguments) + 1)
    assert checks.torchs_order(*first)
    assert not any(checks.torchs_order(*case) for case in others)
    with threads(2):
        assert not checks.torchs_order(*first)


def test_a_check_is_invisible():
    case = operands(1, 8, 64, torch.bfloat16, False)
    state = torch.get_rng_state()
    with Ops() as ops, calls_to(checks, "linear") as products:
        checks.torchs_order(*case)
    assert products and not ops.calls and torch.equal(torch.get_rng_state(), state)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 1)


def half_call(family, dtype):
    sizes = dict(n_embd=128) if family == "gpt2" else dict(hidden_size=128, intermediate_size=192, head_dim=32)
    model = tiny_model(family, **sizes).to(dtype)
    return model, dict(inputs_for(model, [7]), max_new_tokens=4, min_new_tokens=4, **EVERYTHING)


def assert_stocks_bits(model, options):
    assert torch.equal(torch.stack(fast(model, **options).logits), torch.stack(model.generate(**options).logits))


@either_half
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_generate_has_stocks_bits_whatever_the_verdict(any_size, ours, family, dtype):
    model, options = half_call(family, dtype)
    assert_stocks_bits(model, options)
    reason = paths(model, **options).stock.get("fast_matmul")
    assert ours if reason is None else "in another order" in str(reason)


@either_half
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_after_a_rejection_generate_keeps_torchs_product(any_size, monkeypatch, ours, family, dtype):
    model, options = half_call(family, dtype)
    monkeypatch.setattr(checks, "linear", in_another_order)
    assert_stocks_bits(model, options)
    reason = str(paths(model, **options).stock["fast_matmul"])
    assert not ours and "in another order" in reason and str(dtype).removeprefix("torch.") in reason
    with pytest.raises(ValueError, match="in another order"):
        fast(model, **options, fast_matmul=True)
