"""Workloads with an `assistant_model`."""

import functools
from typing import Any

import hf_fastgen
from bench.context import Context
from bench.measure import Figure, Target, Workload
from bench.tally import Tally

_ALONE, _TOKENS = "no assistant", 48


def _tokens_a_pass(tally: Tally, replies: list[list[int]]) -> list[Figure]:
    """The tokens that each row gets from a pass of the model. It fails if the assistant was left out."""
    assert tally.took("assistant_model") and tally.assistant_passes, "the assistant did not run"
    return [Figure("tokens a pass", _TOKENS / (tally.passes + 1)), Figure("assistant's passes", tally.assistant_passes)]


def assisted(context: Context, rows: int) -> Workload:
    """Stock takes one row a call."""
    model, tokenizer = context.load("openai-community/gpt2-large")
    assistant, _ = context.load("distilbert/distilgpt2")
    sentences = context.sentences(rows)
    singles = [tokenizer(sentence, return_tensors="pt").to(context.device) for sentence in sentences]
    batch = tokenizer(sentences, padding=True, return_tensors="pt").to(context.device)

    def run(inputs: Any, **options: Any) -> list[list[int]]:
        return model.generate(**inputs, max_new_tokens=_TOKENS, min_new_tokens=_TOKENS, **options)[
            :, -_TOKENS:
        ].tolist()

    def stock() -> list[list[int]]:
        return [run(one, assistant_model=assistant)[0] for one in singles]

    def ours(assistant_model: Any) -> list[list[int]]:
        with hf_fastgen.install():
            return run(batch, assistant_model=assistant_model)

    variants = {"stock": stock, "fast": functools.partial(ours, assistant), _ALONE: functools.partial(ours, None)}
    targets = [Target(at_least=1), Target("fast", _ALONE, at_most=1.05)]
    return Workload(variants, list.__eq__, targets, count=_tokens_a_pass, checks={_ALONE: list.__eq__})


WORKLOADS = {"assisted": functools.partial(assisted, rows=1), "assisted-8": functools.partial(assisted, rows=8)}
