"""The loop for beam search."""

from typing import Any

import torch
from transformers import StoppingCriteriaList

from hf_fastgen.beam.merging import TextMerger
from hf_fastgen.beam.scorer import FastBeamScorer
from hf_fastgen.beam.state import BeamState
from hf_fastgen.engine.batch import Batch
from hf_fastgen.engine.job import Job
from hf_fastgen.engine.outputs import output_of
from hf_fastgen.processors.columns import largest
from hf_fastgen.sampling.faults import raise_first
from hf_fastgen.sampling.processing import Processing
from hf_fastgen.sampling.rng import seed_at
from hf_fastgen.stopping.eos import FastEosTokenCriteria
from hf_fastgen.utils.rows import worth_keeping

_LONGEST_SHORTLIST = 16  # beyond it, one search of all an input's beams is quicker than one of each


class BeamLoop:
    """The scorer always has every input. Those that are done leave only the model's batch."""

    def __init__(self, job: Job) -> None:
        self._job, self._batch = job, Batch(job.input_ids)
        self._beams, self._size = job.config.num_beams, len(job.input_ids)
        self._processing = Processing(job.processors, self._size)
        self._scores: tuple | None = () if job.wants("output_scores") else None
        self._logits: tuple | None = () if job.wants("output_logits") else None
        # With `output_logprobs`, each step's candidates [inputs, n]: their parents, tokens and log-probabilities.
        self._candidates: list[tuple[torch.Tensor, ...]] = []
        self._scorer = scorer = self._make_scorer()
        looks_up_tokens = scorer.do_sample or scorer.beam_finish == "all" or "output_logprobs" in job.options
        is_watched = (
            self._scores is not None or type(scorer) is not FastBeamScorer or self._processing.needs_whole_batch
        )
        self._uses_shortlist = (
            not (looks_up_tokens or is_watched) and scorer._candidates_per_input <= _LONGEST_SHORTLIST
        )
        self._scratch: torch.Tensor | None = None

    def _make_scorer(self) -> FastBeamScorer:
        job, config, options, device = self._job, self._job.config, self._job.options, self._job.input_ids.device
        eos, pad = config._eos_token_tensor, config._pad_token_tensor
        if eos is not None:
            pad = pad or eos[0]  # as in stock, which pads with EOS where the pad id is 0
        merger = options.get("beam_merge")
        if merger == "text":
            if job.tokenizer is None:
                raise ValueError('`beam_merge="text"` needs the model\'s tokenizer. Pass `tokenizer=`.')
            merger = TextMerger(job.tokenizer, device)
        generator = None
        if config.do_sample and (seed := job.seed()) is not None:
            generator = torch.Generator(device).manual_seed(seed_at(seed, job.places[0]))
        own = set(map(id, job.own_criteria))
        others = [
            item for item in job.criteria_but_length() if type(item) is not FastEosTokenCriteria or id(item) in own
        ]
        criteria = StoppingCriteriaList(others)
        return options.get("beam_scorer", FastBeamScorer)(
            self._beams,
            job.input_ids.shape[1] + max(job.limits),
            eos,
            -1 if pad is None else int(pad),
            length_penalty=config.length_penalty,
            early_stopping=config.early_stopping,
            brevity_penalty=options.get("brevity_penalty", "hf"),
            beam_finish=options.get("beam_finish", "top_k"),
            beam_merge=merger,
            stopping_criteria=(lambda candidates: criteria(candidates, self._scores)) if criteria else None,
            do_sample=bool(config.do_sample),
            generator=generator,
        )

    def run(self) -> Any:
        job, runner, batch, beams = self._job, self._job.runner, self._batch, self._beams
        prefixes = job.input_ids[::beams]
        inputs, length = prefixes.shape
        is_uniform = len(set(job.limits)) == 1
        limits = {} if is_uniform else {"max_lengths": [length + limit for limit in job.limits[::beams]]}
        state = self._scorer.start(prefixes, None, **limits)
        while True:
            state = self._step(state)
            is_over = torch.as_tensor(self._scorer.done(state), device=batch.device).all()[None]
            read = torch.cat([state.faults, state.is_done, is_over, state.parents.flatten()]).tolist()  # the one read
            raise_first(read[:inputs], state.length - length - 1)
            is_done, parents = read[inputs : 2 * inputs], read[2 * inputs + 1 :]
            runner.reorder([place - place % beams + parents[row] for place, row in enumerate(batch.rows)])
            if read[2 * inputs] or all(is_done):
                return self._result(state)
            is_open = [not is_done[row // beams] for row in batch.rows[::beams]]
            if job.drops_rows and (kept := worth_keeping(is_open, batch.device)):
                places = [place * beams + beam for place in kept for beam in range(beams)]
                runner.filter(batch, places)
                batch.filter(places)
                self._processing.restrict(batch.index)

    def _step(self, state: BeamState) -> BeamState:
        batch, kind = self._batch, self._job.options.get("output_logprobs")
        batch.reorder(state.live_sequences[:, :, : state.length])
        input_ids, logits = batch.input_ids, self._job.runner.logits(batch)
        if self._logits is not None:
            self._logits += (batch.spread(logits),)
        if self._uses_shortlist:
            return self._scorer._advance(state, *self._shortlist(input_ids, logits))
        log_probs = logits.log_softmax(1)
        del logits
        # A copy, since a processor may work in place.
        raw = batch.spread(log_probs.clone()) if kind == "raw" else None
        log_probs, whole = self._processing(input_ids, log_probs)
        if whole is None:
            whole = batch.spread(log_probs)
        del log_probs
        if self._scores is not None:
            is_open = ~state.is_done.repeat_interleave(self._beams)
            self._scores += (whole.where(is_open[:, None], 0),)  # they may be NaN after the end
        state = self._scorer.step(state, whole)
        if kind and state.candidate_parents is not None and state.candidate_tokens is not None:
            rows = torch.arange(0, self._size, self._beams, device=whole.device)[:, None] + state.candidate_parents
            values = (whole if raw is None else raw)[rows, state.candidate_tokens]
            self._candidates.append((rows, state.candidate_tokens, values))
        return state

    def _shortlist(self, input_ids: torch.Tensor, logits: torch.Tensor) -> list[torch.Tensor]:
        """Each beam's best log-probabilities and their tokens [inputs, beams, n]."""
        if self._scratch is None:  # kept, since fresh pages of this size cost as much as the softmax
            self._scratch = torch.empty_like(logits)
        log_probs, _ = self._processing(input_ids, torch.log_softmax(logits, 1, out=self._scratch[: len(logits)]))
        best = largest(log_probs, min(self._scorer._candidates_per_input, log_probs.shape[1]))
        return [self._batch.spread(part).unflatten(0, (-1, self._beams)) for part in best]

    def _result(self, state: BeamState) -> Any:
        job, result = self._job, self._scorer.finish(state)
        count, start = job.config.num_return_sequences, job.input_ids.shape[1]
        rows = torch.arange(self._size, device=job.input_ids.device).view(-1, self._beams)[:, :count].flatten()
        lengths = result.generated_lengths[:, :count].flatten()
        end = start + int(lengths.max())
        sequences = result.sequences[:, :count, :end].flatten(0, 1)
        if not job.wants_record:
            return job.returned(sequences, rows)
        beam_indices = result.beam_indices[:, :count, start:end].flatten(0, 1)
        live_sequences = job.returned(result.live_sequences.flatten(0, 1), slice(None))
        record = job.record(
            sequences,
            lengths,
            [limit for limit in job.limits[:: self._beams] for _ in range(count)],
            logprobs=self._logprobs(sequences[:, start:], beam_indices, rows // self._beams),
            live_sequences=live_sequences.view_as(result.live_sequences),
            live_scores=result.live_scores,
        )
        if not job.config.return_dict_in_generate:
            return job.returned(sequences, rows)
        return output_of(
            record,
            job.model.config.is_encoder_decoder,
            sequences=job.returned(sequences, rows),
            sequences_scores=None if self._scores is None else result.scores[:, :count].flatten(),
            scores=self._scores,
            logits=self._logits,
            beam_indices=beam_indices,
            **job.runner.outputs(self._batch),
        )

    def _logprobs(
        self, generated: torch.Tensor, beam_indices: torch.Tensor, inputs: torch.Tensor
    ) -> torch.Tensor | None:
        if not self._candidates:
            return None
        steps = self._candidates[: generated.shape[1]]
        rows, tokens, values = (torch.stack(part, 1)[inputs] for part in zip(*steps, strict=True))
        is_taken = (rows == beam_indices[:, :, None]) & (tokens == generated[:, :, None])
        return torch.where(beam_indices >= 0, values.masked_fill(~is_taken, -torch.inf).amax(2), 0)
