"""The loop for greedy search and sampling."""

from collections import deque
from contextlib import ExitStack
from typing import Any

import torch
from transformers import GenerationConfig, MaxLengthCriteria, PreTrainedTokenizerBase

from hf_fastgen.engine.batch import Batch
from hf_fastgen.engine.job import Job
from hf_fastgen.engine.logprobs import StepLogprobs
from hf_fastgen.engine.outputs import output_of
from hf_fastgen.options.declarations import GRAMMARS
from hf_fastgen.planning.plan import DRAFTS
from hf_fastgen.processors.rows import is_fastgen, is_row_wise
from hf_fastgen.sampling.faults import fault_of, raise_first
from hf_fastgen.sampling.rng import RowRNG
from hf_fastgen.sampling.sampler import Sampler, split_warpers
from hf_fastgen.stopping.length import RowMaxLength
from hf_fastgen.utils import compat
from hf_fastgen.utils.device import LateRead, is_host, is_read_late
from hf_fastgen.utils.rows import index_of, worth_keeping

# What a step gives the host, each [rows]: the tokens as they were chosen and as the criteria left them, the peaks,
# which rows go on, and for a stream the log-probabilities.
Outcome = list[list[float]]


class SamplingLoop(ExitStack):
    """`step` gives each live request one token. Drive it within `with loop:`, and then call `finish`.

    `input_ids` always has the whole batch, so criteria and streamers see what stock shows them.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.requests, device = job, job.requests, job.input_ids.device
        self.batch = Batch(job.input_ids, job.requests)
        kind = job.options.get("output_logprobs")
        self._logprobs = StepLogprobs(kind, job.options.get("top_logprobs"))
        is_sampled = [request.is_sampled for request in self.requests]
        top_ks = job.per_row.values("top_k", job.config.top_k) or [True] * len(is_sampled)
        self._sampler = Sampler(
            *split_warpers(job.processors, job.custom_processors),
            is_sampled,
            has_top_k=list(map(bool, top_ks)),
            device=device,
            wants_scores=job.wants("output_scores") or self._logprobs.needs_scores,
            wants_logprobs=kind == "processed",
        )
        seeds = [request.seed for request in self.requests]
        self._rng = RowRNG(job.seed(), seeds, is_sampled, job.list_indices, device)
        self._criteria = list(job.criteria)
        if job.has_row_limits:
            max_lengths = index_of([min(limit, 2**62) for limit in job.limits], device) + job.input_ids.shape[1]
            self._criteria = [RowMaxLength(max_lengths), *job.criteria_but_length()]
        pad = pad_token_of(job.config, job.tokenizer)
        self._pad = None if pad is None else torch.as_tensor(pad).to(device)
        # A caller's criterion may ask the streamer what it has seen.
        self._streams_first = job.streamer is not None and compat.STREAMS_BEFORE_CRITERIA and bool(job.custom_criteria)
        self._reads_late = _may_read_late(job)
        self._reads_whole_drafts = _may_read_whole_drafts(job)

        self._is_live = torch.ones(len(is_sampled), dtype=torch.bool, device=device)
        self._scores: tuple | None = () if job.wants("output_scores") else None
        self._logits: tuple | None = () if job.wants("output_logits") else None
        self._steps = 0  # that the requests have had
        self._late_reads: deque[LateRead] = deque()  # of steps that the device has been given since
        self._guessed: deque[Outcome] = deque()  # of steps that were read together with an earlier one
        if job.listener is not None:
            self._prompts = job.input_ids.tolist()
            job.listener.start(job.reader(), self._prompts)

    def run(self) -> Any:
        with self:
            while not self.is_finished:
                self.step()
        return self.finish()

    @property
    def is_finished(self) -> bool:
        return not any(request.is_live for request in self.requests)

    def step(self) -> None:
        if self._steps == 1:
            self.enter_context(compat.decoding_context(self.job.model))
            self.callback(_wait_for, self._late_reads)
        if self._guessed:
            self.job.runner.logits(self.batch)  # which needs no pass
            outcome = self._guessed.popleft()
        elif self._reads_late and self._steps:
            outcome = self._read_late()
        elif self._reads_whole_drafts:
            outcome = self._read_draft()
        else:
            outcome = self.advance(self._next_logits()).tolist()
        self.deliver(outcome)

    def _read_late(self) -> Outcome:
        """The device is given the next step before the host waits for this one."""
        while len(self._late_reads) < min(2, max(self.job.limits) - self._steps):
            self._late_reads.append(LateRead(self.advance(self._next_logits())))
        return self._late_reads.popleft().tolist()

    def _read_draft(self) -> Outcome:
        """Takes all steps of a pass on trust, reads them at once, and takes back those after a wrong guess."""
        batch = self.batch
        steps, flags = [self.advance(self._next_logits())], [self._is_live]
        prefetched = self.job.runner.prefetched(batch)
        for _, logits in prefetched:
            steps.append(self.advance(logits))
            flags.append(self._is_live)
        outcomes = torch.stack(steps).tolist() if prefetched else [steps[0].tolist()]
        is_live, right = [request.is_live for request in self.requests], 0
        for (guesses, _), (_, tokens, _, goes_on, *_) in zip(prefetched, outcomes, strict=False):
            is_wrong = any(is_live[row] and tokens[row] != one for row, one in zip(batch.rows, guesses, strict=True))
            if is_wrong or not any(goes_on):
                break
            is_live, right = goes_on, right + 1
        self._guessed += outcomes[1 : right + 1]
        self._is_live = flags[right]
        self._trim(self._steps + right + 1)
        return outcomes[0]

    def _trim(self, steps: int) -> None:
        self.batch.input_ids = self.batch.input_ids[:, : self.job.input_ids.shape[1] + steps]
        self._scores, self._logits = (kept and kept[:steps] for kept in (self._scores, self._logits))
        self._logprobs.trim(steps)

    def _next_logits(self) -> torch.Tensor:
        self.drop_rows()
        return self.job.runner.logits(self.batch)

    def drop_rows(self) -> None:
        """Finished rows leave. A cache that is returned holds a closing token, so its row is fed once more."""
        job, batch = self.job, self.batch
        fed = [self.requests[row] for row in batch.rows]
        is_needed = [request.was_live if job.config.return_dict_in_generate else request.is_live for request in fed]
        if job.drops_rows and (kept := worth_keeping(is_needed, batch.device)):
            job.runner.filter(batch, kept)
            batch.filter(kept)
            self._sampler.restrict(batch.rows)

    def advance(self, logits: torch.Tensor) -> torch.Tensor:
        """One step on the device, with no read. Returns its outcome."""
        batch = self.batch
        step = batch.input_ids.shape[1] - self.job.input_ids.shape[1]
        is_all_live = step == self._steps and all(request.is_live for request in self.requests)
        tokens, peaks = self._choose(logits, step, is_all_live)
        if self._pad is not None and not is_all_live:
            tokens = torch.where(self._is_live, tokens, self._pad)
        batch.extend(tokens)
        if self._streams_first:
            self.job.streamer.put(tokens.cpu())
        for criterion in self._criteria:
            if not _is_far_off(criterion, batch.input_ids.shape[1]):
                self._is_live = self._is_live > criterion(batch.input_ids, self._scores)
        logprobs = None if self.job.listener is None else self._logprobs.last
        outcome = [tokens, batch.input_ids[:, -1], peaks, self._is_live]
        return torch.stack(outcome if logprobs is None else [*outcome, logprobs])

    def _choose(self, logits: torch.Tensor, step: int, is_all_live: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The whole batch's tokens and peaks. Keeps what the output is to hold of this step."""
        batch = self.batch
        # Taken first, since a processor may work in place.
        logprobs = logits.log_softmax(1) if self._logprobs.is_raw else None
        if self._logits is not None:
            self._logits += (batch.spread(logits.clone()),)
        choice = self._sampler(batch.input_ids, logits, self._rng.at(step))
        if choice.scores is not None and self._scores is not None:
            scores = batch.spread(choice.scores)
            self._scores += (scores if is_all_live else scores.where(self._is_live[:, None], 0),)  # may be NaN there
        if choice.scores is not None and self._logprobs.needs_scores:
            logprobs = choice.scores.log_softmax(1)
        values = {} if choice.logprobs is None else {"logprobs": choice.logprobs}
        values = values if logprobs is None else self._logprobs.values(logprobs, choice.tokens)
        self._logprobs.add({name: batch.spread(value) for name, value in values.items()})
        return batch.spread(choice.tokens), batch.spread(choice.peaks)

    def deliver(self, outcome: Outcome) -> None:
        """Hands a step to the requests, and to whoever follows them."""
        job, (chosen, tokens, peaks, goes_on, *logprobs) = self.job, outcome
        rows = zip(self.requests, peaks, strict=True)
        raise_first([request.is_live and fault_of(peak, request.is_sampled) for request, peak in rows], self._steps)
        self._steps += 1
        for row, request in enumerate(self.requests):
            request.add(int(tokens[row]), bool(goes_on[row]))
            if job.listener is not None and request.was_live and not request.is_live:
                record = job.record(job.input_ids, torch.empty(0), job.limits)
                request.finish_reason = record.finish_reason(row, self._prompts[row], request.generated)
        if job.streamer is not None and not self._streams_first:
            job.streamer.put(torch.tensor(list(map(int, chosen)), device="cpu"))
        if job.listener is not None:
            job.listener.step(self.requests, next(iter(logprobs), None))

    def finish(self) -> Any:
        """What `generate` returns."""
        job, batch = self.job, self.batch
        if self._late_reads:
            job.runner.trim(len(self._late_reads))
        job.runner.release(batch, list(range(len(batch.rows))))
        self._trim(self._steps)
        if job.streamer is not None:
            job.streamer.end()
        sequences = job.returned(batch.input_ids, slice(None))
        if not job.wants_record:
            return sequences
        lengths = index_of([len(request.generated) for request in self.requests], batch.device)
        record = job.record(batch.input_ids, lengths, job.limits, **self._logprobs.outputs(lengths, self._steps))
        if not job.config.return_dict_in_generate:
            return sequences
        keys = {"sequences": sequences, "scores": self._scores, "logits": self._logits, **job.runner.outputs(batch)}
        return output_of(record, job.model.config.is_encoder_decoder, **keys)


