"""Each prefill pass is bounded, and a split has to pay for the mask that it brings."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from hf_fastgen import PrefixCache
from hf_fastgen.planning.call import Call, CallMode
from hf_fastgen.planning.prompts import DistinctPrompts
from hf_fastgen.planning.split_costs import Costs, length_buckets
from hf_fastgen.planning.splitting import plan_prefill, prefill_for
from hf_fastgen.runtime.cache import native_attention
from tests.support.compare import EVERYTHING, assert_close, fast, skip_if_it_has_its_own_cache
from tests.support.models import left_padded, random_ids, tiny_model
from tests.support.spies import calls_to, tokens_fed


def prompts_of(lengths, shared=0):
    return [
        [*random_ids(shared, 0), 4 + row % 40, *random_ids(length - shared - 1, row + 1)]
        for row, length in enumerate(lengths)
    ]


def passes_for(model, prompts):
    """Each pass's rows, first column and width, without running it."""
    ids, mask = (tensor.numpy() for tensor in left_padded(prompts).values())
    distinct = DistinctPrompts(list(range(len(prompts))), ids, mask != 0)
    prefill = prefill_for(Call(model, {}, CallMode()), distinct, model.device, False)
    if prefill is None:  # stock's
        return [(len(prompts), 0, max(map(len, prompts)))]
    return [
        (len(nodes), max(node.start for node in nodes), max(node.end - node.start for node in nodes))
        for nodes in prefill.passes
    ]


class Masks(TorchFunctionMode):
    """The entries of each mask that `sdpa` gets."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            self.sizes.append(0 if mask is None else mask.numel())
        return func(*args, **(kwargs or {}))


def run(model, prompts, **speed):
    """Checks the answer against stock's. Returns the tokens of each prefill pass, the largest mask and the output."""
    options = {**left_padded(prompts), "max_new_tokens": 1, **EVERYTHING}
    with tokens_fed(model) as fed, Masks() as masks, calls_to(native_attention, "attend") as native:
        output = fast(model, **options, **speed)
    assert_close(output.logits[0], model.generate(**options).logits[0])
    ours = [0 if one.mask is None else one.mask.numel() for *_, readings in native for one in readings]
    return fed, max(masks.sizes + ours, default=None), output


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_equal_lengths_go_in_bounded_passes(family):
    fed, _, _ = run(tiny_model(family), prompts_of([512] * 8))
    assert max(fed) <= 1024 and sum(fed) == 8 * 512


@pytest.mark.parametrize(
    ("family", "overrides"), [("bloom", {}), ("mistral", {"sliding_window": 100})], ids=["eager", "window"]
)
def test_long_prompts_go_in_chunks_where_they_need_a_mask_anyway(family, overrides):
    fed, _, _ = run(tiny_model(family, **overrides), prompts_of([1100, 1100]))
    assert max(fed) <= 1024 and sum(fed) == 2200


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_one_unpadded_prompt_keeps_stocks_pass_and_bits(family):
    model = tiny_model(family).to(torch.bfloat16)
    options = {**left_padded(prompts_of([1100])), "max_new_tokens": 1, **EVERYTHING}
    with tokens_fed(model) as fed:
        output = fast(model, **options)
    assert fed == [1100] and torch.equal(output.logits[0], model.generate(**options).logits[0])


@pytest.mark.parametrize(("lengths", "shared"), [([1500, 1500], 40), ([1500, 1499], 0), ([500, 499], 0)], ids=str)
def test_a_small_saving_does_not_cost_the_causal_kernel(lengths, shared):
    fed, mask, _ = run(tiny_model("llama"), prompts_of(lengths, shared))
    assert sorted(fed) == sorted(lengths) and mask == 0


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_hit_is_used_where_it_pays_for_its_mask(family):
    model, cache, (prompt,) = tiny_model(family), PrefixCache("10MB"), prompts_of([1500])
    skip_if_it_has_its_own_cache(family)
    run(model, [prompt[:40]], prefix_cache=cache)
    fed, mask, output = run(model, [prompt[:1400]], prefix_cache=cache)
    assert (fed, mask, output.cached_tokens.tolist()) == ([1400], 0, [0])
    fed, _, output = run(model, [prompt], prefix_cache=cache)
    assert (fed, output.cached_tokens.tolist()) == ([100], [1400])


def test_a_row_with_a_short_past_does_not_attend_as_far_as_one_with_a_long_past():
    model, cache = tiny_model("llama"), PrefixCache("10MB")
    pasts = prompts_of([1500, 100, 100, 100])
    run(model, pasts, prefix_cache=cache)
    fed, _, _ = run(model, [past + random_ids(20, 0) for past in pasts], prefix_cache=cache)
    assert sorted(fed) == [20, 60]


@pytest.mark.parametrize("lengths", [[16_000, 16_000], [16_000, 15_990]], ids=str)
def test_prompts_of_16000_tokens_that_share_40_stay_whole(either_path, lengths):
    passes = passes_for(tiny_model("llama"), prompts_of(lengths, shared=40))
    assert {start for _, start, _ in passes} == {0}
    assert sum(rows * width for rows, _, width in passes) == sum(lengths)


def test_what_follows_a_long_prefix_goes_under_bounded_masks():
    (rows, start, width), *rest = passes_for(tiny_model("llama"), prompts_of([32_000] * 8, shared=30_000))
    assert (rows, start, width) == (1, 0, 30_000) and sum(rows * width for rows, _, width in rest) == 8 * 2000
    assert max(rows * width * (start + width) for rows, start, width in rest) <= 2**24


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12).map(tuple), min_size=1, max_size=9, unique=True),
    st.builds(
        Costs,
        per_pass=st.integers(1, 6),
        most_tokens=st.sampled_from([5, 20]),
        per_score=st.sampled_from([0, 0.3]),
        has_causal_kernel=st.booleans(),
    ),
    st.booleans(),
)
def test_passes_are_bounded_and_cover_each_prompt_in_order(prompts, costs, is_recurrent):
    prefill, done = plan_prefill(list(map(np.array, prompts)), [], costs, is_recurrent), [0] * len(prompts)
    for node in itertools.chain(*prefill.passes):
        assert {done[row] for row in node.prompts} == {node.start}
        assert len({prompts[row][: node.end] for row in node.prompts}) == 1
        for row in node.prompts:
            done[row] = node.end
    assert done == list(map(len, prompts))
    for nodes in prefill.passes:
        stays_whole = len(nodes) == 1 and costs.has_causal_kernel and nodes[0].start == 0
        assert stays_whole or len(nodes) * max(node.end - node.start for node in nodes) <= costs.most_tokens
    if costs.per_pass == 1 and not costs.per_score:
        fed = sum(node.end - node.start for node in itertools.chain(*prefill.passes))
        assert fed == len({prompt[: end + 1] for prompt in prompts for end in range(len(prompt))})


def test_buckets_trade_padding_for_passes():
    assert length_buckets([100, 10, 98, 12], Costs(per_pass=16, most_tokens=1000)) == [[0, 2], [1, 3]]
    assert length_buckets([100, 10, 98, 12], Costs(per_pass=256, most_tokens=1000)) == [[0, 1, 2, 3]]
