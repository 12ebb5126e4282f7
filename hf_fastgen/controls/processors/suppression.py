"""Bans on a fixed set of tokens: always, at the first step, or until a length is reached."""

import torch
from transformers import (
    LogitsProcessor,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

from hf_fastgen.controls.processors.columns import writable
from hf_fastgen.controls.processors.rows import RowProcessor
from hf_fastgen.utils.device import is_host


def _without(scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """`scores` with `tokens` banned in every row. As in stock, what is no token id is ignored."""
    width = scores.shape[-1]
    tokens = tokens.to(scores.device).reshape(-1)
    if not is_host(scores.device) and tokens.dtype == torch.long:
        wider = torch.nn.functional.pad(scores, (1, 1))  # ids out of range go to a spare column on either side
        return wider.index_fill_(-1, (tokens + 1).clamp(0, width + 1), -torch.inf)[..., 1:-1].contiguous()
    columns = tokens.long()
    is_token = (columns == tokens) & (columns >= 0) & (columns < width)
    if is_host(scores.device) and len(columns) * 16 < width:
        return writable(scores).index_fill_(-1, columns[is_token], -torch.inf)
    banned = is_token.new_zeros(width + 1).scatter_(0, torch.where(is_token, columns, width), True)
    return torch.where(banned[:width], -torch.inf, scores)


class FastSuppressTokensLogitsProcessor(SuppressTokensLogitsProcessor, RowProcessor):
    """`SuppressTokensLogitsProcessor` without a search of the vocabulary at each step."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return _without(scores, self.suppress_tokens)


class FastSuppressTokensAtBeginLogitsProcessor(SuppressTokensAtBeginLogitsProcessor, RowProcessor):
    """`SuppressTokensAtBeginLogitsProcessor` that costs nothing after its step."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return _without(scores, self.begin_suppress_tokens) if input_ids.shape[-1] == self.begin_index else scores


# Like stock's, these two return a copy even when idle: a later processor may work in place, and `logits` must stay raw.
class FastMinLengthLogitsProcessor(MinLengthLogitsProcessor, RowProcessor):
    """`MinLengthLogitsProcessor` without a search of the vocabulary at each step."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return _without(scores, self.eos_token_id) if input_ids.shape[-1] < self.min_length else writable(scores)


class FastMinNewTokensLengthLogitsProcessor(MinNewTokensLengthLogitsProcessor, RowProcessor):
    """`MinNewTokensLengthLogitsProcessor` without a search of the vocabulary at each step."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        is_short = input_ids.shape[-1] < self.prompt_length_to_skip + self.min_new_tokens
        return _without(scores, self.eos_token_id) if is_short else writable(scores)


class RowForcedEos(LogitsProcessor, RowProcessor):
    """Forces EOS as the last token of each row, whose `max_lengths` [rows, 1] differ."""

    row_attributes = ("max_lengths",)

    def __init__(self, max_lengths: torch.Tensor, eos_token_id: torch.Tensor) -> None:
        self.max_lengths, self.eos_token_id = max_lengths, eos_token_id

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        forced = torch.full_like(scores[0], -torch.inf).index_fill_(0, self.eos_token_id, 0)
        return torch.where(self.max_lengths == input_ids.shape[1] + 1, forced, scores)
