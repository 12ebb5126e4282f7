import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastgen.text.trie import NOWHERE, SuffixTrie

pytestmark = pytest.mark.any_version
sequences = st.lists(st.integers(0, 3), min_size=1, max_size=6)


@given(st.lists(sequences, min_size=1, max_size=40), st.lists(st.integers(-1, 4), min_size=1, max_size=8))
def test_a_row_reaches_the_nodes_of_the_sequences_that_it_ends_with(either_path, entries, row):
    lengths = np.array([len(entry) for entry in entries])
    trie, nodes = SuffixTrie.build(np.concatenate(entries), np.cumsum(lengths), lengths)
    reached = {int(node) for node in trie.walk(torch.tensor([row]))} - {NOWHERE}
    assert [node in reached for node in nodes] == [row[-len(entry) :] == entry for entry in entries]
