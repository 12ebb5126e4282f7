"""Builds a call's processors, with those that `per_row` and the repetition options ask for."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from hf_fastgen.controls.processors import repetition, scope
from hf_fastgen.controls.processors.logit_bias import RowLogitBias
from hf_fastgen.controls.processors.replacements import fast_processors
from hf_fastgen.controls.processors.warpers import truncation
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.options.settings import PROMPT_END, Settings

# For each option that a row may override: its value when off, one that makes stock build its class, and that class.
_OVERRIDABLE: dict[str, tuple[float, float, type]] = {
    "repetition_penalty": (1.0, 2.0, repetition.FastRepetitionPenaltyLogitsProcessor),
    "temperature": (1.0, 2.0, transformers.TemperatureLogitsWarper),
    "top_k": (0, 1, truncation.FastTopKLogitsWarper),
    "top_p": (1.0, 0.5, truncation.FastTopPLogitsWarper),
    "min_p": (0.0, 0.5, truncation.FastMinPLogitsWarper),
}
_PENALTIES = (
    transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor,
    transformers.EncoderRepetitionPenaltyLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    repetition.OccurrencePenaltyLogitsProcessor,
)
_ALREADY_SCOPED = (scope.ScopedRepetitionPenaltyLogitsProcessor, scope.ScopedNoRepeatNGramLogitsProcessor)
_SCOPED = (transformers.RepetitionPenaltyLogitsProcessor, transformers.NoRepeatNGramLogitsProcessor)
# With any of these, padding is no repetition.
_SCOPING = {"presence_penalty", "frequency_penalty", "repetition_scope", "repetition_window", "per_row"}


def prompt_mask(model: PreTrainedModel, arguments: dict[str, Any]) -> torch.Tensor | None:
    name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    mask, length = (arguments.get("model_kwargs") or {}).get(name), arguments["input_ids_seq_length"]
    fits = isinstance(mask, torch.Tensor) and mask.dim() == 2 and 0 < length <= mask.shape[1]
    return mask[:, -length:] if fits else None  # type: ignore[index]


def after_penalties(processors: list) -> int:
    return max((place + 1 for place, item in enumerate(processors) if isinstance(item, _PENALTIES)), default=0)


def scope_of(options: dict[str, Any], length: int, mask: torch.Tensor | None) -> tuple[int, Any, torch.Tensor | None]:
    """The last three arguments of a processor with a `Scope`."""
    window = options.get("repetition_window")
    return (length, window, None) if options.get("repetition_scope") == "generated" else (0, window, mask)


def processors_for(
    model: PreTrainedModel, build: Callable[..., list], arguments: dict[str, Any], settings: Settings, per_row: PerRow
) -> list:
    config, own = arguments["generation_config"], arguments.get("logits_processor") or []
    length = arguments["input_ids_seq_length"]

    def column(values: list[Any], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype)[:, None].to(arguments.get("device"))

    setattr(config, PROMPT_END, length)
    overridden = {}
    stand_in = copy.copy(config)
    stand_in.do_sample = any(per_row.values("do_sample", config.do_sample) or [config.do_sample])
    for name, (off, on, _) in _OVERRIDABLE.items():
        if values := per_row.values(name, off if getattr(config, name) is None else getattr(config, name)):
            overridden[name] = values
            setattr(stand_in, name, on)
    processors = fast_processors(build, {**arguments, "generation_config": stand_in})
    if config.is_assistant:  # it is passed the main model's processors
        return processors

    for name, values in overridden.items():
        built = [
            place
            for place, processor in enumerate(processors)
            if type(processor) is _OVERRIDABLE[name][2] and not any(processor is other for other in own)
        ]
        if name == "repetition_penalty":
            if not built:
                raise ValueError("`per_row` sets `repetition_penalty`, but a processor passed by hand takes its place.")
            processors[built[0]].penalty = column(values)
        elif built and name == "top_k":
            processors[built[0]] = truncation.RowTopK(column(values, torch.long), max(values))
        elif built:  # a batch in which no row samples has no warpers
            setattr(processors[built[0]], name, column(values))

    if any(biases := per_row.values("logit_bias", {}) or []):  # where stock has `sequence_bias`: first, after guidance
        is_guided = bool(processors) and isinstance(processors[0], _PENALTIES[0])
        processors.insert(is_guided, RowLogitBias(biases, arguments.get("device")))

    penalties: list[Any] = []
    for name in ("presence_penalty", "frequency_penalty"):
        value = float(settings.options.get(name, 0))
        penalties.append(column(values) if (values := per_row.values(name, value)) else value)
    if any(isinstance(penalty, torch.Tensor) or penalty for penalty in penalties):
        processor = repetition.OccurrencePenaltyLogitsProcessor(*penalties, prompt_length=length)
        processors.insert(after_penalties(processors), processor)
    if not _SCOPING.isdisjoint(settings.options):
        _set_scopes(processors, own, settings.options, length, prompt_mask(model, arguments))
    return processors


def _set_scopes(processors: list, own: list, options: dict[str, Any], length: int, mask: torch.Tensor | None) -> None:
    is_generated, window = options.get("repetition_scope") == "generated", options.get("repetition_window")
    bounds = scope_of(options, length, mask)
    for place, item in enumerate(processors):
        if not isinstance(item, _SCOPED) or isinstance(item, _ALREADY_SCOPED):
            continue
        if any(item is other for other in own):
            if is_generated or window:
                raise ValueError(
                    f"`repetition_scope` and `repetition_window` cannot change the {type(item).__name__} that is "
                    "passed by hand. Set `repetition_penalty` or `no_repeat_ngram_size`, or pass a Scoped class."
                )
        elif isinstance(item, transformers.NoRepeatNGramLogitsProcessor):
            processors[place] = scope.ScopedNoRepeatNGramLogitsProcessor(item.ngram_size, *bounds)
        else:
            processors[place] = scope.ScopedRepetitionPenaltyLogitsProcessor(1.0, *bounds)
            processors[place].penalty = item.penalty  # may be a tensor, which the constructor refuses
