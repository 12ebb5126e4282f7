import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastgen.text.finder import finder_of
from hf_fastgen.text.token_text import TokenText
from tests.support.tokenizers import tokenizer_of

tokenizer_for = functools.cache(tokenizer_of)
PARTS = ["a", "b", "ab", " the", "t", "he", "é", "</s>"]


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
@given(
    parts=st.lists(st.sampled_from(PARTS), max_size=8),
    strings=st.lists(st.sampled_from(["a", "ba", "aba", "a t", "th", "éa", "s>a"]), min_size=1, max_size=2),
)
def test_finds_what_a_search_of_the_bytes_finds(device, either_path, family, parts, strings):
    tokenizer = tokenizer_for(family)
    text, finder = TokenText(tokenizer), finder_of(tokenizer, strings)
    ids = [token for part in parts for token in tokenizer.encode(part)]

    def ends_inside(before, token, margin=0):
        start, whole = len(b"".join(map(text.__getitem__, before))), b"".join(map(text.__getitem__, [*before, token]))
        endings = tuple(map(str.encode, strings))
        return any(whole[:end].endswith(endings) for end in range(start + 1, len(whole) + 1 - margin))

    row = torch.tensor([ids], dtype=torch.long, device=device)
    assert finder.ends(row)[0].tolist() == [ends_inside(ids[:place], token) for place, token in enumerate(ids)]
    assert finder.next_ends(row)[0, :-1].tolist() == [ends_inside(ids, token, 0) for token in range(len(tokenizer))]
    assert finder.overruns(row)[0, :-1].tolist() == [ends_inside(ids, token, 1) for token in range(len(tokenizer))]
