"""Runs the passes of a `Prefill`."""

import functools

import numpy as np
import torch

from hf_fastgen.runtime.cache.states import joined, row_of
from hf_fastgen.runtime.runner.feeders import DirectFeeder
from hf_fastgen.runtime.runner.feeding import Node, Prefill
from hf_fastgen.runtime.runner.inputs import last_tokens
from hf_fastgen.runtime.runner.logprobs import logprobs_of


def slots_for(prefill: Prefill) -> int:
    """Enough slots for one pool to hold all the prompts."""
    loaded = {segment: len(segment.tokens) for hit in prefill.hits for segment, _ in hit.segments}
    longest = max(map(len, prefill.prompts))
    fed = sum(node.end - node.start for nodes in prefill.passes for node in nodes)
    return fed + sum(min(count, longest) for count in loaded.values())


def run_prefill(feeder: DirectFeeder, prefill: Prefill, logprobs: torch.Tensor | None) -> torch.Tensor:
    """Each prompt's next logits [prompts, vocabulary]. Fills `logprobs` [prompts, length], padded at the left."""
    cache, prompts = feeder.cache, prefill.prompts
    cache.load([hit.segments for hit in prefill.hits])
    empty_state = cache.state
    is_recurrent = bool(empty_state)
    states = [hit.state or empty_state for hit in prefill.hits] or [empty_state] * len(prompts)
    results: dict[int, torch.Tensor] = {}
    for nodes in prefill.passes:
        rows = np.array([node.prompts[0] for node in nodes])  # a node's first prompt is fed for all of them
        ends = np.array([node.end for node in nodes])
        width = max(node.end - node.start for node in nodes)
        if is_recurrent:
            cache.state = joined([states[row] for row in rows])
            cache.count_state(nodes[0].start)
        tokens = torch.from_numpy(last_tokens([prompts[row] for row in rows], ends, width)).to(cache.device)
        with prefill.adapters.serving(rows):
            logits = feeder.forward.prefill(feeder.build(tokens, ends, 1 if logprobs is None else width, rows))
        last = logits[:, -1].clone()  # a view would keep all positions alive
        for i, node in enumerate(nodes):
            first, state = node.prompts[0], row_of(cache.state, i)
            cache.share(first, node.prompts[1:])
            for row in node.prompts:
                states[row] = state
                if len(prompts[row]) == node.end:
                    results[row] = last[i]
            if logprobs is not None:
                _score(logprobs, logits[i, node.start - node.end :], node, prompts)
            if prefill.store is not None:
                prefix = prefill.adapters.salted(first, prompts[first][: node.end])
                prefill.store(prefix, functools.partial(cache.run, first, end=node.end), state)
        del logits
    if is_recurrent:
        cache.state = joined(states)
        cache.count_state(int(cache.ends.max()))
    return torch.stack([results[row] for row in range(len(prompts))])


def _score(logprobs: torch.Tensor, logits: torch.Tensor, node: Node, prompts: list[np.ndarray]) -> None:
    """Fills in the log-probabilities that a node's logits give. Its last logits score another token for each prompt."""
    following = [prompts[row][node.start + 1 : node.end + 1] for row in node.prompts]
    tokens = np.stack([np.pad(ids, (0, len(logits) - len(ids))) for ids in following], 1)
    values = logprobs_of(logits, torch.from_numpy(tokens))
    for row, ids, scores in zip(node.prompts, following, values.T, strict=True):
        start = logprobs.shape[1] - len(prompts[row]) + node.start + 1
        logprobs[row, start : start + len(ids)] = scores[: len(ids)]
