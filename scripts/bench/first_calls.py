"""Workloads in which recording cannot pay, so it must cost nothing. Each run starts with no recordings."""

from collections.abc import Callable
from typing import Any

import torch

from bench.context import Context
from bench.generation import SMOL, generate_with
from bench.measure import NO_REPLAY, Target, Workload
from bench.rounding import batch_agreement
from hf_fastgen.runtime.replay.store import forget_recordings


def _unrecorded(model: Any, options: dict[str, Any], agree: Callable[[Any, Any], bool]) -> Workload:
    plain = generate_with(model, **options)

    def fast(**speed: Any) -> torch.Tensor:
        forget_recordings()
        return plain["fast"](**speed)

    target = Target("fast", NO_REPLAY, at_most=1.05, precision="any")
    return Workload({**plain, "fast": fast}, agree, [target], keeps_recordings=False)


def first_call(context: Context) -> Workload:
    model, tokenizer = context.load(SMOL)
    options = {**context.articles(tokenizer, 1, 16), "max_new_tokens": 4, "min_new_tokens": 4}
    return _unrecorded(model, options, torch.equal)


def many_rows(context: Context) -> Workload:
    """64 prompts of 8 tokens, cut from the running text so that they differ."""
    model, tokenizer = context.load(SMOL)
    ids = context.articles(tokenizer, 1, 512).input_ids.view(64, 8)
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 16, "min_new_tokens": 16}
    return _unrecorded(model, options, batch_agreement(model, options))


WORKLOADS = {"first-call": first_call, "64-rows": many_rows}
