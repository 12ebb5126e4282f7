"""Finds the rows whose last character is not whole, and the tokens that go on with it."""

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import PreTrainedTokenizerBase

from hf_fastgen.text.token_text import TokenText, fingerprint
from hf_fastgen.utils.bounded_cache import BoundedCache

_CONTINUATIONS = bytes(range(0x80, 0xC0))
BYTE_COUNTS: BoundedCache[torch.Tensor] = BoundedCache(4)


def _counts(text: bytes) -> tuple[int, int]:
    """(n, 0) for a token of n bytes that only continue a character. Else (0, the bytes its last character lacks)."""
    head = text.rstrip(_CONTINUATIONS)
    if not head:
        return len(text), 0
    needed = sum(head[-1] >= first for first in (0xC2, 0xE0, 0xF0)) if head[-1] <= 0xF4 else 0
    return 0, max(needed - (len(text) - len(head)), 0)


def byte_counts(tokenizer: PreTrainedTokenizerBase, device: torch.device) -> torch.Tensor:
    """[2, tokens + 1] the two `_counts` of each token. The last column stands for all unknown tokens."""

    def build() -> torch.Tensor:
        counts = [*map(_counts, TokenText(tokenizer).of_all_tokens()), (0, 0)]
        return torch.from_numpy(np.array(counts, np.int32).T.copy()).to(device)

    return BYTE_COUNTS.get((fingerprint(tokenizer), device), build)


def finishers(counts: torch.Tensor, input_ids: torch.Tensor, width: int) -> torch.Tensor:
    """[rows, width] the tokens that add to a row's unfinished character and begin no other."""
    continued, lacking = counts
    missing = continued.new_zeros(len(input_ids), 1)
    for token in input_ids[:, -3:, None].clamp(-1, len(continued) - 1).unbind(1):  # a character has up to four bytes
        missing = torch.where(continued[token] > 0, missing - continued[token], lacking[token])
    sizes = pad(continued, (0, width - len(continued)))
    return (sizes > 0) & (sizes <= missing)
