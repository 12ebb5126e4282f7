"""Builds a call's processors, with those that `per_row` and the repetition options ask for."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedModel

from hf_fastgen.controls.processors import repetition, scope
from hf_fastgen.controls.processors.logit_bias import RowLogitBias
from hf_fastgen.controls.processors.replacements import fast_processors
from hf_fastgen.controls.processors.rows import as_column, is_among
from hf_fastgen.controls.processors.warpers import truncation
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.options.settings import PROMPT_END, Settings


class _Overridable(NamedTuple):
    """A setting of stock that a row may override."""

    off: float  # the value that changes nothing
    on: float  # any value that makes stock build the processor
    processor_class: type


_OVERRIDABLE = {
    "repetition_penalty": _Overridable(1.0, 2.0, repetition.FastRepetitionPenaltyLogitsProcessor),
    "temperature": _Overridable(1.0, 2.0, transformers.TemperatureLogitsWarper),
    "top_k": _Overridable(0, 1, truncation.FastTopKLogitsWarper),
    "top_p": _Overridable(1.0, 0.5, truncation.FastTopPLogitsWarper),
    "min_p": _Overridable(0.0, 0.5, truncation.FastMinPLogitsWarper),
}
_GUIDANCE = transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor
_PENALTIES = (
    _GUIDANCE,
    transformers.EncoderRepetitionPenaltyLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    repetition.OccurrencePenaltyLogitsProcessor,
)
_ALREADY_SCOPED = (scope.ScopedRepetitionPenaltyLogitsProcessor, scope.ScopedNoRepeatNGramLogitsProcessor)
_SCOPED = (transformers.RepetitionPenaltyLogitsProcessor, transformers.NoRepeatNGramLogitsProcessor)
# With any of these options, a prompt's padding does not count as repetition.
_SCOPING = {"presence_penalty", "frequency_penalty", "repetition_scope", "repetition_window", "per_row"}


def prompt_mask(model: PreTrainedModel, arguments: dict[str, Any]) -> torch.Tensor | None:
    name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    mask, length = (arguments.get("model_kwargs") or {}).get(name), arguments["input_ids_seq_length"]
    fits = isinstance(mask, torch.Tensor) and mask.dim() == 2 and 0 < length <= mask.shape[1]
    return mask[:, -length:] if fits else None  # type: ignore[index]


def after_penalties(processors: list) -> int:
    return max((place + 1 for place, item in enumerate(processors) if isinstance(item, _PENALTIES)), default=0)


def scope_of(options: dict[str, Any], length: int, mask: torch.Tensor | None) -> tuple[int, Any, torch.Tensor | None]:
    """The `prompt_length`, `window` and `attention_mask` of a processor with a `Scope`."""
    window = options.get("repetition_window")
    return (length, window, None) if options.get("repetition_scope") == "generated" else (0, window, mask)


def processors_for(
    model: PreTrainedModel, build: Callable[..., list], arguments: dict[str, Any], settings: Settings, per_row: PerRow
) -> list:
    """`build(**arguments)`, which is stock's `_get_logits_processor`, with our classes and each row's own values."""
    config = arguments["generation_config"]
    custom = arguments.get("logits_processor") or []
    length, device = arguments["input_ids_seq_length"], arguments.get("device")
    setattr(config, PROMPT_END, length)

    # Stock builds a processor for each setting that a row overrides, and the rows' values are put into it afterwards.
    overridden = {}
    stand_in = copy.copy(config)
    stand_in.do_sample = any(per_row.values("do_sample", config.do_sample) or [config.do_sample])
    for name, setting in _OVERRIDABLE.items():
        if values := per_row.values(name, setting.off if getattr(config, name) is None else getattr(config, name)):
            overridden[name] = values
            setattr(stand_in, name, setting.on)
    processors = fast_processors(build, {**arguments, "generation_config": stand_in})
    if config.is_assistant:  # it is passed the main model's processors
        return processors
    for name, values in overridden.items():
        _override(processors, custom, name, values, device)

    if any(biases := per_row.values("logit_bias", {}) or []):  # where stock has `sequence_bias`: first, after guidance
        is_guided = bool(processors) and isinstance(processors[0], _GUIDANCE)
        processors.insert(1 if is_guided else 0, RowLogitBias(biases, device))

    penalties: list[Any] = []
    for name in ("presence_penalty", "frequency_penalty"):
        value = float(settings.options.get(name, 0))
        values = per_row.values(name, value)
        penalties.append(as_column(values, torch.float32, device) if values else value)
    if any(isinstance(penalty, torch.Tensor) or penalty for penalty in penalties):
        processor = repetition.OccurrencePenaltyLogitsProcessor(*penalties, prompt_length=length)
        processors.insert(after_penalties(processors), processor)
    if not _SCOPING.isdisjoint(settings.options):
        _set_scopes(processors, custom, settings.options, length, prompt_mask(model, arguments))
    return processors


def _override(processors: list, custom: list, name: str, values: list, device: torch.device | None) -> None:
    """Gives each row's value to the processor that stock built for a setting. Without sampling there is no warper."""
    for place, item in enumerate(processors):
        if type(item) is _OVERRIDABLE[name].processor_class and not is_among(item, custom):
            if name == "top_k":
                processors[place] = truncation.RowTopK(as_column(values, torch.long, device), max(values))
            else:
                attribute = "penalty" if name == "repetition_penalty" else name
                setattr(item, attribute, as_column(values, torch.float32, device))
            return
    if name == "repetition_penalty":
        raise ValueError("`per_row` sets `repetition_penalty`, but a processor passed by hand takes its place.")


def _set_scopes(processors: list, custom: list, options: dict, length: int, mask: torch.Tensor | None) -> None:
    bounds = scope_of(options, length, mask)
    for place, item in enumerate(processors):
        if not isinstance(item, _SCOPED) or isinstance(item, _ALREADY_SCOPED):
            continue
        if is_among(item, custom):
            if options.get("repetition_scope") == "generated" or options.get("repetition_window"):
                raise ValueError(
                    f"`repetition_scope` and `repetition_window` cannot change the {type(item).__name__} that is "
                    "passed by hand. Set `repetition_penalty` or `no_repeat_ngram_size`, or pass a Scoped class."
                )
        elif isinstance(item, transformers.NoRepeatNGramLogitsProcessor):
            processors[place] = scope.ScopedNoRepeatNGramLogitsProcessor(item.ngram_size, *bounds)
        else:
            processors[place] = scope.ScopedRepetitionPenaltyLogitsProcessor(1.0, *bounds)
            processors[place].penalty = item.penalty  # may be a tensor, which the constructor refuses
