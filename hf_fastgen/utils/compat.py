"""The only code that knows how transformers versions differ."""

import contextlib
import functools
import inspect
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
    SequenceBiasLogitsProcessor,
)
from transformers.generation import utils as generation

OLDEST_TESTED, NEWEST_TESTED = "4.57.6", "5.27.1"


@functools.cache
def warn_if_untested(version: str) -> None:
    """Warn, once per process, about a version outside the tested range."""
    if not Version(OLDEST_TESTED) <= Version(version) <= Version(NEWEST_TESTED):
        warnings.warn(
            f"hf_fastgen is tested with transformers {OLDEST_TESTED} to {NEWEST_TESTED}, but {version} is installed. "
            "Compare an answer with `fastgen=False` before you rely on it.",
            stacklevel=4,
        )


def installed_version() -> str:
    return transformers.__version__


def _bias_matches_whole_input() -> bool:
    with torch.device("cpu"):
        return bool(SequenceBiasLogitsProcessor({(1, 0): 1.0})(torch.tensor([[1]]), torch.zeros(1, 2))[0, 0])


# Older versions skip a biased sequence whose prefix is all of `input_ids`.
BIAS_MATCHES_WHOLE_INPUT = _bias_matches_whole_input()

# The keyword that `generate` passes a cache by, which is also its key in the output, and then the older ones.
CACHE_NAMES: list[str] = generation.ALL_CACHE_NAMES
CACHE = CACHE_NAMES[0]
_HAS_PREFILL = hasattr(GenerationMixin, "_prefill")
_TAKES_LENGTH = "next_sequence_length" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
RETURNED_CACHES = CACHE_NAMES if _HAS_PREFILL else [CACHE]
REORDERED_CACHES = CACHE_NAMES if _TAKES_LENGTH else [CACHE]
STREAMS_BEFORE_CRITERIA = not hasattr(generation, "StopCheck")
# Whether beam sampling ranks its candidates by score. Older versions keep them in the order drawn.
SORTS_BEAM_SAMPLES = "sort" in GenerationMixin._get_top_k_continuations.__code__.co_names
RUN_ENCODER = "_prepare_text_encoder_decoder_kwargs_for_generation"
if not hasattr(GenerationMixin, RUN_ENCODER):
    RUN_ENCODER = "_prepare_encoder_decoder_kwargs_for_generation"
# Newer versions encode images and audio before the loop.
ENCODE_MEDIA = [name for name in ("_maybe_prepare_encoder_kwargs_for_generation",) if hasattr(GenerationMixin, name)]
DEFERS_STOP_CHECK = hasattr(generation, "DeferredStopCheck")


def ensure_cache(model: PreTrainedModel, model_kwargs: dict[str, Any]) -> None:
    """transformers 5.0 leaves it to the model to make its cache, in the first pass."""
    if all(model_kwargs.get(name) is None for name in CACHE_NAMES):
        config = model.config.get_text_config(decoder=True)
        own, cross = DynamicCache(config=config), DynamicCache(config=config)
        model_kwargs[CACHE] = EncoderDecoderCache(own, cross) if model.config.is_encoder_decoder else own


def first_forward(
    model: PreTrainedModel, input_ids: torch.Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]
) -> Any:
    """Run the prompt. May add to `model_kwargs`."""
    if _HAS_PREFILL:
        return model._prefill(input_ids, config, model_kwargs)
    model._get_initial_cache_position(input_ids.shape[1], input_ids.device, model_kwargs)
    return model(**model.prepare_inputs_for_generation(input_ids, **model_kwargs), return_dict=True)


def next_forward(
    model: PreTrainedModel, forward: Callable, input_ids: torch.Tensor, model_kwargs: dict[str, Any]
) -> Any:
    """Run the last token of `input_ids`, or all of them if there is no cache."""
    length = {"next_sequence_length": 1 if model_kwargs["use_cache"] else None} if _TAKES_LENGTH else {}
    return forward(**model.prepare_inputs_for_generation(input_ids, **length, **model_kwargs), return_dict=True)


@functools.cache
def _parameters(forward: Callable) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def takes_input(model: PreTrainedModel, name: str) -> bool:
    return name in _parameters(type(model).forward)


def decoding_context(model: PreTrainedModel) -> contextlib.AbstractContextManager:
    """What stock's sampling loop enters after the prompt."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()


@functools.cache
def nearest_tables(path: Path) -> list[dict[str, Any]]:
    """Reads a file with a table for each tested version, and returns the two that are nearest to ours."""
    tables = {Version(version): table for version, table in json.loads(path.read_text(encoding="utf-8")).items()}
    installed = Version(installed_version())
    below = max((version for version in tables if version <= installed), default=min(tables))
    above = min((version for version in tables if version >= installed), default=max(tables))
    return [tables[below], tables[above]]
