"""Diverse beam search (Vijayakumar et al., 2016), by the rules of transformers 4.55.

To the scorer, each group is an input of its own, so one step serves all. Only the choice of tokens goes group by group.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import PrefixConstrainedLogitsProcessor

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.controls.processors.rows import for_rows, is_among, is_fastgen, is_row_wise
from hf_fastgen.controls.sampling.processing import Processing
from hf_fastgen.engine.beam.scorer import LAST_RESORT, Candidates, FastBeamScorer
from hf_fastgen.engine.beam.state import BeamResult, Beams, BeamState, taken
from hf_fastgen.engine.job import Job


class GroupScorer(FastBeamScorer):
    """Ends a search by the rules of `BeamSearchScorer`, which transformers used for groups until it dropped them."""

    def _best_in_reach(self, candidates: Beams, live: Beams) -> torch.Tensor:
        return candidates.scores.amax(1, keepdim=True)

    def _endings(
        self, state: BeamState, found: Candidates, ends: torch.Tensor, is_at_limit: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.early_stopping is True:  # a group that fills up at the last step takes no beam that is cut short
            has_ended = (ends & (found.ranks > LAST_RESORT / 2))[:, : self.num_beams]
            count = has_ended.sum(1) + (state.finished.scores > -torch.inf).sum(1)
            is_at_limit = is_at_limit & (count < self.num_beams)
        return super()._endings(state, found, ends, is_at_limit)


class GroupScores(NamedTuple):
    log_probs: torch.Tensor  # [inputs, beams, vocabulary] after the penalty and the processors
    best: torch.Tensor  # [inputs, beams, n] the largest of them
    tokens: torch.Tensor  # [inputs, beams, n] the tokens of those


class Groups:
    """Runs the processors for one group after another, each with a penalty on the tokens that earlier ones took."""

    def __init__(self, job: Job, scorer: FastBeamScorer, penalty: float) -> None:
        size, device = len(job.input_ids), job.input_ids.device
        self._scorer, self._groups, self._beams = scorer, job.config.num_beams // scorer.num_beams, scorer.num_beams
        self._shape = -1, self._groups, self._beams
        self._penalty = torch.full((), -penalty, device=device)
        self._pad = None if job.config._pad_token_tensor is None else int(job.config._pad_token_tensor)
        rows_by_group = torch.arange(size, device=device).view(self._shape).transpose(0, 1).flatten(1)
        self._processings = [
            Processing([self._adapted(job, processor, rows) for processor in job.processors], len(rows))
            for rows in rows_by_group
        ]
        self._inputs: torch.Tensor | slice = slice(None)  # those that are fed

    def _adapted(self, job: Job, processor: Callable, rows: torch.Tensor) -> Callable:
        """Makes a processor that was built for the whole batch serve one group's `rows`."""
        groups = self._groups

        def on_repeated_rows(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return processor(input_ids.repeat_interleave(groups, 0), scores.repeat_interleave(groups, 0))[::groups]

        if is_row_wise(processor):
            return for_rows(processor, rows, len(job.input_ids))
        if is_among(processor, job.custom_processors):
            return processor
        if type(processor) is PrefixConstrainedLogitsProcessor:
            processor = copy.copy(processor)
            vars(processor)["_num_beams"] = self._beams
        elif is_fastgen(processor):  # it finds a row's input by the row's place in the whole batch
            return on_repeated_rows
        return processor

    def restrict(self, rows: torch.Tensor) -> None:
        rows_per_input = self._groups * self._beams
        self._inputs = inputs = rows[::rows_per_input] // rows_per_input
        rows_in_group = (inputs[:, None] * self._beams + torch.arange(self._beams, device=rows.device)).flatten()
        for processing in self._processings:
            processing.restrict(rows_in_group)

    def process(self, state: BeamState, input_ids: torch.Tensor, log_probs: torch.Tensor) -> list[GroupScores]:
        """Takes the fed rows, and returns an entry for each group. `interleaved` makes rows of them again."""
        scorer, beams, width = self._scorer, self._beams, log_probs.shape[1]
        totals = state.live.scores.view(self._shape)[self._inputs].clamp(min=LAST_RESORT).unsqueeze(3).unbind(1)
        is_done = state.is_done.view(-1, self._groups, 1)[self._inputs].unbind(1)
        ids = input_ids.unflatten(0, self._shape).unbind(1)
        results = []
        earlier = None  # [inputs, 1, tokens] what the earlier groups took
        for group, scores in enumerate(log_probs.unflatten(0, self._shape).unbind(1)):
            if earlier is not None:
                penalties = self._penalty.expand(len(scores), beams, group * beams)
                scores.scatter_add_(2, earlier.expand(-1, beams, -1), penalties)
            scores, _ = self._processings[group](ids[group].flatten(0, 1), scores.flatten(0, 1))
            shortlist = largest(scores, min(scorer._shortlist_length, width))
            scores, best, tokens = (part.unflatten(0, (-1, beams)) for part in (scores, *shortlist))
            results.append(GroupScores(scores, best, tokens))
            if group + 1 < self._groups:
                ranks = (best + totals[group]).add_(scorer._is_eos(tokens), alpha=2 * LAST_RESORT)
                chosen = tokens.flatten(1).gather(1, ranks.flatten(1).topk(beams).indices)
                if self._pad is not None and 0 <= self._pad < width:  # a group that is done takes padding
                    chosen.masked_fill_(is_done[group], self._pad)
                earlier = chosen[:, None] if earlier is None else torch.cat([earlier, chosen[:, None]], 2)
        return results


def interleaved(by_group: list[torch.Tensor]) -> torch.Tensor:
    """Joins each group's tensor [inputs, beams, n] into the rows [inputs * groups * beams, n] of the batch."""
    return torch.stack(by_group, 1).flatten(0, 2)


def pooled(result: BeamResult, groups: int) -> BeamResult:
    """Each input's hypotheses from all its groups, best first."""
    parts = {name: part.unflatten(0, (-1, groups)).flatten(1, 2) for name, part in vars(result).items()}
    finished, live = (parts[name].argsort(dim=1, descending=True, stable=True) for name in ("scores", "live_scores"))
    return replace(result, **{name: taken(part, live if "live" in name else finished) for name, part in parts.items()})
