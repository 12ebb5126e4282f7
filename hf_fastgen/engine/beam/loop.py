"""The loop for beam search."""

from typing import Any, NamedTuple

import torch

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.controls.sampling.faults import raise_first
from hf_fastgen.controls.sampling.processing import Processing
from hf_fastgen.engine.beam.build import scorer_for
from hf_fastgen.engine.beam.groups import Groups, GroupScorer, interleaved, pooled
from hf_fastgen.engine.beam.logprobs import BeamLogprobs
from hf_fastgen.engine.beam.modes import BeamMode
from hf_fastgen.engine.beam.scorer import FastBeamScorer
from hf_fastgen.engine.beam.state import BeamState
from hf_fastgen.engine.job import Job
from hf_fastgen.engine.outputs import output_of
from hf_fastgen.runtime.runner.runner import Read, Steps
from hf_fastgen.utils.rows import worth_keeping

_LONGEST_SHORTLIST = 16  # beyond it, one search of all an input's beams is quicker than one of each


def search_beams(job: Job) -> Steps[Any]:
    return BeamLoop(job).steps()


class _Progress(NamedTuple):
    """What the host reads after a step."""

    faults: list[int]  # for each search
    is_done: list[int]  # for each search
    parents: list[int]  # for each row, the beam of its search that it continues
    is_over: bool


