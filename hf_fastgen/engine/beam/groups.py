"""Diverse beam search (Vijayakumar et al., 2016), by the rules of transformers 4.55.

To the scorer, each group is an input of its own, so one step serves all. Only the choice of tokens goes group by group.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from transformers import PrefixConstrainedLogitsProcessor

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.controls.processors.rows import for_rows, is_fastgen, is_row_wise
from hf_fastgen.controls.sampling.processing import Processing
from hf_fastgen.engine.beam.scorer import LAST_RESORT, Candidates, FastBeamScorer
from hf_fastgen.engine.beam.state import BeamResult, Beams, BeamState, taken
from hf_fastgen.engine.job import Job


class GroupScorer(FastBeamScorer):
    """Ends a search as `BeamSearchScorer` did, which groups used to the last."""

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


class Groups:
    """Runs the processors for one group after another, each with a penalty on the tokens that earlier ones took."""

    def __init__(self, job: Job, scorer: FastBeamScorer, penalty: float) -> None:
        size, device = len(job.input_ids), job.input_ids.device
        self._scorer, self._shape = scorer, (-1, job.config.num_beams // scorer.num_beams, scorer.num_beams)
        self._penalty = torch.full((), -penalty, device=device)
        self._pad = None if job.config._pad_token_tensor is None else int(job.config._pad_token_tensor)
        rows = torch.arange(size, device=device).view(self._shape).transpose(0, 1).flatten(1)
        self._processings = [
            Processing([self._adapted(job, one, own) for one in job.processors], len(own)) for own in rows
        ]
        self._inputs: torch.Tensor | slice = slice(None)  # those that are fed

    def _adapted(self, job: Job, processor: Callable, rows: torch.Tensor) -> Callable:
        """A processor that was built for the whole batch, for one group's `rows`."""
        _, groups, beams = self._shape
        if is_row_wise(processor):
            return for_rows(processor, rows, len(job.input_ids))
        if any(processor is own for own in job.custom_processors):
            return processor
        if type(processor) is PrefixConstrainedLogitsProcessor:
            processor = copy.copy(processor)
            vars(processor)["_num_beams"] = beams
        elif is_fastgen(processor):  # it knows the inputs by their rows
            return lambda ids, scores: processor(*(part.repeat_interleave(groups, 0) for part in (ids, scores)))[
                ::groups
            ]
        return processor

    def restrict(self, rows: torch.Tensor) -> None:
        _, groups, beams = self._shape
        self._inputs = inputs = rows[:: groups * beams] // (groups * beams)
        own = (inputs[:, None] * beams + torch.arange(beams, device=rows.device)).flatten()
        for processing in self._processings:
            processing.restrict(own)

    def __call__(self, state: BeamState, input_ids: torch.Tensor, log_probs: torch.Tensor, is_whole: bool) -> list:
        """For the fed rows, the processed `log_probs` if `is_whole`, or else each beam's best ones and their tokens."""
        by_group = list(zip(*self._each(state, input_ids, log_probs), strict=True))
        return [torch.stack(parts, 1).flatten(0, 2) for parts in (by_group[:1] if is_whole else by_group[1:])]

    def _each(self, state: BeamState, input_ids: torch.Tensor, log_probs: torch.Tensor) -> Iterator[tuple]:
        scorer, (_, groups, beams), width = self._scorer, self._shape, log_probs.shape[1]
        totals = state.live.scores.view(self._shape)[self._inputs].clamp(min=LAST_RESORT).unsqueeze(3).unbind(1)
        is_done = state.is_done.view(-1, groups, 1)[self._inputs].unbind(1)
        ids, parts = (whole.unflatten(0, self._shape).unbind(1) for whole in (input_ids, log_probs))
        earlier = None  # [inputs, 1, tokens]
        for group, (processing, scores) in enumerate(zip(self._processings, parts, strict=True)):
            if earlier is not None:
                scores.scatter_add_(
                    2, earlier.expand(-1, beams, -1), self._penalty.expand(len(scores), beams, group * beams)
                )
            scores, _ = processing(ids[group].flatten(0, 1), scores.flatten(0, 1))
            best = largest(scores, min(scorer._shortlist_length, width))
            scores, values, tokens = (part.unflatten(0, (-1, beams)) for part in (scores, *best))
            yield scores, values, tokens
            if group + 1 < groups:
                ranks = (values + totals[group]).add_(scorer._is_eos(tokens), alpha=2 * LAST_RESORT)
                chosen = tokens.flatten(1).gather(1, ranks.flatten(1).topk(beams).indices)
                if self._pad is not None and 0 <= self._pad < width:  # a group that is done takes padding
                    chosen.masked_fill_(is_done[group], self._pad)
                earlier = chosen[:, None] if earlier is None else torch.cat([earlier, chosen[:, None]], 2)


def pooled(result: BeamResult, groups: int) -> BeamResult:
    """Each input's hypotheses from all its groups, best first."""
    parts = {name: part.unflatten(0, (-1, groups)).flatten(1, 2) for name, part in vars(result).items()}
    finished, live = (parts[name].argsort(dim=1, descending=True, stable=True) for name in ("scores", "live_scores"))
    return replace(result, **{name: taken(part, live if "live" in name else finished) for name, part in parts.items()})
