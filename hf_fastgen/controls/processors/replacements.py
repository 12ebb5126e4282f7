"""Swaps the processors that `generate` builds for ours.

Stock still decides which ones a call has, and their order. A replacement is made from the stock instance's
attributes, so it follows whatever the installed version put there.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    EncoderNoRepeatNGramLogitsProcessor,
    NoBadWordsLogitsProcessor,
    SequenceBiasLogitsProcessor,
)

from hf_fastgen.controls.processors import bans, repetition, suppression
from hf_fastgen.controls.processors.rows import is_among, is_fastgen
from hf_fastgen.controls.processors.warpers import truncation

# These keep stock's constructor and attributes.
_SAME_ATTRIBUTES = {
    fast.__base__: fast
    for fast in (
        repetition.FastNoRepeatNGramLogitsProcessor,
        repetition.FastRepetitionPenaltyLogitsProcessor,
        suppression.FastMinLengthLogitsProcessor,
        suppression.FastMinNewTokensLengthLogitsProcessor,
        suppression.FastSuppressTokensAtBeginLogitsProcessor,
        suppression.FastSuppressTokensLogitsProcessor,
        truncation.FastMinPLogitsWarper,
        truncation.FastTopKLogitsWarper,
        truncation.FastTopPLogitsWarper,
        truncation.FastTypicalLogitsWarper,
    )
}


def fast_processors(build: Callable[..., list], arguments: dict[str, Any]) -> list:
    """`build(**arguments)`, which is stock's `_get_logits_processor`, with our classes. The caller's own stay."""
    config = arguments["generation_config"]
    encoder_ids: Any = arguments.get("encoder_input_ids")
    builders: dict[type, Callable[[], Any]] = {}

    # Where stock's constructor is the slow part, it gets a stand-in that only marks the place.
    light = copy.copy(config)
    stand_ins = {**arguments, "generation_config": light}
    if config.sequence_bias is not None:
        light.sequence_bias = {(0,): 0.0}
        builders[SequenceBiasLogitsProcessor] = lambda: bans.FastSequenceBiasLogitsProcessor(config.sequence_bias)
    if config.bad_words_ids is not None:
        light.bad_words_ids = [[0, 0]]
        builders[NoBadWordsLogitsProcessor] = lambda: bans.FastNoBadWordsLogitsProcessor(
            config.bad_words_ids, config._eos_token_tensor
        )
    if config.encoder_no_repeat_ngram_size and are_token_ids(encoder_ids):
        if config.encoder_repetition_penalty in (None, 1.0):
            stand_ins["encoder_input_ids"] = encoder_ids.amin().view(1, 1)  # stock looks for negative ids
        builders[EncoderNoRepeatNGramLogitsProcessor] = lambda: repetition.FastEncoderNoRepeatNGramLogitsProcessor(
            config.encoder_no_repeat_ngram_size, encoder_ids
        )

    processors = build(**stand_ins)
    for place, processor in enumerate(processors):
        if is_among(processor, arguments.get("logits_processor") or []):
            continue
        if type(processor) in builders:
            processors[place] = builders[type(processor)]()
        elif type(processor) in _SAME_ATTRIBUTES:
            processor.__class__ = _SAME_ATTRIBUTES[type(processor)]
    return processors


def are_token_ids(inputs: Any) -> bool:
    is_matrix = isinstance(inputs, torch.Tensor) and inputs.dim() == 2
    return is_matrix and inputs.numel() > 0 and not inputs.is_floating_point()


def with_own_in_place(built: list, custom: list) -> list:
    """Put each of our classes that the caller passed where stock would put the class that it replaces."""
    by_stock_class = {type(item).__base__: item for item in reversed(custom) if is_fastgen(item)}
    return type(built)(by_stock_class.get(type(item), item) for item in built)
