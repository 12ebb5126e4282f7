"""Scoring given continuations, against lm-eval."""

import functools
import random
from collections.abc import Callable
from typing import Any

import torch

import hf_fastgen
from bench.context import Context
from bench.generation import SMOL
from bench.measure import Target, Workload
from bench.rounding import in_float32, is_half


def _pairs(context: Context, tokenizer: Any, count: int) -> list[tuple[str, str]]:
    """Contexts of 100 to 200 tokens behind one header of 256, each with 4 endings of 5 to 20."""
    pick, words = random.Random(0), context.text.split()

    def passage(first: int, tokens: int) -> str:
        text = "".join(" " + words[(first + index) % len(words)] for index in range(tokens))
        return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:tokens]).rstrip()

    header, pairs = passage(0, 256).lstrip(), []
    for first in pick.sample(range(max(len(words), count)), count):
        question = header + passage(first, pick.randint(100, 200))
        pairs += [(question, passage(pick.randrange(len(words)), pick.randint(5, 20))) for _ in range(4)]
    return pairs


def multiple_choice(context: Context, count: int = 32) -> Workload:
    """lm-eval's `hf` at three batch sizes, of which "stock" has the middle one. The target holds against each."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from hf_fastgen.lm_eval import FastHFLM

    model, tokenizer = context.load(SMOL)
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in _pairs(context, tokenizer, context.part_of(count))]

    def answers(harness: Any) -> torch.Tensor:
        return torch.tensor([value for value, _ in harness.loglikelihood(requests, disable_tqdm=True)])

    def stock(batch_size: int) -> Callable[[], torch.Tensor]:
        return functools.partial(answers, HFLM(model, tokenizer=tokenizer, batch_size=batch_size))

    ours = FastHFLM(model, tokenizer=tokenizer)

    def fast(**speed: Any) -> torch.Tensor:
        with hf_fastgen.install(**speed):
            return answers(ours)

    def agree(theirs: torch.Tensor, found: torch.Tensor) -> bool:
        if not is_half(model):
            return bool((theirs - found).abs().max() <= 1e-3)
        # On all pairs, since the errors of one context's endings go together.
        exact = answers(HFLM(in_float32(model), tokenizer=tokenizer))
        their_error, our_error = ((values - exact).abs().mean() for values in (theirs, found))
        # lm-eval also sums in half precision, which keeps three digits.
        return bool(our_error <= 1.5 * their_error) and torch.allclose(found, theirs, rtol=0.03, atol=1)

    middle, *others = (4, 1, 16) if context.device.type == "cpu" else (32, 8, 128)
    variants = {"stock": stock(middle), **{f"stock, batches of {size}": stock(size) for size in others}}
    targets = [Target(name, at_least=4, precision="any") for name in variants]
    return Workload({**variants, "fast": fast}, agree, targets)


WORKLOADS = {"multiple-choice": multiple_choice}
