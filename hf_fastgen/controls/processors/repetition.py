"""Penalties and bans on what a row, or its input, already holds."""

import torch
from transformers import (
    EncoderNoRepeatNGramLogitsProcessor,
    LogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
)

from hf_fastgen.controls.processors.columns import ban, rewrite
from hf_fastgen.controls.processors.rows import RowProcessor, checked
from hf_fastgen.options.values import NATURAL


def ban_continuations(scores: torch.Tensor, input_ids: torch.Tensor, source: torch.Tensor, size: int) -> torch.Tensor:
    """Ban each token that would complete an n-gram of `source` [inputs, length]. Rows of one input are adjacent."""
    if source.shape[1] < size or input_ids.shape[1] < size - 1:
        return scores.clone()
    ngrams = source.unfold(1, size, 1)[:, None]  # [inputs, 1, n-grams, size]
    endings = input_ids[:, input_ids.shape[1] - size + 1 :].unflatten(0, (len(source), -1))[:, :, None]
    is_begun = (ngrams[..., :-1] == endings).all(-1)  # [inputs, rows per input, n-grams]
    return ban(scores, ngrams[..., -1].expand_as(is_begun).flatten(0, 1), is_begun.flatten(0, 1))


class FastRepetitionPenaltyLogitsProcessor(RepetitionPenaltyLogitsProcessor, RowProcessor):
    """`RepetitionPenaltyLogitsProcessor` with one copy of the scores. `penalty` may be a tensor [rows, 1]."""

    row_attributes = ("penalty", "prompt_ignore_length")

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if scores.dim() != 2 or input_ids.dim() != 2:  # continuous batching
            return super().__call__(input_ids, scores.clone())
        ignored = self.prompt_ignore_length
        if isinstance(ignored, torch.Tensor):
            if len(ignored) != len(input_ids):
                raise ValueError(f"`prompt_ignore_length` has {len(ignored)} rows, but the batch has {len(input_ids)}.")
            ignored = ignored.to(input_ids.device)[:, None]
        is_seen = torch.arange(input_ids.shape[1], device=input_ids.device) >= (0 if ignored is None else ignored)
        return rewrite(scores, input_ids, is_seen, self._penalized)

    def _penalized(self, scores: torch.Tensor) -> torch.Tensor:
        return torch.where(scores < 0, scores * self.penalty, scores / self.penalty)


class FastNoRepeatNGramLogitsProcessor(NoRepeatNGramLogitsProcessor, RowProcessor):
    """`NoRepeatNGramLogitsProcessor` without a mask as wide as the vocabulary."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return ban_continuations(scores, input_ids, input_ids, self.ngram_size)


class FastEncoderNoRepeatNGramLogitsProcessor(EncoderNoRepeatNGramLogitsProcessor, RowProcessor):
    """`EncoderNoRepeatNGramLogitsProcessor` that stays on the device."""

    row_attributes = ("encoder_input_ids",)

    def __init__(self, encoder_ngram_size: int, encoder_input_ids: torch.Tensor) -> None:
        # Stock checks the size, and has no n-grams to collect.
        super().__init__(encoder_ngram_size, torch.empty(0, 0, device="cpu"))
        self.encoder_input_ids = torch.atleast_2d(encoder_input_ids).clone()
        self.batch_size = len(self.encoder_input_ids)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.encoder_input_ids = self.encoder_input_ids.to(input_ids.device)
        return ban_continuations(scores, input_ids, self.encoder_input_ids, self.ngram_size)


class OccurrencePenaltyLogitsProcessor(LogitsProcessor, RowProcessor):
    """Subtracts `presence_penalty` from each token after the first `prompt_length`, and `frequency_penalty` each time.

    Either may be a tensor [rows, 1].
    """

    row_attributes = ("presence", "frequency")

    def __init__(
        self,
        presence_penalty: float | torch.Tensor = 0.0,
        frequency_penalty: float | torch.Tensor = 0.0,
        *,
        prompt_length: int,
    ) -> None:
        self.presence = checked("presence_penalty", presence_penalty)
        self.frequency = checked("frequency_penalty", frequency_penalty)
        NATURAL.require("prompt_length", prompt_length)
        self.prompt_length = prompt_length

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        generated = input_ids[:, self.prompt_length :]
        is_token = (generated >= 0) & (generated < scores.shape[1])
        # Counted first, because half precision would lose small penalties that are subtracted one by one.
        ordered = generated.sort().values
        counts = torch.searchsorted(ordered, generated.contiguous(), right=True)
        counts -= torch.searchsorted(ordered, generated.contiguous())
        # `rewrite` sends the columns that are no tokens to column 0, so they need its count.
        counts = torch.where(is_token, counts, (generated == 0).sum(1, keepdim=True))
        penalties = self.presence + self.frequency * counts
        return rewrite(scores, generated, is_token, lambda old: (old - penalties).to(old.dtype))
