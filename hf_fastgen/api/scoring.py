"""`score`: the log-probabilities of continuations after their contexts."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_fastgen.api import patches
from hf_fastgen.planning import report
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.plan import MATMUL, NO_PREFIX, PREFIX_CACHE, PREFIX_ONCE
from hf_fastgen.runtime.cache.prefix_cache import PrefixCache
from hf_fastgen.runtime.kernels import matmul
from hf_fastgen.tasks.scoring.causal import CausalTree
from hf_fastgen.tasks.scoring.pairs import Pair, read_pairs
from hf_fastgen.tasks.scoring.plain import score_one_by_one
from hf_fastgen.tasks.scoring.plan import BATCHING, ENCODED_ONCE, plan_scoring, refuse_other_models
from hf_fastgen.tasks.scoring.scorer import Scorer
from hf_fastgen.tasks.scoring.seq2seq import score_seq2seq
from hf_fastgen.utils.iterables import progress_bar
from hf_fastgen.utils.reason import Paths, Reason


@dataclass(frozen=True, eq=False)
class Scores:
    """What `score` returns, with an entry for each pair. The tensors are on the CPU."""

    logprobs: torch.Tensor  # [pairs] the sum over each continuation's tokens
    token_logprobs: list[torch.Tensor]
    token_ids: list[list[int]]  # the tokens that were scored
    is_greedy: torch.Tensor  # [pairs] whether every token is the likeliest token in its place


def score(
    model: PreTrainedModel,
    contexts: Iterable[Any],
    continuations: Iterable[Any],
    tokenizer: Any = None,
    *,
    prefix_cache: PrefixCache | Literal[False] | None = None,
    fast_matmul: bool | None = None,
) -> Scores:
    """The log-probability of each continuation after its context, by a causal or sequence-to-sequence model.

    The two lists have equal lengths, and hold texts or token ids. A context may also be a chat. Texts and chats need
    the `tokenizer`. The speed options default to those of `install`, which need not be called.
    """
    with patches.attached():
        refuse_other_models(model)
        call = plan_scoring(model, {PREFIX_CACHE: prefix_cache, MATMUL: fast_matmul})
        return score_pairs(call, read_pairs(model, contexts, continuations, tokenizer))


def scoring_paths(
    model: PreTrainedModel, contexts: Any, continuations: Any, tokenizer: Any = None, **options: Any
) -> Paths:
    """The paths that `score` would take with these arguments. The model does not run."""
    inspect.signature(score).bind(model, contexts, continuations, **options)
    with patches.attached():
        refuse_other_models(model)
        call = plan_scoring(model, options)
        pairs = read_pairs(model, contexts, continuations, tokenizer)
        _steps(Scorer(call, pairs), pairs)
        return call.paths


def _steps(scorer: Scorer, pairs: list[Pair]) -> Iterator[int]:
    """Picks the passes, which run as the result is iterated. Closes the paths that these pairs have no use for."""
    paths = scorer.call.paths
    if paths[BATCHING] or not pairs:
        return score_one_by_one(scorer, pairs)
    if len(pairs) == 1:
        paths[BATCHING] = Reason("there is one pair", is_moot=True)
    if scorer.call.model.config.is_encoder_decoder:
        if len({pair.context.tobytes() for pair in pairs}) == len(pairs):
            paths[ENCODED_ONCE] = Reason("no two pairs have the same context", is_moot=True)
        return score_seq2seq(scorer, pairs)
    tree = CausalTree(scorer, pairs)
    if not tree.shares_prefix():
        paths[PREFIX_ONCE] = NO_PREFIX
    return tree.run()


def score_pairs(call: Call, pairs: list[Pair], is_quiet: bool = False) -> Scores:
    """Scores pairs that are already checked. Call it inside `patches.attached()`."""
    scorer = Scorer(call, pairs)
    is_one_by_one = bool(call.paths[BATCHING])
    steps = _steps(scorer, pairs)
    report.log_plan(call.model, call.paths)
    products = matmul.products(call.model, call.paths[MATMUL] is None, keeps_bits=False)
    bar = progress_bar([] if is_quiet else pairs, "Scoring", "pair")
    with torch.no_grad(), products, contextlib.closing(bar):
        for count in steps:
            bar.update(count)

    lengths = [len(pair.continuation) for pair in pairs]
    stock_tokens = sum(lengths)
    if not call.model.config.is_encoder_decoder:
        stock_tokens += sum(len(pair.context) - 1 for pair in pairs)
    counts = (0, 0) if is_one_by_one else (call.tally.fed, stock_tokens)
    report.publish(report.Report(call.paths, *counts))
    starts = scorer.starts[:-1]
    return Scores(
        logprobs=torch.from_numpy(np.add.reduceat(scorer.logprobs, starts, dtype=np.float64).astype(np.float32)),
        token_logprobs=list(torch.from_numpy(scorer.logprobs).split(lengths)),
        token_ids=[pair.continuation.tolist() for pair in pairs],
        is_greedy=torch.from_numpy(np.logical_and.reduceat(scorer.is_greedy, starts)),
    )
