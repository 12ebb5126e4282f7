"""`logit_bias` in `per_row`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from hf_fastgen.controls.processors.rows import RowProcessor


class RowLogitBias(LogitsProcessor, RowProcessor):
    """Adds each row's own biases to its scores. A token id may be a string, as the keys of JSON are."""

    row_attributes = ("tokens", "values")

    def __init__(self, biases: list[Mapping[Any, float]], device: torch.device | None) -> None:
        shape = len(biases), max(map(len, biases))
        tokens, values = np.zeros(shape, np.int64), np.zeros(shape, np.float32)  # a spare place adds 0 to token 0
        for row, bias in enumerate(biases):
            tokens[row, : len(bias)], values[row, : len(bias)] = list(map(int, bias)), list(bias.values())
        self._largest = int(tokens.max())
        self.tokens, self.values = torch.from_numpy(tokens).to(device), torch.from_numpy(values).to(device)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._largest >= (size := scores.shape[1]):
            raise ValueError(f"The model vocabulary size is {size}, but `logit_bias` has the token {self._largest}.")
        return scores.scatter_add(1, self.tokens, self.values.to(scores.dtype))
