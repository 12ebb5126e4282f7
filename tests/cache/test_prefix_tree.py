"""The cache's bookkeeping, with no model run."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastgen import PrefixCache

pytestmark = pytest.mark.any_version
TOKEN_BYTES = 16


def look_up(cache, model, tokens):
    store, (hit,) = cache._look_up([model], [np.array([*tokens, 0])], False)
    return store, hit


def put(store, tokens):
    """A token's entry is its position."""
    store(np.array(tokens), lambda start: [torch.arange(start, len(tokens)).view(1, -1, 1)], None)


def calls_in(function):
    events, previous = [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(previous)
    return events.count("call") + events.count("c_call")


def test_a_store_takes_no_more_work_in_a_larger_tree():
    model, work = torch.nn.Identity(), []
    for prompts in 20, 2000:
        cache = PrefixCache(TOKEN_BYTES * (1 + 2 * prompts))
        store, _ = look_up(cache, model, [])
        for prompt in range(prompts):
            put(store, [7, prompt, 7])
        assert cache.nbytes == cache.size
        work.append(calls_in(lambda store=store: put(store, [7, 5, 8, 8])))  # it splits one entry, and drops another
        assert [look_up(cache, model, tokens)[1].length for tokens in ([7, 5, 8, 8], [7, 0, 7])] == [4, 1]
    assert work[1] < 1.2 * work[0]


@given(st.lists(st.tuples(st.integers(0, 1), st.lists(st.integers(0, 1), min_size=1, max_size=6)), max_size=20))
def test_it_counts_what_it_holds_and_keeps_the_most_recent(stores):
    models, cache = [torch.nn.Identity(), torch.nn.Identity()], PrefixCache(12 * TOKEN_BYTES)
    last_use = {}  # of each token, which is known by its model and all that comes before it
    for time, (owner, tokens) in enumerate(stores):
        put(look_up(cache, models[owner], tokens)[0], tokens)
        last_use |= {(owner, *tokens[: end + 1]): time for end in range(len(tokens))}
        held = {}
        for (owner, *prefix), used in last_use.items():
            hit = look_up(cache, models[owner], prefix)[1]
            entries = [entry for segment, count in hit.segments for entry in segment.run[0][0, :count, 0].tolist()]
            assert entries == list(range(hit.length))
            if hit.length == len(prefix):
                held[(owner, *prefix)] = used
        assert cache.nbytes == TOKEN_BYTES * len(held) <= cache.size
        assert all(last_use[dropped] <= min(held.values()) for dropped in last_use.keys() - held.keys())
        last_use = held
