"""Repetition controls that look at a part of each row."""

import torch

from hf_fastgen.controls.processors.columns import rewrite
from hf_fastgen.controls.processors.repetition import (
    FastNoRepeatNGramLogitsProcessor,
    FastRepetitionPenaltyLogitsProcessor,
    ban_continuations,
)
from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.options.values import NATURAL

HIDDEN = -1  # stands for a token that a processor passes over


class Scope:
    """The part of each row that a processor looks at."""

    def _set_scope(self, prompt_length: int, window: int | None, attention_mask: torch.Tensor | None) -> None:
        NATURAL.require("prompt_length", prompt_length)
        OPTIONS["repetition_window"].values.check("window", window)
        self.prompt_length, self.window = prompt_length, window
        # [inputs, width] the places of each prompt's visible tokens, in order, padded on the left with HIDDEN.
        self.places: torch.Tensor | None = None
        if attention_mask is not None:
            if not isinstance(attention_mask, torch.Tensor) or attention_mask.dim() != 2:
                raise ValueError("`attention_mask` has to be a tensor of the shape [inputs, length of the prompts].")
            places = torch.arange(attention_mask.shape[1], device=attention_mask.device)
            self.places = torch.where((attention_mask != 0) & (places >= prompt_length), places, HIDDEN).sort().values

    def _visible(self, input_ids: torch.Tensor) -> torch.Tensor:
        if self.places is not None:
            inputs, width = self.places.shape
            rows = len(input_ids)
            if rows % inputs or width > input_ids.shape[1]:
                raise ValueError(
                    f"`attention_mask` has the shape {[inputs, width]}, but `input_ids` has {list(input_ids.shape)}."
                )
            places = self.places.to(input_ids.device)[:, None].expand(-1, rows // inputs, -1).flatten(0, 1)
            prompts = input_ids.gather(1, places.clamp(min=0)).masked_fill(places == HIDDEN, HIDDEN)
            input_ids = torch.cat([prompts, input_ids[:, width:]], 1)
        window_start = input_ids.shape[1] - self.window if self.window else 0
        return input_ids[:, max(self.prompt_length, window_start) :]


class ScopedRepetitionPenaltyLogitsProcessor(Scope, FastRepetitionPenaltyLogitsProcessor):
    """A repetition penalty on the last `window` tokens after the first `prompt_length`.

    Tokens that are 0 in the prompts' `attention_mask` are passed over.
    """

    row_attributes = ("penalty", "places")

    def __init__(
        self,
        penalty: float,
        prompt_length: int = 0,
        window: int | None = None,
        attention_mask: torch.Tensor | None = None,
    ) -> None:
        super().__init__(penalty)
        self._set_scope(prompt_length, window, attention_mask)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        visible = self._visible(input_ids)
        return rewrite(scores, visible, visible != HIDDEN, self._penalized)


class ScopedNoRepeatNGramLogitsProcessor(Scope, FastNoRepeatNGramLogitsProcessor):
    """A ban on repeating an n-gram of the last `window` tokens after the first `prompt_length`.

    Tokens that are 0 in the prompts' `attention_mask` are passed over.
    """

    row_attributes = ("places",)

    def __init__(
        self,
        ngram_size: int,
        prompt_length: int = 0,
        window: int | None = None,
        attention_mask: torch.Tensor | None = None,
    ) -> None:
        super().__init__(ngram_size)
        self._set_scope(prompt_length, window, attention_mask)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        visible = self._visible(input_ids)
        # Hidden tokens have to differ even from each other.
        return ban_continuations(scores, visible.masked_fill(visible == HIDDEN, -2), visible, self.ngram_size)
