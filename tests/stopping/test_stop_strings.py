import functools
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, StopStringCriteria

from hf_fastgen import FastStopStringCriteria
from tests.support.cases import each_value, pairwise
from tests.support.spies import calls_to
from tests.support.tokenizers import FAMILIES, tokenizer_of

STOCK_MATCHES_BYTES = hasattr(StopStringCriteria, "_get_stop_string_matching_mode")
FRAGMENTS = ["a", "b", "ab", " ", "the", " end", "stop", "ping", "\n", "</s>", "s>", "."]
FRAGMENTS += ["é", "世", "界"] * STOCK_MATCHES_BYTES
texts = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=3).map("".join)
shared_tokenizer = functools.cache(tokenizer_of)


def stops_at(criterion, ids, device="cpu"):
    """The lengths at which a row stops."""
    return [n for n in range(1, len(ids) + 1) if criterion(torch.tensor([ids[:n]], device=device), None).item()]


@pairwise
@pytest.mark.parametrize("family", FAMILIES)
@given(stop_strings=st.lists(texts, min_size=1, max_size=3), data=st.data())
def test_equals_stock(device, either_path, family, stop_strings, data):
    tokenizer = shared_tokenizer(family)
    pieces = st.sampled_from(stop_strings + FRAGMENTS)
    spelled = pieces.map(lambda text: tokenizer.encode(text)) | st.integers(0, len(tokenizer) + 2).map(lambda i: [i])
    ids = [5] + sum(data.draw(st.lists(spelled, min_size=2, max_size=6)), [])
    try:
        stock = StopStringCriteria(tokenizer, stop_strings)
    except ValueError:
        with pytest.raises(ValueError, match="stop_strings"):
            FastStopStringCriteria(tokenizer, stop_strings)
    else:
        assert stops_at(FastStopStringCriteria(tokenizer, stop_strings), ids, device) == stops_at(stock, ids, device)


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
def test_stops_inside_a_multibyte_character(device, either_path, family):
    tokenizer = tokenizer_of(family)
    before, through = tokenizer.encode("the "), tokenizer.encode("the 🙂")
    assert len(through) - len(before) == 4
    assert stops_at(FastStopStringCriteria(tokenizer, "🙂"), tokenizer.encode("the 🙂 end"), device) == [len(through)]


def test_answers_each_row_and_no_match_spans_an_unknown_id(device, either_path):
    tokenizer = tokenizer_of("byte_level")
    x, y = tokenizer.convert_tokens_to_ids(["x", "y"])
    ids = torch.tensor([[x, x, y], [x, 9999, y], [x, y, 9999], [x, -1, y], [9999, x, y]], device=device)
    assert FastStopStringCriteria(tokenizer, "xy")(ids, None).tolist() == [True, False, False, False, True]


def test_many_strings(device, either_path):
    tokenizer = tokenizer_of("byte_level")
    criterion = FastStopStringCriteria(tokenizer, [f"<{number}>" for number in range(0, 900, 3)] + ["th"])
    assert stops_at(criterion, tokenizer.encode("<4><33> the<8"), device) == [7, 8]


def test_the_empty_string_stops_at_once(device, either_path):
    assert stops_at(FastStopStringCriteria(tokenizer_of("wordpiece"), ["", "end"]), [7, 8], device) == [1, 2]


def test_a_match_may_not_begin_in_the_prompt(device, either_path):
    tokenizer = tokenizer_of("byte_level")
    assert stops_at(FastStopStringCriteria(tokenizer, "xy", prompt_length=1), tokenizer.encode("xyxy"), device) == [4]


def test_an_edited_tokenizer_is_not_served_a_stale_table(device, either_path):
    tokenizer = tokenizer_of("byte_level")
    new_id = len(tokenizer)
    assert stops_at(FastStopStringCriteria(tokenizer, "END"), [new_id], device) == []
    tokenizer.add_tokens(["<END>"])
    assert stops_at(FastStopStringCriteria(tokenizer, "END"), [new_id], device) == [1]


def test_new_strings_take_no_pass_over_the_vocabulary(device, either_path):
    tokenizer = tokenizer_of("sentencepiece")
    ids = tokenizer.encode("the end")
    stops_at(FastStopStringCriteria(tokenizer, "cat"), ids, device)
    with calls_to(type(tokenizer), "get_vocab") as passes:
        assert stops_at(FastStopStringCriteria(tokenizer, "e end"), ids, device) == [2]
    assert not passes


@pytest.mark.parametrize(("value", "message"), [([], "stop_strings"), (["a", 5], "entry 1 is 5"), (5, "but is 5")])
def test_malformed_strings_raise_stocks_type(value, message):
    tokenizer = tokenizer_of("byte_level")
    with pytest.raises((ValueError, TypeError, AttributeError)) as stock:
        StopStringCriteria(tokenizer, value)
    with pytest.raises(stock.type, match=message):
        FastStopStringCriteria(tokenizer, value)


@each_value
@pytest.mark.checkpoint
@pytest.mark.parametrize("use_fast", [True, False])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small", "distilbert/distilbert-base-uncased"])
def test_real_tokenizers(either_path, name, use_fast):
    tokenizer = AutoTokenizer.from_pretrained(name, use_fast=use_fast)
    ids = tokenizer.encode("the unstoppable snowplough stopped. then, the end")
    strings = ["stop", "wplo", "d. t", " the end"]
    expected = stops_at(StopStringCriteria(tokenizer, strings), ids)
    assert len(expected) >= 4 and stops_at(FastStopStringCriteria(tokenizer, strings), ids) == expected


def test_a_long_stop_string_takes_memory_in_proportion():
    tokenizer, string = shared_tokenizer("byte_level"), "the cat " * 6_000
    tracemalloc.start()
    try:
        criterion = FastStopStringCriteria(tokenizer, [string])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * len(string)
    ids = torch.tensor([tokenizer.encode(string)])
    assert criterion(ids, None).item() and not criterion(ids[:, 1:], None).item()
