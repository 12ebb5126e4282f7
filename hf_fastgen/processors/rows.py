"""Which processors can run on some of a batch's rows, or on some of its columns."""

import copy
from typing import Any

import torch
import transformers

from hf_fastgen.processors import bad_words, bans, choices, repetition, scope, suppression, truncation

# Each class that treats rows apart and remembers nothing, with its attributes that may hold a value per row.
# These look only at the values in a row, so neither the columns' order nor those at -inf matter to them.
WARPERS: dict[type, tuple[str, ...]] = {
    transformers.TemperatureLogitsWarper: ("temperature",),
    truncation.FastTopKLogitsWarper: (),
    truncation.RowTopK: ("ks",),
    truncation.FastTopPLogitsWarper: ("top_p",),
    truncation.FastMinPLogitsWarper: ("min_p",),
    truncation.FastTypicalLogitsWarper: (),
    transformers.EpsilonLogitsWarper: (),
    transformers.EtaLogitsWarper: (),
    transformers.LogitNormalization: (),
}
_ROW_WISE: dict[type, tuple[str, ...]] = {
    **WARPERS,
    bad_words.BadWordsLogitsProcessor: (),
    choices.ChoicesLogitsProcessor: (),
    bans.FastNoBadWordsLogitsProcessor: (),
    bans.FastSequenceBiasLogitsProcessor: (),
    repetition.FastEncoderNoRepeatNGramLogitsProcessor: ("encoder_input_ids",),
    repetition.FastNoRepeatNGramLogitsProcessor: (),
    repetition.FastRepetitionPenaltyLogitsProcessor: ("penalty", "prompt_ignore_length"),
    repetition.OccurrencePenaltyLogitsProcessor: ("presence", "frequency"),
    scope.ScopedNoRepeatNGramLogitsProcessor: ("places",),
    scope.ScopedRepetitionPenaltyLogitsProcessor: ("penalty", "places"),
    suppression.FastMinLengthLogitsProcessor: (),
    suppression.FastMinNewTokensLengthLogitsProcessor: (),
    suppression.FastSuppressTokensAtBeginLogitsProcessor: (),
    suppression.FastSuppressTokensLogitsProcessor: (),
    suppression.RowForcedEos: ("max_lengths",),
    transformers.ExponentialDecayLengthPenalty: (),
    transformers.ForcedBOSTokenLogitsProcessor: (),
    transformers.ForcedEOSTokenLogitsProcessor: (),
    transformers.InfNanRemoveLogitsProcessor: (),
    transformers.SuppressTokensAtBeginLogitsProcessor: (),
    transformers.SuppressTokensLogitsProcessor: (),
}


def is_row_wise(processor: Any) -> bool:
    return type(processor) in _ROW_WISE


def for_rows(processor: Any, rows: torch.Tensor, batch_size: int) -> Any:
    """A row-wise processor for a batch of `batch_size`, made for its `rows` alone."""
    names = [name for name in _ROW_WISE[type(processor)] if isinstance(getattr(processor, name), torch.Tensor)]
    if names:
        processor = copy.copy(processor)
    for name in names:
        values = getattr(processor, name).to(rows.device)
        if values.dim():  # one for each row, or for each input
            setattr(processor, name, values[rows // (batch_size // len(values))])
    return processor
