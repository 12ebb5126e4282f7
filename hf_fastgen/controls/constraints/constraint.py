"""What `choices` and grammars have in common."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from hf_fastgen.controls.processors.rows import RowProcessor
from hf_fastgen.text.entries import plain


class Constraint(LogitsProcessor, RowProcessor, ABC):
    """Holds a row's answer, which ends with EOS, to a set of texts. A row that has strayed from them can only end."""

    row_attributes = ("numbers",)
    prompt_length: int
    eos_ids: tuple[int, ...]
    numbers: torch.Tensor | None = None  # [rows, 1] which set each row has, or -1 for a free row, which has none

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores.clone() if input_ids.shape[1] < self.prompt_length else self.constrain(input_ids, scores, None)

    @abstractmethod
    def constrain(self, input_ids: torch.Tensor, scores: torch.Tensor, starts: torch.Tensor | None) -> torch.Tensor:
        """Bans what may not come next. Answers begin at `starts` [rows, 1], or else after the prompt."""

    def has_left(self, input_ids: torch.Tensor) -> torch.Tensor:
        """[rows, 1] whether no answer begins with a row's tokens after the prompt."""
        return input_ids.new_zeros(len(input_ids), 1, dtype=torch.bool)

    def starts_in_thought(self, input_ids: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        """`starts`, with an earlier place for each row that has begun its answer without closing its thought."""
        return starts


def eos_ids_of(eos_token_id: Any, tokenizer: PreTrainedTokenizerBase | None, user: str) -> tuple[int, ...]:
    """The distinct EOS ids, by default the tokenizer's. `user` names the option for the error."""
    eos = getattr(tokenizer, "eos_token_id", None) if eos_token_id is None else eos_token_id
    eos_ids = tuple(dict.fromkeys(np.ravel(plain([] if eos is None else eos)).tolist()))
    if not eos_ids:
        raise ValueError(f"{user} needs a token with which to end a row. Set `eos_token_id`.")
    return eos_ids
