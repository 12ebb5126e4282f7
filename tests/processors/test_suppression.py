import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.processors.compare import assert_equal_to_stock, steps

ids = st.lists(st.integers(-2, 220), max_size=20)  # some lie outside the vocabulary, which stock ignores
lengths = st.integers(0, 10)
wide_steps = steps().map(lambda step: (step[0], step[1].repeat(1, 30)))
pytestmark = pytest.mark.usefixtures("either_path")


@given(ids, wide_steps)
def test_suppressed_tokens(device, tokens, step):
    assert_equal_to_stock("SuppressTokensLogitsProcessor", (tokens, device), step, device)


@given(ids, lengths, wide_steps)
def test_tokens_suppressed_at_the_start(device, tokens, begin, step):
    assert_equal_to_stock("SuppressTokensAtBeginLogitsProcessor", (tokens, begin, device), step, device)


@given(lengths, ids | st.integers(0, 9), wide_steps)
def test_minimum_length(device, length, eos, step):
    assert_equal_to_stock("MinLengthLogitsProcessor", (length, eos, device), step, device)


@given(lengths, lengths, ids, wide_steps)
def test_minimum_new_tokens(device, prompt, new, eos, step):
    arguments = prompt, new, torch.tensor(eos, dtype=torch.long, device=device)
    assert_equal_to_stock("MinNewTokensLengthLogitsProcessor", arguments, step, device)
