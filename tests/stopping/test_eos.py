import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import EosTokenCriteria

from hf_fastgen import FastEosTokenCriteria
from tests.processors.compare import steps, tokens


@given(tokens | st.lists(tokens, min_size=1), steps())
def test_equals_stock(device, eos, step):
    ids = step[0].to(device)
    assert torch.equal(FastEosTokenCriteria(eos)(ids, None), EosTokenCriteria(eos)(ids, None))


def test_looks_at_all_new_tokens():
    ids = torch.tensor([[1, 5, 5], [5, 1, 5]])
    assert FastEosTokenCriteria(1)(ids, None, new_token_length=2).tolist() == [False, True]
