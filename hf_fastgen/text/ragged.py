"""Indexes many short sequences that lie in one flat array."""

import numpy as np


def expand(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each `range(start, start + count)`, one after the other."""
    return np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)
