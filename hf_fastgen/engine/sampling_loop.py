"""The loop for greedy search and sampling."""

from collections import deque
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, MaxLengthCriteria, PreTrainedTokenizerBase

from hf_fastgen.controls.processors.rows import is_fastgen, is_row_wise
from hf_fastgen.controls.sampling.faults import fault_of, raise_first
from hf_fastgen.controls.sampling.rng import RowRNG
from hf_fastgen.controls.sampling.sampler import Sampler, split_warpers
from hf_fastgen.controls.stopping.length import RowMaxLength
from hf_fastgen.engine.job import PAUSE, Job
from hf_fastgen.engine.logprobs import StepLogprobs
from hf_fastgen.engine.outputs import output_of
from hf_fastgen.options.declarations import GRAMMARS
from hf_fastgen.planning.plan import DRAFTS
from hf_fastgen.runtime.runner.runner import Read, Steps
from hf_fastgen.utils import compat
from hf_fastgen.utils.device import LateRead, is_host, is_read_late
from hf_fastgen.utils.rows import index_of, worth_keeping


class Outcome(NamedTuple):
    """What the host reads of a step, with a number for each row. On the device it is one tensor [fields, rows]."""

    chosen: list[float]
    tokens: list[float]  # as the criteria left them, since one may edit the last token
    peaks: list[float]  # each row's best score, which shows a fault
    goes_on: list[float]
    logprobs: list[list[float]]  # for a stream: the fields of `StepLogprobs.last`

    @classmethod
    def of(cls, fields: list[list[float]]) -> "Outcome":
        chosen, tokens, peaks, goes_on, *logprobs = fields
        return cls(chosen, tokens, peaks, goes_on, logprobs)


def sample(job: Job) -> Steps[Any]:
    return SamplingLoop(job).steps()


