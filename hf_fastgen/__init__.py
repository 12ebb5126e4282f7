"""Faster `generate()` and fill-mask for Hugging Face transformers. Importing this package changes nothing."""

import sys

from hf_fastgen import released_paths
from hf_fastgen.api.explanation import explain
from hf_fastgen.api.plugin import install, uninstall
from hf_fastgen.api.scoring import Scores, score
from hf_fastgen.api.streaming import stream
from hf_fastgen.config import FastGenerationConfig
from hf_fastgen.controls.constraints.choices.processor import ChoicesLogitsProcessor
from hf_fastgen.controls.constraints.grammar.processor import GrammarLogitsProcessor
from hf_fastgen.controls.constraints.thinking import ThinkingBudgetLogitsProcessor
from hf_fastgen.controls.constraints.words.bad_words import BadWordsLogitsProcessor
from hf_fastgen.controls.processors.bans import FastNoBadWordsLogitsProcessor, FastSequenceBiasLogitsProcessor
from hf_fastgen.controls.processors.dry import DRYLogitsProcessor
from hf_fastgen.controls.processors.repetition import (
    FastEncoderNoRepeatNGramLogitsProcessor,
    FastNoRepeatNGramLogitsProcessor,
    FastRepetitionPenaltyLogitsProcessor,
    OccurrencePenaltyLogitsProcessor,
)
from hf_fastgen.controls.processors.scope import (
    ScopedNoRepeatNGramLogitsProcessor,
    ScopedRepetitionPenaltyLogitsProcessor,
)
from hf_fastgen.controls.processors.suppression import (
    FastMinLengthLogitsProcessor,
    FastMinNewTokensLengthLogitsProcessor,
    FastSuppressTokensAtBeginLogitsProcessor,
    FastSuppressTokensLogitsProcessor,
)
from hf_fastgen.controls.processors.warpers.sigma import TopNSigmaLogitsWarper
from hf_fastgen.controls.processors.warpers.truncation import (
    FastMinPLogitsWarper,
    FastTopKLogitsWarper,
    FastTopPLogitsWarper,
    FastTypicalLogitsWarper,
)
from hf_fastgen.controls.processors.warpers.xtc import XTCLogitsWarper
from hf_fastgen.controls.stopping.eos import FastEosTokenCriteria
from hf_fastgen.controls.stopping.loops import LoopCriteria
from hf_fastgen.controls.stopping.stop_strings import FastStopStringCriteria
from hf_fastgen.engine.beam.legacy import BeamSearchScorer
from hf_fastgen.engine.beam.merging import PrefixMerger
from hf_fastgen.engine.beam.scorer import FastBeamScorer
from hf_fastgen.engine.beam.state import BeamResult, BeamState
from hf_fastgen.runtime.cache.prefix_cache import PrefixCache
from hf_fastgen.tasks.fill_mask.pipeline import FastFillMaskPipeline

__version__ = "0.4.0"

__all__ = [
    "BadWordsLogitsProcessor",
    "BeamResult",
    "BeamSearchScorer",
    "BeamState",
    "ChoicesLogitsProcessor",
    "DRYLogitsProcessor",
    "FastBeamScorer",
    "FastEncoderNoRepeatNGramLogitsProcessor",
    "FastEosTokenCriteria",
    "FastFillMaskPipeline",
    "FastGenerationConfig",
    "FastMinLengthLogitsProcessor",
    "FastMinNewTokensLengthLogitsProcessor",
    "FastMinPLogitsWarper",
    "FastNoBadWordsLogitsProcessor",
    "FastNoRepeatNGramLogitsProcessor",
    "FastRepetitionPenaltyLogitsProcessor",
    "FastSequenceBiasLogitsProcessor",
    "FastStopStringCriteria",
    "FastSuppressTokensAtBeginLogitsProcessor",
    "FastSuppressTokensLogitsProcessor",
    "FastTopKLogitsWarper",
    "FastTopPLogitsWarper",
    "FastTypicalLogitsWarper",
    "GrammarLogitsProcessor",
    "LoopCriteria",
    "OccurrencePenaltyLogitsProcessor",
    "PrefixCache",
    "PrefixMerger",
    "ScopedNoRepeatNGramLogitsProcessor",
    "ScopedRepetitionPenaltyLogitsProcessor",
    "Scores",
    "ThinkingBudgetLogitsProcessor",
    "TopNSigmaLogitsWarper",
    "XTCLogitsWarper",
    "explain",
    "install",
    "score",
    "stream",
    "uninstall",
]

released_paths.register(sys.modules[__name__])
