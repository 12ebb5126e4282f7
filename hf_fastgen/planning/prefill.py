"""Splits prompts into passes, so that no padding is fed and a common prefix is computed once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_fastgen.cache.prefix_cache import Hit
from hf_fastgen.cache.prefix_tree import common_length
from hf_fastgen.planning.call import Call
from hf_fastgen.utils.device import is_host

_MOST_LOGITS = 12_000_000  # of a pass for `prompt_logprobs`


@dataclass(frozen=True)
class Node:
    """Tokens that some prompts have in common, after all that comes before them."""

    prompts: list[int]
    start: int
    end: int


@dataclass(frozen=True)
class Prefill:
    prompts: list[np.ndarray]  # the distinct ones, without padding
    passes: list[list[Node]]  # each node comes after its parent
    hits: list[Hit]  # of a `PrefixCache`, or empty

    @property
    def tokens(self) -> int:
        return sum(len(nodes) * max(node.end - node.start for node in nodes) for nodes in self.passes)


def pass_cost(device: torch.device) -> int:
    """A pass costs about as much as so many tokens: a CPU reads the weights, and a GPU waits for launches."""
    return 16 if is_host(device) else 256


def most_tokens(device: torch.device) -> int:
    """Of a pass of several rows. More is no faster, and takes more memory."""
    return 2**10 if is_host(device) else 2**15


def length_buckets(lengths: list[int], cost: int, most: int) -> list[list[int]]:
    """The cheapest split of these rows into rectangles."""
    widths, counts = np.unique(lengths, return_counts=True)
    before, least, firsts = np.append(0, counts.cumsum()), np.zeros(len(widths) + 1), []
    for last, width in enumerate(widths):  # `least` is the cost of all rows that are shorter than each width
        costs = least[: last + 1] + cost + width * (before[last + 1] - before[: last + 1])
        firsts.append(int(costs.argmin()))
        least[last + 1] = costs.min()
    order, buckets, end = np.argsort(lengths, kind="stable"), [], len(widths)
    while end:
        rows = order[before[firsts[end - 1]] : before[end]]
        pieces = min(-(-len(rows) * widths[end - 1] // most), len(rows))
        buckets += [sorted(piece.tolist()) for piece in np.array_split(rows, pieces)]
        end = firsts[end - 1]
    return buckets


def _children(prompts: list[np.ndarray], rows: list[int], start: int, cost: int) -> list[Node]:
    """The nodes after `start` tokens. `rows` are in lexical order. A prefix has to save a pass's cost to be a node."""
    common = np.array([common_length(prompts[one], prompts[other]) for one, other in zip(rows, rows[1:], strict=False)])
    nodes, runs = [], [(0, len(rows))]
    for first, last in runs:
        end = int(common[first : last - 1].min()) if last - first > 1 else len(prompts[rows[first]])
        if last - first == 1 or (end - start) * (last - first - 1) >= cost:
            nodes.append(Node(rows[first:last], start, end))
        else:
            cuts = [first, *(first + 1 + np.flatnonzero(common[first : last - 1] == end)).tolist(), last]
            runs += zip(cuts, cuts[1:], strict=False)
    return nodes


def plan_prefill(
    prompts: list[np.ndarray], hits: list[Hit], cost: int, most: int, is_recurrent: bool, longest: int | None
) -> Prefill:
    """`longest` bounds a node. Recurrent layers take no padding, so their passes have nodes of one start and end."""
    parents: dict[tuple, list[int]] = {}
    for row in sorted(range(len(prompts)), key=lambda row: prompts[row].tobytes()):
        done = hits[row].length if hits else 0
        parents.setdefault((done, prompts[row][:done].tobytes()), []).append(row)
    level, passes = [Node(rows, 0, done) for (done, _), rows in parents.items()], []
    while level:
        nodes = []
        for parent in level:
            rows = [row for row in parent.prompts if len(prompts[row]) > parent.end]
            for node in _children(prompts, rows, parent.end, cost) if rows else ():
                # Where a prompt parts from an earlier call's, stop for a state that later calls can use.
                stops = [hits[row].seen for row in node.prompts if hits and is_recurrent] + [
                    node.start + (longest or 0)
                ]
                nodes.append(Node(node.prompts, node.start, min([node.end, *(at for at in stops if at > node.start)])))
        kinds: dict[object, list[Node]] = {}
        for node in nodes:
            kinds.setdefault((node.start, node.end) if is_recurrent else node.start > 0, []).append(node)
        for same in kinds.values():
            buckets = length_buckets([node.end - node.start for node in same], cost, most)
            passes += [[same[place] for place in bucket] for bucket in buckets]
        level = nodes
    return Prefill(prompts, passes, hits)


def prefill_for(
    call: Call, prompts: list[np.ndarray], rectangle: int, device: torch.device, is_recurrent: bool, prefix_cache: Any
) -> tuple[Prefill | None, Callable | None]:
    store, hits, longest, most = None, [], None, most_tokens(device)
    if prefix_cache is not None:
        store, hits = prefix_cache._look_up([module for _, module in call.modules], prompts, is_recurrent)
    if call.settings.options.get("prompt_logprobs"):  # every token needs its logits, a few at a time
        hits, longest = [], max(_MOST_LOGITS // call.model.config.get_text_config().vocab_size, 1)
        most = min(most, longest)
    if not (store or longest or len(prompts) > 1 or len(prompts[0]) < rectangle):
        return None, None
    cost = pass_cost(device)
    prefill = plan_prefill(prompts, hits, cost, most, is_recurrent, longest)
    is_cheaper = prefill.tokens + cost * (len(prefill.passes) - max(rectangle // most, 1)) < rectangle
    return prefill if store or longest or is_cheaper else None, store
