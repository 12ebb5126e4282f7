"""Swaps the stopping criteria that `generate` builds for ours."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import EosTokenCriteria, StopStringCriteria

from hf_fastgen.controls.processors.rows import is_among
from hf_fastgen.controls.stopping.eos import FastEosTokenCriteria
from hf_fastgen.controls.stopping.loops import LoopCriteria
from hf_fastgen.controls.stopping.stop_set import as_strings
from hf_fastgen.controls.stopping.stop_strings import FastStopStringCriteria, RowStopStrings
from hf_fastgen.options.per_row import PerRow, answer_forms, thinking_rows
from hf_fastgen.options.settings import PROMPT_END, TURN_END, entries_of
from hf_fastgen.text.thoughts import Thoughts
from hf_fastgen.text.turns import thought_format_of


def fast_criteria(build: Callable[..., list], arguments: dict[str, Any], per_row: PerRow, unread_length: int) -> list:
    """`build(**arguments)`, which is stock's `_get_stopping_criteria`, with our classes. The caller's own stay.

    No stop string may begin in the first `unread_length` tokens.
    """
    config, tokenizer = arguments["generation_config"], arguments.get("tokenizer")
    custom = arguments.get("stopping_criteria") or []
    light = copy.copy(config)
    if tokenizer is not None:  # without one, stock raises
        light.stop_strings = None
    criteria = build(**{**arguments, "generation_config": light})
    for criterion in criteria:
        if type(criterion) is EosTokenCriteria and not is_among(criterion, custom):
            criterion.__class__ = FastEosTokenCriteria
    custom_stops = [criterion for criterion in custom if isinstance(criterion, StopStringCriteria)]
    if any(getattr(criterion, "prompt_length", 0) < unread_length for criterion in custom_stops):
        raise ValueError(
            '`stop_scope="generated"` cannot change a criterion that is passed by hand. '
            f"Pass `stop_strings`, or a FastStopStringCriteria with `prompt_length={unread_length}`."
        )

    is_replaced = any(type(criterion) in (StopStringCriteria, FastStopStringCriteria) for criterion in custom_stops)
    stop_strings = None if is_replaced else config.stop_strings
    if row_strings := per_row.values("stop_strings", () if stop_strings is None else stop_strings):
        if tokenizer is None:
            raise ValueError("`per_row` has `stop_strings`, which need the model's tokenizer. Pass `tokenizer=`.")
        criteria.append(RowStopStrings(tokenizer, [as_strings(strings) for strings in row_strings], unread_length))
    elif stop_strings is not None:
        criteria.append(FastStopStringCriteria(tokenizer, stop_strings, unread_length))
    options = entries_of(config)
    if (row_strings or stop_strings is not None) and any(thinks := thinking_rows(options, per_row)):
        tags = thought_format_of(tokenizer, options).tags
        criteria[-1].skip_thoughts(Thoughts(tokenizer, tags, getattr(config, PROMPT_END, 0)), thinks)
    if (turn_end := getattr(config, TURN_END, None)) is not None:
        criteria.append(FastEosTokenCriteria(turn_end))
        criteria[-1].rows = torch.tensor([form is not None for form in answer_forms(options, per_row)], device="cpu")
    stops_loops = options.get("stop_on_loop", False)
    rows = per_row.values("stop_on_loop", stops_loops)
    if any(rows or [stops_loops]) and not config.is_assistant:
        criteria.append(LoopCriteria(getattr(config, PROMPT_END, 0), rows=rows))
    return criteria
