"""Splits prompts into passes of a bounded size, so that no padding is fed and a common prefix is computed once."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from hf_fastgen.planning.call import Call
from hf_fastgen.planning.plan import PREFIX_CACHE
from hf_fastgen.planning.prompts import DistinctPrompts
from hf_fastgen.planning.split_costs import Costs, length_buckets
from hf_fastgen.runtime.cache.prefix_cache import MISS, Hit
from hf_fastgen.runtime.cache.prefix_tree import common_length
from hf_fastgen.runtime.runner.feeding import Node, Prefill
from hf_fastgen.utils.device import is_host

_MOST_LOGITS = 12_000_000  # of a pass for `prompt_logprobs`
_FEW_SCORES = 2**18  # of a whole call. Its passes' overhead outweighs them


def pass_cost(device: torch.device) -> int:
    """A pass costs about as much as so many tokens: a CPU reads the weights, and a GPU waits for launches."""
    return 16 if is_host(device) else 256


def score_cost(hidden_size: int) -> float:
    """In a layer, a token takes about 16 times its features squared in multiplications, and a score twice them."""
    return 1 / (8 * hidden_size)


def device_costs(device: torch.device) -> Costs:
    """The costs and bounds of a pass. A larger one is no faster, and takes more memory."""
    if is_host(device):
        return Costs(pass_cost(device), most_tokens=2**10, most_scores=2**24, mask_slowdown=1.5)
    return Costs(pass_cost(device), most_tokens=2**15, most_scores=2**26, mask_slowdown=2)


def model_costs(config: Any, lengths: list[int], device: torch.device) -> Costs:
    costs, is_eager = device_costs(device), config._attn_implementation == "eager"
    if is_eager:  # it holds several copies of each head's scores, and is quickest while a cache has room for them
        heads = _size(config, "num_attention_heads", 16)
        costs = replace(costs, most_scores=costs.most_scores // (16 * heads))
    if sum(length**2 for length in lengths) > _FEW_SCORES:
        costs = replace(costs, per_score=score_cost(_size(config, "hidden_size", 1024)))
    # A window that a prompt outgrows takes a mask in any pass.
    has_window = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    slides = has_window and _size(config, "sliding_window", max(lengths)) < max(lengths)
    return replace(costs, has_causal_kernel=not (is_eager or slides))


def _size(config: Any, name: str, default: int) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) and value > 0 else default


def _gain(start: int, end: int, lengths: list[int], costs: Costs) -> float:
    """What prompts of these lengths save if their tokens from `start` to `end` are computed once."""
    saved = sum(costs.of_tokens(start, length) - costs.of_tokens(end, length) for length in lengths)
    return saved - costs.of_tokens(start, end)


def _children(
    prompts: list[np.ndarray], rows: list[int], start: int, costs: Costs, contexts: Sequence[int]
) -> list[Node]:
    """The nodes after `start` tokens. `rows` are in lexical order."""
    common = np.array([common_length(prompts[one], prompts[other]) for one, other in pairwise(rows)])
    nodes, runs = [], [(0, len(rows))]
    for first, last in runs:
        lengths = [len(prompts[row]) for row in rows[first:last]]
        end = int(common[first : last - 1].min()) if len(lengths) > 1 else lengths[0]
        # All contexts go into the same passes, so each has to pay only for its part of one.
        ends_context = bool(contexts) and any(start < contexts[row] <= end for row in rows[first:last])
        price = costs.per_pass * (len(lengths) / len(prompts) if ends_context else 1)
        if end == max(lengths) or (end > start and _gain(start, end, lengths, costs) >= price):
            nodes.append(Node(rows[first:last], start, end))
        else:
            cuts = first + 1 + np.flatnonzero(common[first : last - 1] == end)
            runs += pairwise([first, *cuts.tolist(), last])
    return nodes


def _first_chunk(node: Node, stops: list[int], costs: Costs) -> Node:
    """The start of a node that fits in a pass. `stops` has a column for each prompt at which to end, or is empty."""
    ends = [stops[row] for row in node.prompts if stops and stops[row] > node.start]
    return replace(node, end=min([node.start + costs.chunk(node.start, node.end), *ends]))


def _passes_of(nodes: list[Node], costs: Costs, is_recurrent: bool) -> list[list[Node]]:
    kinds: dict[tuple, list[Node]] = {}
    for node in nodes:
        kind = node.start, node.end  # recurrent layers take no padding
        if not is_recurrent:  # each row of a pass attends as far back as the longest, so those have to be alike
            kind = node.start > 0, int(4 * node.start * costs.per_score).bit_length()
        kinds.setdefault(kind, []).append(node)
    passes = []
    for alike in kinds.values():
        widths = [node.end - node.start for node in alike]
        buckets = length_buckets(widths, costs, start=max(node.start for node in alike))
        passes += [[alike[index] for index in bucket] for bucket in buckets]
    return passes


def plan_prefill(
    prompts: list[np.ndarray], hits: list[Hit], costs: Costs, is_recurrent: bool, contexts: Sequence[int] = ()
) -> Prefill:
    """Walks down the prompts' tree, a level at a time. `score` gives the length of each prompt's context."""
    parents: dict[tuple, list[int]] = {}
    for row in sorted(range(len(prompts)), key=lambda row: prompts[row].tobytes()):
        done = hits[row].length if hits else 0
        parents.setdefault((done, prompts[row][:done].tobytes()), []).append(row)
    # Where a prompt parts from an earlier call's, stop for a state that later calls can use.
    stops = [hit.seen for hit in hits] if is_recurrent else []
    level, passes = [Node(rows, 0, done) for (done, _), rows in parents.items()], []
    while level:
        nodes = []
        for parent in level:
            if rows := [row for row in parent.prompts if len(prompts[row]) > parent.end]:
                nodes += _children(prompts, rows, parent.end, costs, contexts)
        level = [_first_chunk(node, stops, costs) for node in nodes]
        passes += _passes_of(level, costs, is_recurrent)
    return Prefill(prompts, passes, hits)


def paying_part(hit: Hit, length: int, costs: Costs) -> Hit:
    """The hit, or a miss if the mask that the following tokens need would cost more than it saves."""
    afresh = costs.of_tokens(0, length)
    if hit.length and costs.of_tokens(hit.length, length) <= afresh:
        return hit
    is_worth_a_stop = costs.of_tokens(hit.seen, length) <= afresh  # for recurrent layers, which had no state there
    return replace(MISS, seen=hit.seen) if is_worth_a_stop else MISS


def _cost_of(nodes: list[Node], costs: Costs) -> float:
    widths = [node.end - node.start for node in nodes]
    row = costs.of_row(max(node.start for node in nodes), max(widths), is_padded=min(widths) < max(widths))
    return costs.per_pass + len(nodes) * float(row)


def prefill_for(call: Call, distinct: DistinctPrompts, device: torch.device, is_recurrent: bool) -> Prefill | None:
    """The passes over the prompts, unless stock's one pass over all of them will do."""
    assert distinct.ids is not None
    prompts = [ids[is_real] for ids, is_real in zip(distinct.ids, distinct.mask, strict=True)]
    lengths, width = [len(prompt) for prompt in prompts], distinct.mask.shape[1]
    wants_logprobs, prefix_cache = call.settings.options.get("prompt_logprobs"), call.speed_option(PREFIX_CACHE)
    needs_passes = wants_logprobs or prefix_cache
    if lengths == [width] and not needs_passes:  # half precision has to keep stock's bits here
        return None

    costs, store, hits = model_costs(call.model.config.get_text_config(), lengths, device), None, []
    adapters = call.adapters.take(distinct.first_rows)
    salted = [adapters.salted(row, prompt) for row, prompt in enumerate(prompts)]
    if prefix_cache:
        call.exits.callback(prefix_cache._unclaim)
        store, found = prefix_cache._look_up(call.facts.modules, salted, is_recurrent)
        hits = [paying_part(hit, length, costs) for hit, length in zip(found, lengths, strict=True)]
    if wants_logprobs:  # every token needs its logits, a few at a time
        hits, longest = [], max(_MOST_LOGITS // call.facts.vocabulary, 1)
        costs = replace(costs, most_tokens=min(costs.most_tokens, longest), longest=longest)
    passes = plan_prefill(salted, hits, costs, is_recurrent).passes

    is_padded = min(lengths) < width
    is_too_large = len(prompts) > int(costs.most_rows(0, width, is_padded)) or costs.chunk(0, width) < width
    one_pass = costs.per_pass + len(prompts) * float(costs.of_row(0, width, is_padded))
    is_cheaper = sum(_cost_of(nodes, costs) for nodes in passes) < one_pass
    return Prefill(prompts, passes, hits, adapters, store) if needs_passes or is_too_large or is_cheaper else None
