"""Stopping a row that has fallen into repeating itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import StoppingCriteria

from hf_fastgen.options.values import COUNT, NATURAL
from hf_fastgen.utils.device import is_host


class LoopCriteria(StoppingCriteria):
    """Ends a row whose generated part ends with one block of tokens, over and over.

    The block has at most `max_period` tokens. Its copies number `min_repeats` or more, and fill `min_tokens` or more.
    `rows` says for each row whether it is watched.
    """

    finish_reason = "loop"

    def __init__(
        self,
        prompt_length: int = 0,
        min_repeats: int = 4,
        min_tokens: int = 100,
        max_period: int = 256,
        rows: Sequence[bool] | None = None,
    ) -> None:
        NATURAL.require("prompt_length", prompt_length)
        for name, value in {"min_repeats": min_repeats, "min_tokens": min_tokens, "max_period": max_period}.items():
            COUNT.require(name, value)
        if min_repeats < 2:
            raise ValueError(f"`min_repeats` has to be at least 2, but is {min_repeats}.")
        self.prompt_length, self._rows = prompt_length, rows
        # By period, how many of the last tokens have to equal those one period before them.
        self._echoes = {period: max(min_repeats * period, min_tokens) - period for period in range(1, max_period + 1)}
        self._shortest = self._echoes[1] + 1  # the fewest tokens that can be a loop
        self._reach = self._echoes[max_period] + max_period  # the most that are looked at
        self._on_device: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def ends(self, row: int, prompt: list[int], generated: list[int]) -> bool:
        if self._rows is not None and not self._rows[row]:
            return False
        return any(
            generated[-1] == generated[-1 - period] and generated[-count:] == generated[-count - period : -period]
            for period, count in self._echoes.items()
            if count + period <= len(generated)
        )

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        device, recent = input_ids.device, input_ids[:, self.prompt_length :][:, -self._reach :]
        if recent.shape[1] < self._shortest:
            return torch.zeros(len(input_ids), dtype=torch.bool, device=device)
        if is_host(device):
            return torch.tensor([self.ends(row, [], ids) for row, ids in enumerate(recent.tolist())], device=device)
        is_spare, is_watched = self._tables(device)
        # [rows, periods + 1, width] the row's end, from the longest period ago up to now. No token equals the padding.
        windows = pad(recent, (sum(is_spare.shape) - recent.shape[1], 0), value=-2).unfold(1, is_spare.shape[1], 1)
        return ((windows[:, :-1] == windows[:, -1:]) | is_spare).all(2).any(1) & is_watched

    def _tables(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        if device not in self._on_device:
            counts = np.array(list(self._echoes.values()))[::-1, None]
            is_spare = np.arange(counts.max(), 0, -1) > counts  # [periods, width] the places that need not be equal
            is_watched = np.array(self._rows or [True], bool)
            self._on_device[device] = torch.from_numpy(is_spare).to(device), torch.from_numpy(is_watched).to(device)
        return self._on_device[device]
