import torch
import transformers
from hypothesis import strategies as st

import hf_fastgen

WIDTH = 7
tokens = st.integers(0, WIDTH - 1)
few_rows, short = st.integers(1, 4), st.integers(1, 9)


@st.composite
def steps(draw, rows=few_rows, lengths=short):
    """`input_ids` and scores on so few tokens that sequences often match."""
    count, length = draw(rows), draw(lengths)
    ids = draw(st.lists(st.lists(st.integers(0, 3), min_size=length, max_size=length), min_size=count, max_size=count))
    scores = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    scores[0, draw(tokens)] = draw(st.sampled_from([0.0, -torch.inf, torch.inf, torch.nan]))
    return torch.tensor(ids, dtype=torch.long), scores


def both(name, arguments, ids, scores, device):
    """Stock's result and ours. Also checks that ours subclasses stock's and leaves its inputs alone."""
    stock, fast = getattr(transformers, name), getattr(hf_fastgen, f"Fast{name}")
    assert issubclass(fast, stock)
    ids, scores = ids.to(device), scores.to(device)
    given = ids.clone(), scores.clone()
    result = fast(*arguments)(*given)
    torch.testing.assert_close(given, (ids, scores), rtol=0, atol=0, equal_nan=True)
    return stock(*arguments)(ids, scores.clone()), result


def assert_equal_to_stock(name, arguments, step, device, tolerance=0):
    stock, fast = both(name, arguments, *step, device)
    torch.testing.assert_close(fast, stock, rtol=0, atol=tolerance, equal_nan=True)