def _wait_for(reads: deque[LateRead]) -> None:
    """Their memory has to outlive the copy."""
    for read in reads:
        read.tolist()


def _may_read_late(job: Job) -> bool:
    """Drafts and buckets go by what the host has read."""
    may_overrun = job.plan.may_overrun and job.runner.can_trim and not job.plan.takes(DRAFTS)
    return may_overrun and is_read_late(job.input_ids.device, job.runner.is_compiled)


def _may_read_whole_drafts(job: Job) -> bool:
    """Only our own code may see a step that is taken back. A grammar reads each token anyway."""
    if is_host(job.input_ids.device) or not job.plan.takes(DRAFTS):
        return False
    sources = job.options, *(request.options for request in job.requests)
    has_grammar = any(source.get(name) is not None for source in sources for name in (*GRAMMARS, "tools"))
    is_unseen = all(map(is_row_wise, job.processors)) and all(map(is_fastgen, job.custom_criteria))
    return is_unseen and not has_grammar and not (job.streamer is not None and job.custom_criteria)


def _is_far_off(criterion: Any, length: int) -> bool:
    """Whether it is a length limit that would neither end a row nor warn. The host knows that without a launch."""
    if type(criterion) is not MaxLengthCriteria:
        return False
    return length < min(criterion.max_length, criterion.max_position_embeddings or criterion.max_length)


def pad_token_of(config: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> Any:
    """What follows a row's end. With nothing to pad with, rows run on as they do in stock."""
    candidates = (
        config._pad_token_tensor,
        getattr(tokenizer, "pad_token_id", None),
        getattr(tokenizer, "eos_token_id", None),
    )
    return next((token for token in candidates if token is not None), None)
