import random
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hf_fastgen import FastNoBadWordsLogitsProcessor, FastSequenceBiasLogitsProcessor
from hf_fastgen.controls.processors import bans
from hf_fastgen.text.entries import MAX_ENTRIES
from tests.processors.compare import WIDTH, assert_equal_to_stock, steps, tokens
from tests.support.spies import calls_to

sequences = st.builds(lambda start, last: [*start, last], st.lists(st.integers(0, 3), max_size=4), tokens)
biases = st.sampled_from([0.0, 0.1, -2.7, 13.0, -torch.inf])


def banned_after(processor, ids, width=WIDTH):
    return processor(torch.tensor([ids]), torch.zeros(1, width))[0].isinf().nonzero().flatten().tolist()


@given(st.lists(sequences, min_size=1, max_size=30), st.none() | tokens | st.lists(tokens, min_size=1), steps())
def test_bans_equal_stock(device, either_path, entries, eos, step):
    assert_equal_to_stock("NoBadWordsLogitsProcessor", (entries, eos), step, device)


@given(st.lists(st.tuples(sequences, biases), min_size=1, max_size=30), steps())
def test_biases_equal_stock(device, either_path, pairs, step):
    as_dict = {tuple(sequence): bias for sequence, bias in pairs}
    # Three biases on one token may be summed in another order.
    assert_equal_to_stock("SequenceBiasLogitsProcessor", (as_dict,), step, device, tolerance=4e-6)
    if as_list := [[sequence, bias] for sequence, bias in pairs if 0 not in sequence]:  # old stock refuses token 0
        assert_equal_to_stock("SequenceBiasLogitsProcessor", (as_list,), step, device, tolerance=4e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_stays_half(device, dtype):
    step = torch.tensor([[1, 2, 3]]), torch.randn(1, WIDTH).to(dtype)
    assert_equal_to_stock("NoBadWordsLogitsProcessor", ([[3, 4], [5]],), step, device)
    assert_equal_to_stock("SequenceBiasLogitsProcessor", ({(3, 4): 0.5, (4,): 2.0},), step, device)


def test_the_last_of_two_biases_wins_and_overlapping_ones_add():
    processor = FastSequenceBiasLogitsProcessor([[[2, 3], 5.0], [[2, 3], 1.0], [[1, 2, 3], 2.0], [[3], 4.0]])
    assert processor(torch.tensor([[0, 1, 2]]), torch.zeros(1, 4)).tolist() == [[0, 0, 0, 7]]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [([[], [2]], [2]), ([[]], []), ([[1]], []), ([[np.int64(3), np.int32(4)], [True, 2]], [4]), ([[3, 1]], [1])],
)
def test_takes_what_stock_takes(entries, expected):
    assert banned_after(FastNoBadWordsLogitsProcessor(entries, eos_token_id=1), [0, 3]) == expected


@pytest.mark.parametrize(
    ("kind", "argument", "message"),
    [
        ("NoBadWords", [], "`bad_words_ids` has to be a non-empty list"),
        ("NoBadWords", ((1,),), "`bad_words_ids` has to be a non-empty list"),
        ("NoBadWords", [1, 2], "`bad_words_ids`.*entry 0 is 1"),
        ("NoBadWords", [[1], (2,)], r"`bad_words_ids`.*entry 1 is \(2,\)"),
        ("NoBadWords", [[1], [2, -1]], r"`bad_words_ids`.*entry 1 is \[2, -1\]"),
        ("NoBadWords", [[1], [2.0]], r"`bad_words_ids`.*entry 1 is \[2.0\]"),
        ("NoBadWords", [["cat"]], "`bad_words_ids`.*entry 0 is .'cat'"),
        ("NoBadWords", [[object()]], "`bad_words_ids`.*entry 0"),
        ("NoBadWords", [[1], [2], [3, 99]], "entry 2 of `bad_words_ids` holds the token 99"),
        ("NoBadWords", [[1], [10**30]], "`bad_words_ids`.*entry 1"),
        ("SequenceBias", {}, "`sequence_bias` has to be a non-empty"),
        ("SequenceBias", {(): 1.0}, "`sequence_bias`.*entry 0"),
        ("SequenceBias", {(1,): 1.0, 2: 1.0}, "`sequence_bias`.*entry 1 is 2"),
        ("SequenceBias", {(1,): 1}, "`sequence_bias`.*float.*entry 0"),
        ("SequenceBias", [[[1], 1.0], [[2], "x"]], "`sequence_bias`.*entry 1"),
        ("SequenceBias", [[[1]]], r"`sequence_bias`.*\[\[1\]\]"),
        ("SequenceBias", [5], "`sequence_bias`.*5"),
    ],
)
def test_malformed_arguments_raise_stocks_type_and_name_the_entry(kind, argument, message):
    banned_after(FastNoBadWordsLogitsProcessor([[1], [2]]), [0])  # cached, and `==` to one of the malformed lists
    with pytest.raises((ValueError, TypeError, IndexError)) as stock:
        banned_after(getattr(transformers, f"{kind}LogitsProcessor")(argument), [0])
    with pytest.raises(stock.type, match=message):
        banned_after(getattr(bans, f"Fast{kind}LogitsProcessor")(argument), [0])


def test_a_list_is_compiled_once_and_again_when_edited():
    bans.TABLES.clear()
    entries = [[1, 2], [3]]
    with calls_to(bans, "_compile_bans") as compilations:
        first = FastNoBadWordsLogitsProcessor(entries)
        FastNoBadWordsLogitsProcessor([[1, 2], [3]])
        assert len(compilations) == 1
        entries[0][1] = 4
        assert banned_after(FastNoBadWordsLogitsProcessor(entries), [0, 1]) == [3, 4]
    assert banned_after(first, [0, 1]) == [2, 3]


def test_the_cache_is_bounded():
    for token in range(50):
        FastNoBadWordsLogitsProcessor([[token]])
    assert len(bans.TABLES) == 8


@pytest.mark.slow
def test_a_million_entries_and_a_very_long_one_take_proportional_memory():
    generator = random.Random(0)
    entries = np.random.default_rng(0).integers(50_000, size=(1_000_000, 3)).tolist() + [list(range(3000))]
    tracemalloc.start()
    processor = FastNoBadWordsLogitsProcessor(entries)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * 3_003_000  # bytes per token
    for entry in [*generator.sample(entries, 50), entries[-1]]:
        assert entry[-1] in banned_after(processor, [0, *entry[:-1]], 50_000)
    bans.TABLES.clear()


def test_refuses_a_list_past_the_limits():
    with pytest.raises(ValueError, match="4,000,001 entries, but the limit is 4,000,000"):
        FastNoBadWordsLogitsProcessor([[1]] * (MAX_ENTRIES + 1))
    with pytest.raises(ValueError, match="17,000,000 tokens, but the limit is 16,000,000"):
        FastNoBadWordsLogitsProcessor([[1] * 1000] * 17_000)
