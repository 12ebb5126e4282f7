"""Scores pairs with a causal model, as a tree in which each common prefix is computed once.

The pairs are sorted and cut into groups, so that the keys and values of only one group exist at a time.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from hf_fastgen.planning.plan import PREFIX_CACHE
from hf_fastgen.planning.reasons.model import can_attend_pools, unusual_layers
from hf_fastgen.planning.splitting import model_costs, paying_part, plan_prefill
from hf_fastgen.runtime.cache.prefix_cache import Hit, PrefixCache
from hf_fastgen.runtime.cache.prefix_tree import common_length
from hf_fastgen.runtime.cache.shared import SharedCache
from hf_fastgen.runtime.cache.states import joined, row_of
from hf_fastgen.runtime.runner.feeding import Node, Prefill
from hf_fastgen.runtime.runner.inputs import InputBuilder, last_tokens
from hf_fastgen.runtime.runner.prefill import slots_for
from hf_fastgen.tasks.scoring.pairs import Pair
from hf_fastgen.tasks.scoring.plan import new_cache
from hf_fastgen.tasks.scoring.scorer import Scorer
from hf_fastgen.utils import compat
from hf_fastgen.utils.iterables import windows

_GROUP_TOKENS = 2**13  # the most tokens that a group adds to those of its first pair
_MOST_KEYS = 2**15  # the most cached tokens in a pass, since a layer may copy each row's keys and values
_CARRIED = "1GiB"  # the most memory for the prefixes that a group hands on to the next
_STATE_TOKENS = 128  # a row's recurrent state takes about as much memory as so many tokens


class CausalTree:
    def __init__(self, scorer: Scorer, pairs: list[Pair]) -> None:
        self._scorer, self._model = scorer, scorer.call.model
        self._is_recurrent = bool(unusual_layers(new_cache(self._model)))
        self._groups = _groups(pairs, self._is_recurrent)

    def shares_prefix(self) -> bool:
        passes = (nodes for group in self._groups for nodes in self._plan(group, []).passes)
        return any(len(node.prompts) > 1 for nodes in passes for node in nodes)

    def run(self) -> Iterator[int]:
        """Yields the number of pairs that are newly done."""
        call = self._scorer.call
        carried = PrefixCache(_CARRIED)
        for group, following in zip(self._groups, [*self._groups[1:], None], strict=True):
            # A hit leaves out a context's last token, whose logits are needed.
            contexts = [pair.context for pair in group]
            if prefix_cache := call.speed_option(PREFIX_CACHE):
                store, hits = prefix_cache._look_up(call.facts.modules, contexts, self._is_recurrent)
                prefix_cache._unclaim()  # or other threads would wait for a whole group
                kept = dict.fromkeys(range(len(group)), np.iinfo(np.int64).max)
            else:  # the model is named without its layers, so the look-up reads no weights to see if they have changed
                store, hits = carried._look_up([self._model], contexts, self._is_recurrent)
                kept = {}
                if following:
                    kept[len(group) - 1] = common_length(group[-1].input_ids(), following[0].context)
            self._run_group(group, self._plan(group, hits), store, kept)
            yield len(group)

    def _plan(self, group: list[Pair], hits: list[Hit]) -> Prefill:
        scorer = self._scorer
        prompts = [pair.input_ids() for pair in group]
        costs = model_costs(scorer.call.facts.text_config, list(map(len, prompts)), scorer.device)
        hits = [paying_part(hit, len(prompt), costs) for hit, prompt in zip(hits, prompts, strict=False)]
        if not scorer.splits_head:  # any token of a pass may get logits
            limit = scorer.most_logit_rows
            costs = replace(costs, most_tokens=min(costs.most_tokens, limit), longest=limit)
        prefill = plan_prefill(prompts, hits, costs, self._is_recurrent, [len(pair.context) for pair in group])
        passes: list[list[Node]] = []
        for nodes in prefill.passes:
            passes += windows(iter(nodes), max(_MOST_KEYS // max(node.end for node in nodes), 1))
        return replace(prefill, passes=passes)

    def _run_group(self, group: list[Pair], prefill: Prefill, store: Callable, kept: dict[int, int]) -> None:
        """`kept` has, for some rows, how many of their tokens go to `store`."""
        scorer, model, prompts = self._scorer, self._model, prefill.prompts
        no_padding = np.zeros(len(group), np.int64)
        cache = SharedCache(
            new_cache(model),
            scorer.device,
            no_padding,
            max(map(len, prompts)),
            new_tokens=1,
            beams=1,
            attends_pools=can_attend_pools(model),
            keeps_windows=True,
            prompt_slots=slots_for(prefill) if len(group) > 1 else None,
        )
        build = InputBuilder(model, cache, {compat.CACHE: cache.cache, "use_cache": True}, no_padding)
        cache.load([hit.segments for hit in prefill.hits])
        states = [hit.state or cache.state for hit in prefill.hits]
        for nodes in prefill.passes:
            rows = np.array([node.prompts[0] for node in nodes])  # one pair runs for all that share the node
            ends = np.array([node.end for node in nodes])
            if self._is_recurrent:
                cache.state = joined([states[row] for row in rows])
                cache.count_state(nodes[0].start)
            width = max(node.end - node.start for node in nodes)
            inputs = build(cache.upload(last_tokens([prompts[row] for row in rows], ends, width)), ends, width, rows)
            inputs.access.activate()
            scorer.run(inputs.kwargs, list(self._targets(group, nodes)))
            for pass_row, node in enumerate(nodes):
                first, *others = node.prompts
                state = row_of(cache.state, pass_row)
                cache.share(first, others)
                for row in node.prompts:
                    states[row] = state
                end = min(node.end, max(kept.get(row, 0) for row in node.prompts))
                if end > node.start:
                    read = functools.partial(cache.run, first, end=end)
                    store(prompts[first][:end], read, state if end == node.end else None)
        scorer.read()  # now, since the cache must hold its uploads until the device is done with them

    def _targets(self, group: list[Pair], nodes: list[Node]) -> Iterator[np.ndarray]:
        for pass_row, node in enumerate(nodes):
            for pair in (group[row] for row in node.prompts):
                unscored = len(pair.context) - 1  # these positions predict the context itself
                if (last := node.end - unscored) > 0:
                    yield self._scorer.targets(pair, pass_row, max(node.start - unscored, 0), last, last)


def _groups(pairs: list[Pair], is_recurrent: bool) -> list[list[Pair]]:
    """Sorts the pairs, so that those with a common prefix are neighbours, and cuts them into groups."""
    groups: list[list[Pair]] = []
    tokens = 0
    previous = np.zeros(0, np.int64)
    for pair in sorted(pairs, key=lambda pair: pair.input_ids().tobytes()):
        ids = pair.input_ids()
        common = common_length(previous, ids)
        previous = ids
        # A row that adds no token still costs its state, and its entries in the cache's table of slots.
        tokens += max(len(ids) - common, _STATE_TOKENS if is_recurrent else 4, len(ids) // 256)
        has_same_context = common >= len(pair.context)
        if not groups or tokens > _GROUP_TOKENS * (2 if has_same_context else 1):
            groups.append([])
            tokens = 0
        groups[-1].append(pair)
    return groups
