"""Our attention claims torch's bits only in an order in which it has matched them on this machine."""

import itertools
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_fastgen.runtime.kernels import checks
from hf_fastgen.runtime.kernels.attention import Reading, as_mask, attend, packed_entries
from hf_fastgen.runtime.kernels.program import Order, Settings
from hf_fastgen.utils.bounded_cache import BoundedCache

Orders = tuple[int, int]  # of the scores' sums, and of the values'
# torch hands both sums to MKL, whose order depends on its version, the CPU, the type and the number of queries.
_OF_MANY_QUERIES: Orders = Order.IN_STRETCHES, Order.IN_STRETCHES
ORDERS: list[Orders] = [
    (Order.CHAINS_OF_4, Order.HALVES_OF_4),  # torch 2.13, for one query in bfloat16
    (Order.CHAINS_OF_4_OR_8, Order.IN_TURN),  # and for a few, or in float16
    (Order.HALVES_OF_4, Order.HALVES_OF_8),  # the same two on torch 2.16
    (Order.CHAINS_OF_4, Order.NEIGHBOURS_OF_4),
    (Order.CHAINS_OF_4, Order.CHAINS_OF_4),  # those above are for AMD's CPUs, and these for Intel's with AVX2
    (Order.CHAINS_OF_4, Order.CHAINS_OF_2),  # and with AVX-512
    _OF_MANY_QUERIES,
]
# On both sides of the edges of a group of terms, a vector, two vectors, and a block of 512 keys.
_LENGTHS = 47, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 70, 261, 511, 512, 513, 530, 1024, 1035
_TRIALS, _NEARBY = 3, 16
_verdicts: BoundedCache[Orders | None] = BoundedCache(1024)


class Case(NamedTuple):
    """All that torch picks its way through an attention by."""

    dtype: torch.dtype
    group: int  # the heads of queries for each head of keys
    features: int
    scale: float
    mask_dtype: torch.dtype | None = None
    has_bias: bool = False
    tokens: int = 1
    slots: int | None = None  # None stands for any number
    is_causal: bool = False


def torchs_orders(case: Case) -> Orders | None:
    """The orders in which our kernel gives the bits of transformers' `sdpa` function, if it has them."""

    def check() -> Orders | None:
        sample = case._replace(tokens=32, slots=400, is_causal=False)
        if case.tokens > sample.tokens and not torchs_orders(sample):
            return None  # which spares a CPU with another order the check of each long prompt
        orders = ORDERS if case.tokens < 4 else [_OF_MANY_QUERIES]
        with checks.unobserved():
            for length in _LENGTHS if case.slots is None else [case.slots]:
                orders = orders and _matching(orders, case, length)
        return orders[0] if orders else None

    return _verdicts.get((case, *checks.settings()), check)


def _matching(orders: list[Orders], case: Case, length: int) -> list[Orders]:
    """Rounding the result would hide nearly all differences. So each head of keys makes one kind of sum show."""
    generator = torch.Generator().manual_seed(length)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, generator=generator, dtype=torch.float32, device="cpu").to(case.dtype)

    query = (noise(1, _TRIALS, 1, case.features) / case.scale / case.features**0.5).repeat(1, 1, case.tokens, 1)
    keys, values = (noise(1, _TRIALS, length, case.features) for _ in range(2))
    bias = noise(1, _TRIALS, 1, length)
    # The first head's scores are nothing but rounding errors.
    one_query, its_keys, _ = checks.cancelling(1, length, case.features, case.dtype)
    query[0, 0], keys[0, 0] = one_query * 256, its_keys * 256
    # The second has equal weights, and values that cancel.
    keys[0, 1], bias[0, 1], values[0, 1] = 0, 0, _cancelling_values(length, case) * 256
    query, bias = query.repeat_interleave(case.group, 1), bias.repeat_interleave(case.group, 1)
    given, added = _masks(case, bias)
    reading = Reading(range(1), 1, range(length), mask=as_mask(added, 1, query.shape[1], case.tokens, length))

    def ours(order: Orders, dtype: torch.dtype | None = None) -> torch.Tensor:
        settings = Settings(order, _TRIALS, case.is_causal, case.scale)
        return attend(settings, query, packed_entries(keys, values), [reading], dtype)

    # The third's results lie halfway between two numbers, where the last bit of the weights' sum decides.
    keys[0, 2, -3:], bias[0, -case.group :, :, -3:], values[0, 2] = keys[0, 2, -1].clone(), 0, 0
    values[0, 2, -1] = 1
    share = ours(orders[0], torch.float32)[0, -1, -1].double()
    rest = (1 + (torch.arange(case.features, device="cpu") + 0.5) * torch.finfo(case.dtype).eps) / share
    rest *= 2 ** share.log2().floor()
    for slot in itertools.islice(reversed(range(length)), 3):
        values[0, 2, slot] = rest
        rest -= values[0, 2, slot]

    module = SimpleNamespace(num_key_value_groups=case.group, is_causal=case.is_causal)
    expected, _ = sdpa_attention_forward(module, query, keys, values, scaling=case.scale, **given)
    return [order for order in orders if torch.equal(ours(order), expected)]


def _cancelling_values(length: int, case: Case) -> torch.Tensor:
    """Each feature sums to nothing. Under a causal mask, every second one does so every few slots too."""
    values = checks.cancelling(1, case.features, length, case.dtype)[1].T
    if case.is_causal:
        nearby = checks.cancelling(1, case.features // 2, _NEARBY, case.dtype)[1].T
        values[:, 1::2] = nearby.repeat(-(-length // _NEARBY), 1)[:length]
    return values


def _masks(case: Case, bias: torch.Tensor) -> tuple[dict[str, Any], torch.Tensor | None]:
    """The keywords that lead transformers down the case's path, and what they add to the scores."""
    if case.has_bias:
        shows = case.mask_dtype == torch.bool  # True, or an addition of 0
        mask = case.mask_dtype and torch.full_like(bias, shows, dtype=case.mask_dtype)
        return {"attention_mask": mask, "position_bias": bias}, bias
    if case.mask_dtype == torch.bool:
        return {"attention_mask": torch.ones_like(bias[:, :1], dtype=torch.bool)}, None
    mask = None if case.mask_dtype is None else bias
    return {"attention_mask": mask}, mask
