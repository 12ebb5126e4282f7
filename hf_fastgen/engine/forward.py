"""`Forward`: one pass of the model over any columns of a `SharedCache`'s rows."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_fastgen.cache.shared import SharedCache
from hf_fastgen.planning.call import Call


@functools.cache
def _parameters(forward: Callable) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def keeps_logits(model: PreTrainedModel) -> bool:
    return "logits_to_keep" in _parameters(type(model).forward)


class Forward:
    def __init__(self, call: Call, cache: SharedCache, inputs: dict[str, Any], skipped: np.ndarray) -> None:
        """`inputs` go to every pass. `skipped` [rows] counts the padding among each row's columns."""
        self.cache, self.inputs, self.skipped = cache, inputs, skipped
        model, is_seq2seq = call.model, call.model.config.is_encoder_decoder
        self._call, self._model = call, model
        self._prefix = "decoder_" if is_seq2seq else ""
        self._takes_positions = not is_seq2seq and "position_ids" in _parameters(type(model).forward)

    def __call__(
        self, tokens: torch.Tensor, ends: np.ndarray, kept: int, rows: np.ndarray | None = None
    ) -> torch.Tensor:
        """Feed `tokens` [rows, width], which end at the columns `ends`. Gives logits [rows, kept, vocabulary]."""
        cache, width = self.cache, tokens.shape[1]
        self._call.tokens_fed += tokens.numel()
        inputs = {**self.inputs, f"{self._prefix}input_ids": tokens}
        if (mask := cache.prepare(ends, width, rows)) is not None:
            inputs[f"{self._prefix}attention_mask"] = cache.upload(mask.astype(np.int64))
        if self._takes_positions:
            lengths = ends - (self.skipped if rows is None else self.skipped[rows])
            inputs["position_ids"] = cache.upload((lengths[:, None] + np.arange(-width, 0)).clip(0))
        if keeps_logits(self._model):
            inputs["logits_to_keep"] = kept
        return self._model(**inputs, return_dict=True).logits[:, -kept:].to(cache.device, torch.float32)


def last_tokens(rows: list[Any], ends: np.ndarray, width: int) -> np.ndarray:
    """[rows, width] the tokens before `ends`. A row that has too few repeats its first, under the mask."""
    windows = [list(row[max(end - width, 0) : end]) for row, end in zip(rows, ends, strict=True)]
    return np.array([window[:1] * (width - len(window)) + window for window in windows], np.int64)
