"""Adds DRY, top-nσ and XTC to a call's list."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_fastgen.controls.processors import dry
from hf_fastgen.controls.processors.build import after_penalties, prompt_mask, scope_of
from hf_fastgen.controls.processors.rows import as_column, first_warper, is_warper
from hf_fastgen.controls.processors.warpers import xtc
from hf_fastgen.controls.processors.warpers.sigma import TopNSigmaLogitsWarper
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.utils.warning import warn


@dataclass(frozen=True)
class RowOptions:
    """A call's options, as each row has them."""

    options: dict[str, Any]
    per_row: PerRow
    device: torch.device | None

    def each(self, name: str, default: Any = None) -> list[Any]:
        """One value for each row, or a single one if there is no `per_row`."""
        value = self.options.get(name, default)
        return self.per_row.values(name, value) or [value] * max(len(self.per_row.rows), 1)

    def column(self, values: list[Any], dtype: torch.dtype) -> torch.Tensor:
        return as_column(values, dtype, self.device)

    def value(self, name: str, default: Any, dtype: torch.dtype = torch.float32) -> Any:
        """A number, or a tensor [rows, 1] if rows differ."""
        values = self.each(name, default)
        if len(set(values)) > 1:
            return self.column(values, dtype)
        return float(values[0]) if dtype.is_floating_point else values[0]  # torch takes no int beyond int64

    def warn_unused(self, name: str, needed: str) -> None:
        if any(value is not None for value in self.each(name)):
            warn(f"`{name}` has no effect without {needed}.")


def add_controls(
    processors: list,
    arguments: dict[str, Any],
    rows: RowOptions,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
) -> None:
    if any(rows.each("dry_multiplier")):
        processor = dry.DRYLogitsProcessor(
            rows.value("dry_multiplier", 0),
            tokenizer,
            rows.value("dry_base", dry.BASE),
            rows.value("dry_allowed_length", dry.ALLOWED_LENGTH, torch.long),
            rows.options.get("dry_sequence_breakers", dry.BREAKERS),
            *scope_of(rows.options, arguments["input_ids_seq_length"], prompt_mask(model, arguments)),
        )
        processors.insert(after_penalties(processors), processor)
    _add_warpers(processors, arguments.get("logits_processor") or [], arguments["generation_config"], rows)


def _add_warpers(processors: list, custom: list, config: GenerationConfig, rows: RowOptions) -> None:
    is_sampled = rows.each("do_sample", config.do_sample)
    eos_count = 1 if config._eos_token_tensor is None else config._eos_token_tensor.numel()
    min_kept = eos_count + 1 if config.num_beams > 1 else 1  # as in stock's warpers: each beam needs a way to go on

    def is_used(name: str) -> bool:
        return any(value > 0 and sampled for value, sampled in zip(rows.each(name, 0), is_sampled, strict=True))

    start = end = first_warper(processors, custom)
    while end < len(processors) and _is_cut(processors[end]):
        end += 1
    if is_used("xtc_probability"):
        probability, threshold = rows.value("xtc_probability", 0), rows.value("xtc_threshold", xtc.THRESHOLD)
        processors.insert(end, xtc.XTCLogitsWarper(probability, threshold, min_kept))
        if min(rows.each("xtc_threshold", xtc.THRESHOLD)) > 0.5:
            warn("`xtc_probability` has no effect without an `xtc_threshold` of 0.5 or less.")
    if is_used("top_n_sigma"):  # first, since it measures all scores. The temperature does not change what it keeps
        processors.insert(start, TopNSigmaLogitsWarper(rows.value("top_n_sigma", 0), min_kept))


def _is_cut(item: Any) -> bool:
    return type(item) is not transformers.LogitNormalization and (is_warper(item) or "TopH" in type(item).__name__)
