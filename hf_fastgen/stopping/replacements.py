"""Swaps the stopping criteria that `generate` builds for ours."""

import copy
from collections.abc import Callable
from typing import Any

from transformers import EosTokenCriteria, StopStringCriteria

from hf_fastgen.stopping.eos import FastEosTokenCriteria
from hf_fastgen.stopping.stop_strings import FastStopStringCriteria


def fast_criteria(build: Callable[..., list], arguments: dict[str, Any]) -> list:
    """`build(**arguments)`, which is stock's `_get_stopping_criteria`, with our classes. The caller's own stay."""
    config, tokenizer = arguments["generation_config"], arguments.get("tokenizer")
    own = arguments.get("stopping_criteria") or []
    light = copy.copy(config)
    if tokenizer is not None:  # without one, stock raises
        light.stop_strings = None
    criteria = build(**{**arguments, "generation_config": light})
    for criterion in criteria:
        if type(criterion) is EosTokenCriteria and not any(criterion is other for other in own):
            criterion.__class__ = FastEosTokenCriteria
    has_own = any(type(criterion) in (StopStringCriteria, FastStopStringCriteria) for criterion in own)
    if config.stop_strings is not None and not has_own:
        criteria.append(FastStopStringCriteria(tokenizer, config.stop_strings))
    return criteria
