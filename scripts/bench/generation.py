"""Workloads on whole `generate` calls."""

from collections.abc import Callable
from typing import Any

import torch

import hf_fastgen
from bench.context import Context
from bench.measure import Target, Workload

NO_SLOWER = Target(at_least=0.97)  # the rest is noise


def generate_with(model: Any, **options: Any) -> dict[str, Callable[[], Any]]:
    """Stock runs with no hook attached."""

    def fast() -> Any:
        with hf_fastgen.install():
            return model.generate(**options)

    return {"stock": lambda: model.generate(**options), "fast": fast}


def one_row(context: Context, **options: Any) -> Workload:
    model, tokenizer = context.load("distilbert/distilgpt2")
    variants = generate_with(model, **context.articles(tokenizer, 1, 16), max_new_tokens=32, **options)
    return Workload(variants, torch.equal, [NO_SLOWER])


WORKLOADS = {
    "one-row": one_row,
    "one-word": lambda context: one_row(context, bad_words_ids=[[968, 1971]]),
}
