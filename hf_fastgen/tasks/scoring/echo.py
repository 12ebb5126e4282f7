"""Scores each token of a prompt, and finds the likeliest tokens in its place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.planning.plan import MATMUL
from hf_fastgen.runtime.kernels import matmul
from hf_fastgen.tasks.scoring.head import split_pass, whole_pass
from hf_fastgen.tasks.scoring.plan import HEAD, device_of, plan_scoring
from hf_fastgen.utils import compat


class TokenScore(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, each with its log-probability


def score_prompt(model: Any, prompt: Sequence[int], top: int) -> list[TokenScore]:
    """Has an entry for each token but the first. The prompt gets one plain pass, so no company changes its bits."""
    if len(prompt) < 2:
        return []
    call = plan_scoring(model, {})
    ids = torch.tensor([prompt], device=device_of(model))
    inputs = {"input_ids": ids[:, :-1], "attention_mask": torch.ones_like(ids[:, 1:]), "return_dict": True}
    if compat.takes_input(model, "use_cache"):
        inputs["use_cache"] = False
    columns = torch.arange(1 - len(prompt), 0, device=ids.device)
    scores: list[TokenScore] = []
    with torch.no_grad(), matmul.products(model, call.paths[MATMUL] is None, keeps_bits=True):
        logits_at = (whole_pass if call.paths[HEAD] else split_pass)(call, inputs)
        for part in columns.split(max(call.facts.most_logits // call.facts.vocabulary, 1)):
            logprobs = logits_at(torch.stack([torch.zeros_like(part), part])).log_softmax(1, dtype=torch.float32)
            chosen = logprobs.gather(1, ids[0, part, None].to(logprobs.device))[:, 0]
            values, tokens = largest(logprobs, top)
            for logprob, *best in zip(chosen.tolist(), tokens.tolist(), values.tolist(), strict=True):
                scores.append(TokenScore(logprob, list(zip(*best, strict=True))))
    return scores