class BeamLoop:
    """A search is an input, or one group of an input. The scorer keeps them all, but done inputs leave the batch."""

    def __init__(self, job: Job) -> None:
        self._job, self._batch, self._mode = job, job.batch, BeamMode.carried_by(job.config)
        self._scores: list | None = [] if job.wants("output_scores") else None
        self._logits: list | None = [] if job.wants("output_logits") else None
        self._logprobs = BeamLogprobs(job.options, self._batch)
        scores = self._scores  # a reference to `self` would keep the cache alive until the next collection
        self._scorer = scorer = scorer_for(job, self._mode, lambda: None if scores is None else tuple(scores))
        self._processing = Processing(job.processors, self._batch.size)
        self._groups = Groups(job, scorer, self._mode.diversity_penalty) if self._mode.groups > 1 else None
        # The scorer may be given only each beam's best tokens, if nothing needs the scores of the others.
        looks_up_tokens = scorer.do_sample or scorer.beam_finish == "all" or self._logprobs.kind
        is_watched = scores is not None or self._processing.needs_whole_batch
        self._uses_shortlist = (
            type(scorer) in (FastBeamScorer, GroupScorer)
            and not (looks_up_tokens or is_watched)
            and (self._groups is not None or scorer._shortlist_length <= _LONGEST_SHORTLIST)
        )
        self._scratch: torch.Tensor | None = None

    def steps(self) -> Steps[Any]:
        job, runner, batch = self._job, self._job.runner, self._batch
        size, groups = self._scorer.num_beams, self._mode.groups  # `size` counts the beams of one search
        prefixes = job.input_ids[::size]
        searches, length = prefixes.shape
        is_uniform = len(set(job.limits)) == 1
        limits = {} if is_uniform else {"max_lengths": [length + limit for limit in job.limits[::size]]}
        state = self._scorer.start(prefixes, None, **limits)
        while True:
            batch.reorder(state.live_sequences[:, :, : state.length])
            state = self._step(state, self._log_probs((yield from runner.logits(batch))))
            progress = yield from self._read(state)
            if any(progress.faults):
                by_input = [max(progress.faults[first : first + groups]) for first in range(0, searches, groups)]
                raise_first(by_input, state.length - length - 1)
            runner.reorder([i - i % size + progress.parents[row] for i, row in enumerate(batch.rows)])
            if progress.is_over:
                return self._result(state)
            if job.drops_rows:
                self._drop_done_inputs(progress.is_done)

    def _read(self, state: BeamState) -> Steps[_Progress]:
        verdict = torch.as_tensor(self._scorer.done(state), device=self._batch.device).reshape(-1)
        values = yield Read(torch.cat([state.faults, state.is_done, state.parents.flatten(), verdict]))
        searches = len(state.is_done)
        faults, is_done, rest = values[:searches], values[searches : 2 * searches], values[2 * searches :]
        parents, verdict = rest[: self._batch.size], rest[self._batch.size :]
        return _Progress(faults, is_done, parents, is_over=all(verdict) or all(is_done))

    def _drop_done_inputs(self, is_done: list[int]) -> None:
        batch, beams, size = self._batch, self._job.config.num_beams, self._scorer.num_beams
        is_open = [not all(is_done[row // size : (row + beams) // size]) for row in batch.rows[::beams]]
        if kept := worth_keeping(is_open, batch.device):
            indices = [i * beams + beam for i in kept for beam in range(beams)]
            self._job.runner.filter(batch, indices)
            batch.filter(indices)
            (self._groups or self._processing).restrict(batch.index)

    def _step(self, state: BeamState, log_probs: torch.Tensor) -> BeamState:
        batch, logprobs = self._batch, self._logprobs
        logprobs.note_top(log_probs, "raw")
        if self._uses_shortlist:
            return self._scorer._advance(state, *self._shortlist(state, log_probs))
        raw = batch.spread(log_probs.clone()) if logprobs.kind == "raw" else None  # a processor may work in place
        whole = None
        if self._groups is None:
            log_probs, whole = self._processing(batch.input_ids, log_probs)
        else:
            log_probs = interleaved(
                [part.log_probs for part in self._groups.process(state, batch.input_ids, log_probs)]
            )
        logprobs.note_top(log_probs, "processed")
        if whole is None:
            whole = batch.spread(log_probs)
        del log_probs
        if self._scores is not None:
            is_open = ~state.is_done.repeat_interleave(self._scorer.num_beams)
            self._scores.append(whole.where(is_open[:, None], 0))  # they may be NaN after the end
        state = self._scorer.step(state, whole)
        logprobs.note_candidates(state, whole if raw is None else raw)
        return state

    def _log_probs(self, logits: torch.Tensor) -> torch.Tensor:
        if self._logits is not None:
            self._logits.append(self._batch.spread(logits))
        if self._processing.needs_whole_batch or "beam_scorer" in self._job.options:  # such code may keep the scores
            return logits.log_softmax(1)
        if self._scratch is None:  # kept, since fresh pages of this size cost as much as the softmax
            self._scratch = torch.empty_like(logits)
        return torch.log_softmax(logits, 1, out=self._scratch[: len(logits)])

    def _shortlist(self, state: BeamState, log_probs: torch.Tensor) -> list[torch.Tensor]:
        """Each beam's best log-probabilities and their tokens [searches, beams, n]."""
        batch, scorer = self._batch, self._scorer
        if self._groups is None:
            log_probs, _ = self._processing(batch.input_ids, log_probs)
            best, tokens = largest(log_probs, min(scorer._shortlist_length, log_probs.shape[1]))
        else:
            groups = self._groups.process(state, batch.input_ids, log_probs)
            best, tokens = interleaved([part.best for part in groups]), interleaved([part.tokens for part in groups])
        return [batch.spread(part).unflatten(0, (-1, scorer.num_beams)) for part in (best, tokens)]

    def _result(self, state: BeamState) -> Any:
        job, beams = self._job, self._job.config.num_beams
        result = self._scorer.finish(state)
        if self._groups is not None:
            result = pooled(result, self._mode.groups)
        count, start = job.config.num_return_sequences, job.input_ids.shape[1]
        rows = torch.arange(self._batch.size, device=self._batch.device).view(-1, beams)[:, :count].flatten()
        lengths = result.generated_lengths[:, :count].flatten()
        end = start + int(lengths.max())
        sequences = found = result.sequences[:, :count, :end].flatten(0, 1)
        # transformers 4.55 ended each hypothesis of a group with the first EOS id, whichever one was chosen.
        if self._groups is not None and len(eos := self._scorer.eos_token_id) > 1:
            is_last = torch.arange(-start, end - start, device=rows.device) == lengths[:, None] - 1
            sequences = torch.where(is_last & self._scorer._is_eos(found) & (lengths[:, None] > 0), eos[0], found)
        if not job.wants_record:
            return job.returned(sequences, rows)
        beam_indices = result.beam_indices[:, :count, start:end].flatten(0, 1)
        live_sequences = job.returned(result.live_sequences.flatten(0, 1), slice(None))
        record = job.record(
            sequences,
            lengths,
            [limit for limit in job.limits[::beams] for _ in range(count)],
            live_sequences=live_sequences.view_as(result.live_sequences),
            live_scores=result.live_scores,
            **self._logprobs.fields(found[:, start:], beam_indices, self._scorer.num_beams),
        )
        if not job.config.return_dict_in_generate:
            return job.returned(sequences, rows)
        return output_of(
            record,
            job.model.config.is_encoder_decoder,
            sequences=job.returned(sequences, rows),
            sequences_scores=None if self._scores is None else result.scores[:, :count].flatten(),
            scores=None if self._scores is None else tuple(self._scores),
            logits=None if self._logits is None else tuple(self._logits),
            beam_indices=beam_indices,
            **job.runner.outputs(self._batch),
        )