class SamplingLoop:
    """`input_ids` always has the whole batch, so criteria and streamers see what stock shows them."""

    def __init__(self, job: Job) -> None:
        self._job, self._batch, self._requests = job, job.batch, job.requests
        device = job.batch.device
        kind = job.options.get("output_logprobs")
        self._logprobs = StepLogprobs(kind, job.options.get("top_logprobs"))
        is_sampled = [request.is_sampled for request in job.requests]
        top_ks = job.per_row.values("top_k", job.config.top_k) or [True] * len(is_sampled)
        self._sampler = Sampler(
            *split_warpers(job.processors, job.custom_processors),
            is_sampled,
            has_top_k=list(map(bool, top_ks)),
            device=device,
            wants_scores=job.wants("output_scores") or self._logprobs.needs_scores,
            wants_logprobs=kind == "processed",
        )
        seeds = [request.seed for request in job.requests]
        self._rng = RowRNG(job.seed(), seeds, is_sampled, job.list_indices, device)
        self._criteria = _criteria_of(job)
        pad = pad_token_of(job.config, job.tokenizer)
        self._pad = None if pad is None else torch.as_tensor(pad).to(device)
        # A caller's criterion may ask the streamer what it has seen.
        self._streams_first = compat.STREAMS_BEFORE_CRITERIA and job.streamer is not None and bool(job.custom_criteria)
        self._reads_late = _may_read_late(job)
        self._reads_whole_drafts = _may_read_whole_drafts(job)

        self._is_live = torch.ones(len(is_sampled), dtype=torch.bool, device=device)
        self._scores: tuple | None = () if job.wants("output_scores") else None
        self._logits: tuple | None = () if job.wants("output_logits") else None
        self._steps = 0  # that the requests have had
        self._late_reads: deque[LateRead] = deque()  # of steps that the device has been given since
        self._guessed: deque[Outcome] = deque()  # of steps that were read together with an earlier one
        self._prompts = job.input_ids.tolist() if job.listener else []
        self._on_step = job.listener.follow(job, self._prompts) if job.listener else None

    def steps(self) -> Steps[Any]:
        try:
            while any(request.is_live for request in self._requests):
                outcome = yield from self._step()
                self._deliver(outcome)
        finally:
            for read in self._late_reads:  # their memory has to outlive the copy
                read.wait()
        return self._finish()

    def _step(self) -> Steps[Outcome]:
        if self._guessed:
            yield from self._job.runner.logits(self._batch)  # which needs no pass
            return self._guessed.popleft()
        if self._reads_late and self._steps:
            return (yield from self._step_with_late_read())
        if self._reads_whole_drafts:
            return (yield from self._step_with_whole_draft())
        logits = yield from self._next_logits()
        if self._job.pauses_after_prompts and not self._steps:
            yield PAUSE
        outcome = self._advance(logits)
        del logits  # other jobs run while this one waits
        return Outcome.of((yield Read(outcome)))

    def _step_with_late_read(self) -> Steps[Outcome]:
        """The device is given the next step before the host waits for this one."""
        while len(self._late_reads) < min(2, max(self._job.limits) - self._steps):
            outcome = self._advance((yield from self._next_logits()))
            self._late_reads.append(LateRead(outcome))
        return Outcome.of((yield Read(self._late_reads.popleft().wait())))

    def _step_with_whole_draft(self) -> Steps[Outcome]:
        """Takes all steps of a pass on trust, reads them at once, and takes back those after a wrong guess."""
        steps = [self._advance((yield from self._next_logits()))]
        live_flags = [self._is_live]
        prefetched = self._job.runner.prefetched(self._batch)
        for _, logits in prefetched:
            steps.append(self._advance(logits))
            live_flags.append(self._is_live)
        values = yield Read(torch.stack(steps) if prefetched else steps[0][None])
        outcomes = list(map(Outcome.of, values))
        right = self._right_guesses([guesses for guesses, _ in prefetched], outcomes)
        self._guessed += outcomes[1 : right + 1]
        self._is_live = live_flags[right]
        self._trim(self._steps + right + 1)
        return outcomes[0]

    def _right_guesses(self, drafts: list[list[int]], outcomes: list[Outcome]) -> int:
        """Counts the first steps at which every live row has chosen its guess."""
        is_live: list = [request.is_live for request in self._requests]
        for count, (guesses, outcome) in enumerate(zip(drafts, outcomes, strict=False)):
            pairs = zip(self._batch.rows, guesses, strict=True)
            is_wrong = any(is_live[row] and outcome.tokens[row] != guess for row, guess in pairs)
            if is_wrong or not any(outcome.goes_on):
                return count
            is_live = outcome.goes_on
        return len(drafts)

    def _trim(self, steps: int) -> None:
        """Keeps so many steps."""
        self._batch.input_ids = self._batch.input_ids[:, : self._job.input_ids.shape[1] + steps]
        self._scores = self._scores and self._scores[:steps]
        self._logits = self._logits and self._logits[:steps]
        self._logprobs.trim(steps)

    def _next_logits(self) -> Steps[torch.Tensor]:
        """Finished rows leave first. A cache that is returned holds a closing token, so its row is fed once more."""
        job, batch = self._job, self._batch
        fed = [self._requests[row] for row in batch.rows]
        returns_cache = job.config.return_dict_in_generate
        is_needed = [request.was_live if returns_cache else request.is_live for request in fed]
        if job.drops_rows and (kept := worth_keeping(is_needed, batch.device)):
            job.runner.filter(batch, kept)
            batch.filter(kept)
            self._sampler.restrict(batch.rows)
        return job.runner.logits(batch)

    def _advance(self, logits: torch.Tensor) -> torch.Tensor:
        """Takes one step on the device, with no read, and returns the fields of its `Outcome`."""
        batch = self._batch
        step = batch.input_ids.shape[1] - self._job.input_ids.shape[1]
        is_all_live = step == self._steps and all(request.is_live for request in self._requests)
        tokens, peaks = self._choose(logits, step, is_all_live)
        if self._pad is not None and not is_all_live:
            tokens = torch.where(self._is_live, tokens, self._pad)
        batch.extend(tokens)
        if self._streams_first:
            self._job.streamer.put(tokens.cpu())
        for criterion in self._criteria:
            if not _is_far_off(criterion, batch.input_ids.shape[1]):
                self._is_live = self._is_live > criterion(batch.input_ids, self._scores)  # "and not" in one launch
        fields = [tokens, batch.input_ids[:, -1], peaks, self._is_live]
        if self._on_step is not None:
            fields += self._logprobs.last
        return torch.stack(fields)

    def _choose(self, logits: torch.Tensor, step: int, is_all_live: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the whole batch's tokens and peaks, and keeps what the output is to hold of this step."""
        batch = self._batch
        # These are taken first, since a processor may work in place.
        logprobs = logits.log_softmax(1) if self._logprobs.is_raw else None
        if self._logits is not None:
            self._logits += (batch.spread(logits.clone()),)

        choice = self._sampler(batch.input_ids, logits, self._rng.at(step))
        if choice.scores is not None and self._scores is not None:
            scores = batch.spread(choice.scores)
            if not is_all_live:  # a row that has ended may have NaN
                scores = scores.where(self._is_live[:, None], 0)
            self._scores += (scores,)
        if choice.scores is not None and self._logprobs.needs_scores:
            logprobs = choice.scores.log_softmax(1)
        if logprobs is not None:
            values = self._logprobs.values(logprobs, choice.tokens)
        else:
            values = {} if choice.logprobs is None else {"logprobs": choice.logprobs}
        self._logprobs.add({name: batch.spread(value) for name, value in values.items()})
        return batch.spread(choice.tokens), batch.spread(choice.peaks)

    def _deliver(self, outcome: Outcome) -> None:
        """Hands a step to the requests, and to whoever follows them."""
        job = self._job
        peaks = zip(self._requests, outcome.peaks, strict=True)
        raise_first([request.is_live and fault_of(peak, request.is_sampled) for request, peak in peaks], self._steps)
        self._steps += 1
        for row, request in enumerate(self._requests):
            request.add(int(outcome.tokens[row]), bool(outcome.goes_on[row]))
        if job.streamer is not None and not self._streams_first:
            job.streamer.put(torch.tensor(list(map(int, outcome.chosen)), device="cpu"))
        if self._on_step is not None:
            self._note_finish_reasons()
            for request, (_, *top) in zip(self._requests, zip(*outcome.logprobs, strict=True), strict=False):
                request.top_logprobs = list(zip(map(int, top[::2]), top[1::2], strict=True))
            self._on_step(self._requests, outcome.logprobs[0] if outcome.logprobs else None)

    def _note_finish_reasons(self) -> None:
        job = self._job
        for row, request in enumerate(self._requests):
            if request.was_live and not request.is_live:
                record = job.record(job.input_ids, torch.empty(0), job.limits)
                request.finish_reason = record.finish_reason(row, self._prompts[row], request.generated)

    def _finish(self) -> Any:
        """Returns what `generate` does."""
        job, batch = self._job, self._batch
        if self._late_reads:
            job.runner.trim(len(self._late_reads))
        job.runner.release(batch, list(range(len(batch.rows))))
        self._trim(self._steps)
        if job.streamer is not None:
            job.streamer.end()
        sequences = job.returned(batch.input_ids, slice(None))
        if not job.wants_record:
            return sequences
        lengths = index_of([len(request.generated) for request in self._requests], batch.device)
        record = job.record(batch.input_ids, lengths, job.limits, **self._logprobs.outputs(lengths, self._steps))
        if not job.config.return_dict_in_generate:
            return sequences
        keys = {"sequences": sequences, "scores": self._scores, "logits": self._logits, **job.runner.outputs(batch)}
        return output_of(record, job.model.config.is_encoder_decoder, **keys)


def _criteria_of(job: Job) -> list:
    if not job.has_row_limits:
        return list(job.criteria)
    limits = index_of([min(limit, 2**62) for limit in job.limits], job.batch.device)
    return [RowMaxLength(limits + job.input_ids.shape[1]), *job.criteria_but_length()]


def _may_read_late(job: Job) -> bool:
    """Drafts and buckets go by what the host has read, so they cannot."""
    may_overrun = job.plan.may_overrun and job.runner.can_trim and not job.plan.takes(DRAFTS)
    return may_overrun and is_read_late(job.batch.device, job.runner.is_compiled)


def _may_read_whole_drafts(job: Job) -> bool:
    """Only our own code may see a step that is taken back. A grammar reads each token anyway."""
    if is_host(job.batch.device) or not job.plan.takes(DRAFTS):
        return False
    sources = job.options, *(request.options for request in job.requests)
    has_grammar = any(source.get(name) is not None for source in sources for name in (*GRAMMARS, "tools"))
    is_all_ours = all(map(is_row_wise, job.processors)) and all(map(is_fastgen, job.custom_criteria))
    may_stream_first = job.streamer is not None and bool(job.custom_criteria)
    return is_all_ours and not has_grammar and not may_stream_first


def _is_far_off(criterion: Any, length: int) -> bool:
    """Whether it is a length limit that would neither end a row nor warn. The host knows that without a launch."""
    if type(criterion) is not MaxLengthCriteria:
        return False
    return length < min(criterion.max_length, criterion.max_position_embeddings or criterion.max_length)


def pad_token_of(config: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> Any:
    """The token that follows a row's end. With nothing to pad with, rows run on as they do in stock."""
    candidates = (
        config._pad_token_tensor,
        getattr(tokenizer, "pad_token_id", None),
        getattr(tokenizer, "eos_token_id", None),
    )
    return next((token for token in candidates if token is not None), None)
