"""Adds the processors that the new options ask for."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers

from hf_fastgen.options import PerRow, Settings
from hf_fastgen.processors import repetition, truncation
from hf_fastgen.processors.replacements import fast_processors

# For each option that a row may override: its value when off, one that makes stock build its class, and that class.
_OVERRIDABLE: dict[str, tuple[float, float, type]] = {
    "repetition_penalty": (1.0, 2.0, repetition.FastRepetitionPenaltyLogitsProcessor),
    "temperature": (1.0, 2.0, transformers.TemperatureLogitsWarper),
    "top_k": (0, 1, truncation.FastTopKLogitsWarper),
    "top_p": (1.0, 0.5, truncation.FastTopPLogitsWarper),
    "min_p": (0.0, 0.5, truncation.FastMinPLogitsWarper),
}
_BEFORE_PENALTIES = (
    transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor,
    transformers.EncoderRepetitionPenaltyLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
)


def processors_for(build: Callable[..., list], arguments: dict[str, Any], settings: Settings, per_row: PerRow) -> list:
    config, own = arguments["generation_config"], arguments.get("logits_processor") or []

    def column(values: list[Any], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype)[:, None].to(arguments.get("device"))

    overridden = {}
    stand_in = copy.copy(config)
    stand_in.do_sample = any(per_row.values("do_sample", config.do_sample) or [config.do_sample])
    for name, (off, on, _) in _OVERRIDABLE.items():
        if values := per_row.values(name, off if getattr(config, name) is None else getattr(config, name)):
            overridden[name] = values
            setattr(stand_in, name, on)
    processors = fast_processors(build, {**arguments, "generation_config": stand_in})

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

    penalties: list[Any] = []
    for name in ("presence_penalty", "frequency_penalty"):
        value = float(settings.options.get(name, 0))
        penalties.append(column(values) if (values := per_row.values(name, value)) else value)
    is_passed = any(type(processor) is repetition.OccurrencePenalties for processor in own)  # as to an assistant
    if not is_passed and any(isinstance(penalty, torch.Tensor) or penalty for penalty in penalties):
        earlier = [place for place, processor in enumerate(processors) if isinstance(processor, _BEFORE_PENALTIES)]
        processor = repetition.OccurrencePenalties(penalties[0], penalties[1], arguments["input_ids_seq_length"])
        processors.insert(max(earlier, default=-1) + 1, processor)
    return processors
