"""Workloads on `exact=False`: what it gains, and how far from float32 it is."""

import functools
from typing import Any

import torch

from bench.context import Context
from bench.generation import SMOL, generate_with
from bench.measure import INEXACT, Figure, Target, Workload
from bench.rounding import in_float32, part_at_a_tie

_PROMPTS, _LENGTH, _NEW_TOKENS = 3, 128, 32


def first_token(context: Context) -> Workload:
    model, tokenizer = context.load(SMOL)
    variants = generate_with(model, **context.articles(tokenizer, 1, 512), max_new_tokens=1)
    variants[INEXACT] = functools.partial(variants["fast"], exact=False)
    targets = [Target(under=INEXACT, at_least=2.2, precision="half")]
    return Workload(variants, torch.equal, targets, checks={INEXACT: functools.partial(part_at_a_tie, model)})


def _chosen(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(1).gather(1, ids[:, None])[:, 0]


@torch.no_grad()
def _log_probabilities(model: Any, text: torch.Tensor) -> torch.Tensor:
    """Of each token after the first: in float32, by stock, and by us. Both loops are made to follow the text."""
    prompt = text[None, :_LENGTH]
    options = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), "max_new_tokens": _NEW_TOKENS}
    options |= {"prefix_allowed_tokens_fn": lambda _, row: [int(text[len(row)])], "return_dict_in_generate": True}
    steps = model.generate(**options, output_logits=True).logits
    ours = generate_with(model, **options, output_logprobs="raw", prompt_logprobs=True)["fast"](exact=False)
    return torch.stack(
        [
            _chosen(in_float32(model)(text[None, :-1]).logits[0], text[1:]),
            _chosen(torch.cat([model(prompt).logits[0, :-1].float(), *steps]), text[1:]),
            torch.cat([ours.prompt_logprobs[0, 1:], ours.logprobs[0]]),
        ]
    )


def half_error(context: Context) -> Workload:
    model, tokenizer = context.load(SMOL)
    texts = context.articles(tokenizer, _PROMPTS, _LENGTH + _NEW_TOKENS).input_ids
    reference, *sides = torch.stack([_log_probabilities(model, text) for text in texts], 1)
    figures = []
    for part, columns in {"prompt": slice(-_NEW_TOKENS), "new": slice(-_NEW_TOKENS, None)}.items():
        stock, ours = ((side - reference)[:, columns].abs().mean().item() for side in sides)
        label = f"mean error of a {part} token's log-probability"
        figures += [Figure(f"stock, {label}", stock), Figure(f"{INEXACT}, {label}", ours, at_most=stock)]
    return Workload({}, torch.equal, figures=figures)


WORKLOADS = {"first-token-512": first_token, "half-error": half_error}
