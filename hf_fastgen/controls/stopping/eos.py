"""Stopping on an end-of-sequence token."""

from typing import Any

import torch
from transformers import EosTokenCriteria


class FastEosTokenCriteria(EosTokenCriteria):
    """`EosTokenCriteria` by plain comparison: `isin` is slower on a few ids, and unreliable on mps."""

    eos_token_id: torch.Tensor
    rows: torch.Tensor | None = None  # [rows] whether it may end each row, or None if it may end all

    def __call__(self, input_ids: torch.Tensor, scores: Any, new_token_length: int = 1, **kwargs: Any) -> torch.Tensor:
        self.eos_token_id = self.eos_token_id.to(input_ids.device)
        is_eos = input_ids[:, -new_token_length:, ..., None] == self.eos_token_id.reshape(-1)
        ends = is_eos[:, 0, 0] if is_eos.shape[1:] == (1, 1) else is_eos.any(-1).any(1)
        if self.rows is None:
            return ends
        self.rows = self.rows.to(input_ids.device)
        return ends & self.rows
