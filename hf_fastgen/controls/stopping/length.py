"""Stopping at a length that differs by row."""

from typing import Any

import torch
from transformers import StoppingCriteria


class RowMaxLength(StoppingCriteria):
    def __init__(self, max_lengths: torch.Tensor) -> None:
        self.max_lengths = max_lengths  # [rows]

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        return self.max_lengths <= input_ids.shape[1]
