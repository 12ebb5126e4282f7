"""What a pass of several tokens costs, relative to a pass of one. Nothing is timed, so equal calls draft alike."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_fastgen.engine.drafts.proposer import Draft
from hf_fastgen.planning.reasons.assistants import experts_of_a_token
from hf_fastgen.runtime.kernels import matmul
from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.utils.device import is_host

_TOKENS = 1, 2, 3, 4, 6, 8, 16, 32, 64, 256
_WITH_OUR_PRODUCT = 1, 1.15, 1.2, 1.25, 1.35, 1.5, 2.2, 3.8, 7, 26
_IN_LANES = 1, 1.1, 1.2, 1.3, 1.6, 1.9, 3.3, 6.5, 13, 50
_TOKEN_BY_TOKEN = 1, 1.3, 1.55, 1.85, 2.4, 3.0, 5.3, 10, 20, 80  # in lanes, with torch's attention for each
_WITH_TORCHS_PRODUCT = 1, 1.5, 1.8, 1.8, 1.9, 2.2, 3.0, 3.5, 4.2, 11
_ON_AN_ACCELERATOR = 1, 1.1, 1.1, 1.1, 1.1, 1.1, 1.15, 1.2, 1.4, 2.5  # an estimate: launches, and one mask
_SHARE_OF_EXPERTS = 0.75  # an estimate of the experts' share in the weights that one token reads
LEAST_GAIN = 1.05  # a draft has to promise this speed-up


def draft_costs(
    model: PreTrainedModel, device: torch.device, is_rowwise: bool, has_our_attention: bool = False
) -> Callable[[int], float]:
    costs: tuple[float, ...] = _WITH_TORCHS_PRODUCT
    if not is_host(device):
        costs = _ON_AN_ACCELERATOR
    elif is_rowwise:
        costs = _IN_LANES if has_our_attention else _TOKEN_BY_TOKEN
    elif matmul.current() and library():
        costs = _WITH_OUR_PRODUCT
    has_experts = bool(experts_of_a_token(model))

    @functools.cache
    def cost(tokens: int) -> float:
        dense = float(np.interp(tokens, _TOKENS, costs)) * max(tokens / _TOKENS[-1], 1)
        # Each token reads its own experts.
        return max(dense, 1 + _SHARE_OF_EXPERTS * (tokens - 1)) if has_experts else dense

    return cost


@dataclass(frozen=True)
class Pricing:
    """What drafts gain and cost in one call."""

    cost_of: Callable[[int], float]  # gives the cost of a pass of so many tokens
    widths: list[int]  # the tokens per row that a pass may have, from 1 up
    runs_ahead: bool  # each row keeps its own right guesses. Otherwise a guess counts only if all rows are right

    def gains(self, chances: np.ndarray) -> np.ndarray:
        """The steps that a pass is expected to serve with 0, 1, 2, ... guesses, given `chances` [rows, guesses]."""
        return np.append(1, chances.mean(0) if self.runs_ahead else chances.prod(0)).cumsum()

    def width_for(self, guesses: int) -> int:
        return next((width for width in self.widths if width > guesses), self.widths[-1])

    def best(self, drafts: list[Draft], rows: int) -> tuple[int, float]:
        """The width that serves the most steps for its cost in a pass of so many rows, and those steps."""
        chances = np.zeros((max(len(drafts), 1), self.widths[-1]))
        for line, draft in zip(chances, drafts, strict=False):
            line[: len(draft.chances)] = draft.chances
        gains = self.gains(chances)
        widest = self.width_for(max((len(draft.tokens) for draft in drafts), default=0))

        def worth(width: int) -> float:
            return gains[width - 1] / self.cost_of(rows * width) / (LEAST_GAIN if width > 1 else 1)

        best = max((width for width in self.widths if width <= widest), key=worth)
        return best, gains[best - 1]
