"""The C attention against a slow reference, and against torch's bits wherever its check claims those."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_fastgen.runtime.cache.native_attention import attend_natively
from hf_fastgen.runtime.kernels import attention, attention_checks, library, onednn
from hf_fastgen.runtime.kernels.attention_checks import ORDERS, Case, torchs_orders
from hf_fastgen.runtime.kernels.program import Settings
from tests.kernels.helpers import EXTENSION, HALF, Ops, needs_kernels, threads
from tests.support.cases import pairwise

pytestmark = [needs_kernels, pytest.mark.any_version]


@pytest.fixture(params=["best", "plainest"])
def either_instruction_set(request, monkeypatch):
    if request.param == "plainest":
        monkeypatch.setattr(attention, "library", lambda: library.load(EXTENSION, library.INSTRUCTION_SETS[::-1]))


def tensors(rows, heads, key_heads, tokens, slots, features, dtype):
    """With the strides that they have in a model: the keys and values are part of a larger pool."""
    query = torch.randn(rows, tokens, heads, features).to(dtype).transpose(1, 2)
    return query, *torch.randn(2, rows, key_heads, slots + 3, features).to(dtype)[..., :slots, :]


def slowly(query, keys, values, added, scale):
    keys, values = (part.double().repeat_interleave(len(query[0]) // len(part[0]), 1) for part in (keys, values))
    weights = (query.double() @ keys.mT * scale + added).softmax(-1).nan_to_num()
    return (weights @ values).transpose(1, 2)


@pairwise
@pytest.mark.parametrize("dtype", [torch.float32, *HALF], ids=str)
@pytest.mark.parametrize(("heads", "key_heads", "features"), [(4, 4, 8), (9, 3, 64), (4, 1, 256), (2, 1, 72)])
@pytest.mark.parametrize(("tokens", "slots"), [(1, 1), (1, 513), (5, 64), (70, 70), (3, 1100)])
@pytest.mark.parametrize("kind", ["plain", "causal", "boolean", "additive", "bias", "bias and boolean"])
def test_it_agrees_with_a_slow_reference(
    either_instruction_set, dtype, heads, key_heads, features, tokens, slots, kind
):
    query, keys, values = tensors(2, heads, key_heads, tokens, slots, features, dtype)
    sees = torch.rand(2, 1, tokens, slots) < 0.7
    sees[..., 0] |= "bias" in kind  # stock hides slots from a biased query with a finite number
    mask = {"boolean": sees, "bias and boolean": sees, "additive": torch.randn(2, 1, 1, slots).to(dtype)}.get(kind)
    bias = torch.randn(tokens, slots, heads).to(dtype).permute(2, 0, 1)[None] if "bias" in kind else None
    hides = torch.ones(tokens, slots, dtype=torch.bool).triu(1) if kind == "causal" else ~sees & (mask is sees)
    added = torch.where(hides, -torch.inf, 0) + (mask if kind == "additive" else 0 if bias is None else bias)

    settings = Settings(key_heads=key_heads, is_causal=kind == "causal", scale=0.7 / features**0.5)
    output, _ = attend_natively(settings, query, keys, values, mask, bias)
    expected = slowly(query, keys, values, added, settings.scale)
    assert output.dtype == dtype and output.is_contiguous()
    torch.testing.assert_close(output.double(), expected, atol=2e-6, rtol=max(torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize("order", [(0, 0), *ORDERS], ids=str)
def test_a_query_has_the_same_bits_in_any_company_and_on_any_threads(order):
    query, keys, values = tensors(3, 4, 2, 30, 600, 64, torch.bfloat16)
    settings = Settings(order, 2, scale=0.125)
    with threads(3):
        together, _ = attend_natively(settings, query, keys, values, None, None)
    with threads(1):
        alone, _ = attend_natively(settings, query[1:2, :, 7:8], keys[1:2], values[1:2], None, None)
    assert torch.equal(alone, together[1:2, 7:8])


def test_nan_reaches_only_the_rows_that_have_it():
    query, keys, values = tensors(2, 2, 2, 1, 600, 64, torch.float32)
    keys[0, 0, 3, 0] = torch.nan
    output, _ = attend_natively(Settings(key_heads=2), query, keys, values, None, None)
    assert output.isnan().all(-1).flatten().tolist() == [True, False, False, False]


def test_a_mask_that_is_too_short_is_refused():
    query, keys, values = tensors(1, 2, 2, 1, 40, 8, torch.float32)
    with pytest.raises(RuntimeError, match="must match"):
        attend_natively(Settings(key_heads=2), query, keys, values, torch.zeros(1, 1, 1, 39), None)


def _has_torchs_bits(case, orders, slots):
    query, keys, values = tensors(1, 3 * case.group, 3, case.tokens, slots, case.features, case.dtype)
    if slots > 1:  # every second feature cancels, so that its order shows
        values[:, :, slots // 2 : slots // 2 * 2, ::2] = -values[:, :, : slots // 2, ::2]
        keys[:, :, slots // 2 : slots // 2 * 2] = keys[:, :, : slots // 2]
    mask = case.mask_dtype and (torch.rand(1, 1, case.tokens, slots) < 0.8) | (torch.arange(slots) == 0)
    module = SimpleNamespace(num_key_value_groups=case.group, is_causal=case.is_causal)
    expected, _ = sdpa_attention_forward(
        module, query, keys.contiguous(), values.contiguous(), mask, scaling=case.scale
    )
    ours, _ = attend_natively(Settings(orders, 3, case.is_causal, case.scale), query, keys, values, mask, None)
    return torch.equal(ours, expected)


@pairwise
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize(("group", "features"), [(3, 64), (2, 128), (1, 80)])
@pytest.mark.parametrize("mask_dtype", [None, torch.bool], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_the_verdict_holds_at_other_lengths(dtype, group, features, mask_dtype, count):
    case, lengths = Case(dtype, group, features, features**-0.5, mask_dtype), [*range(1, 70), *range(490, 1600, 37)]
    with threads(count):
        verdict = torchs_orders(case)
        right = [orders for orders in ORDERS if all(_has_torchs_bits(case, orders, slots) for slots in lengths)]
    assert verdict is None or verdict in right


@pytest.mark.parametrize(("tokens", "slots"), [(64, 64), (193, 193), (200, 200), (450, 450), (40, 700), (1030, 1030)])
def test_the_verdict_on_a_prompt_holds_on_other_values(tokens, slots):
    case = Case(torch.bfloat16, 2, 64, 0.125, None if tokens == slots else torch.bool, False, tokens, slots)
    case = case._replace(is_causal=tokens == slots)
    verdict = torchs_orders(case)
    assert verdict is None or _has_torchs_bits(case, verdict, slots)


@pytest.mark.skipif(onednn.cpu_make() != "AMD" or torch.__version__ < "2.13", reason="MKL's orders differ elsewhere")
def test_it_knows_the_orders_of_amds_cpus():
    step = Case(torch.bfloat16, 3, 64, 0.125)
    assert torchs_orders(step) and torchs_orders(step._replace(tokens=600, slots=600, is_causal=True))


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("torchs", ORDERS, ids=str)
def test_the_check_tells_all_orders_apart(monkeypatch, dtype, torchs):
    def in_that_order(module, query, keys, values, attention_mask, scaling):
        return attend_natively(Settings(torchs, len(keys[0]), False, scaling), query, keys, values, None, None)

    case = Case(dtype, 2, 64, 0.125)
    monkeypatch.setattr(attention_checks, "sdpa_attention_forward", in_that_order)
    assert torchs_orders(case) == torchs
    others = [orders for orders in itertools.product(*map(set, zip(*ORDERS, strict=True))) if orders != torchs]
    for length in 47, 1035:
        others = attention_checks._matching(others, case, length) if others else []
    assert not others


def test_a_check_is_invisible():
    state = torch.get_rng_state()
    with Ops() as ops:
        torchs_orders(Case(torch.bfloat16, 1, 8, 0.5))
    assert len(attention_checks._verdicts) == 1 and not ops.calls and torch.equal(torch.get_rng_state(), state)
