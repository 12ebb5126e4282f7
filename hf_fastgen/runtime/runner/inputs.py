"""`StepInputs`: all that the host decides for a pass. What follows touches only tensors, so it can be recorded."""

import copy
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_fastgen.runtime.cache.joined import joined_access
from hf_fastgen.runtime.cache.layers import CacheAccess
from hf_fastgen.runtime.cache.shared import SharedCache
from hf_fastgen.utils import compat
from hf_fastgen.utils.rows import index_of, take


def keeps_logits(model: PreTrainedModel) -> bool:
    return compat.takes_input(model, "logits_to_keep")


@dataclass(frozen=True)
class StepInputs:
    """It depends on no later state of the cache, so several passes can be prepared before any of them runs."""

    kwargs: dict[str, Any]  # for the model's `forward`: tokens, positions, masks, the cache
    access: CacheAccess
    shape: tuple[int, int]  # rows, and tokens of each
    kept: int  # the number of last tokens whose logits are wanted

    @property
    def tokens(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def flags(self) -> tuple:
        """The plain values among the keywords."""
        return tuple((name, value) for name, value in self.kwargs.items() if isinstance(value, int | float | str))


def joined(passes: list[StepInputs]) -> StepInputs:
    """Makes one pass of all these passes' rows, which have one token each."""
    edges = [0, *accumulate(inputs.shape[0] for inputs in passes)]
    masks = [inputs.kwargs.get("attention_mask") for inputs in passes]
    access = joined_access(
        [inputs.access for inputs in passes],
        [slice(*pair) for pair in pairwise(edges)],
        [None if mask is None else mask.bool()[:, None, None] for mask in masks],
    )
    cache = copy.copy(passes[0].kwargs[compat.CACHE])
    cache.layers = access.layers
    kwargs = {name: torch.cat([inputs.kwargs[name] for inputs in passes]) for name in ("input_ids", "position_ids")}
    return StepInputs({**dict(passes[0].flags), **kwargs, compat.CACHE: cache}, access, (edges[-1], 1), 1)


class InputBuilder:
    """Makes the inputs for any columns of a `SharedCache`'s rows."""

    def __init__(self, model: PreTrainedModel, cache: SharedCache, constant: dict[str, Any], padding: np.ndarray):
        """`constant` goes to every pass. `padding` [rows] counts the padding among each row's columns."""
        self.cache, self._constant, self._padding = cache, constant, padding
        is_seq2seq = model.config.is_encoder_decoder
        self._side = "decoder_" if is_seq2seq else ""
        self._takes_positions = not is_seq2seq and compat.takes_input(model, "position_ids")
        self._keeps_logits = keeps_logits(model)

    def __call__(self, tokens: torch.Tensor, ends: np.ndarray, kept: int, rows: np.ndarray | None = None) -> StepInputs:
        """The inputs that feed `tokens` [rows, width], which end at the columns `ends`."""
        cache = self.cache
        count, width = tokens.shape
        access = cache.prepare(ends, width, rows)
        kwargs = {**self._constant, f"{self._side}input_ids": tokens.contiguous(), "return_dict": True}
        if access.mask is not None:
            kwargs[f"{self._side}attention_mask"] = cache.upload(access.mask.astype(np.int64))
        if self._takes_positions:
            lengths = ends - (self._padding if rows is None else self._padding[rows])
            kwargs["position_ids"] = cache.upload(np.maximum(lengths[:, None] + np.arange(-width, 0), 0))
        if self._keeps_logits:
            kwargs["logits_to_keep"] = kept
        return StepInputs(kwargs, access, (count, width), kept)

    def fork(self, prompt_of_row: list[int]) -> None:
        self._padding = self._padding[prompt_of_row]

    def continue_at(self, positions: np.ndarray) -> None:
        """Gives each row's next token this position."""
        self._padding = self.cache.ends - positions

    def filter(self, indices: list[int]) -> None:
        self._constant = take(self._constant, index_of(indices, self.cache.device))
        self._padding = self._padding[indices]


def last_tokens(rows: list[Any], ends: np.ndarray, width: int) -> np.ndarray:
    """The tokens [rows, width] before `ends`. A row that has too few repeats its first, which the mask hides."""
    windows = [list(row[max(end - width, 0) : end]) for row, end in zip(rows, ends, strict=True)]
    return np.array([window[:1] * (width - len(window)) + window for window in windows], np.int64)
