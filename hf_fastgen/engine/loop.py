"""The loop for greedy search and sampling."""

from collections import deque
from typing import Any

import torch
from transformers import GenerationConfig, MaxLengthCriteria, PreTrainedTokenizerBase

from hf_fastgen.engine.job import Job
from hf_fastgen.engine.logprobs import StepLogprobs
from hf_fastgen.engine.outputs import output_of
from hf_fastgen.planning.plan import DRAFTS
from hf_fastgen.runner.batch import Batch
from hf_fastgen.runner.model_runner import ModelRunner
from hf_fastgen.sampling.faults import fault_of, raise_first
from hf_fastgen.sampling.rng import RowRNG
from hf_fastgen.sampling.sampler import Sampler, split_warpers
from hf_fastgen.stopping.length import RowMaxLength
from hf_fastgen.utils import compat
from hf_fastgen.utils.device import LateRead, is_read_late
from hf_fastgen.utils.rows import index_of, worth_keeping


class SamplingLoop:
    """`input_ids` always has the whole batch, so criteria and streamers see what stock shows them."""

    def __init__(self, job: Job) -> None:
        self._job, config, per_row = job, job.config, job.per_row
        self._batch = Batch(job.input_ids)
        self._size, device = len(job.input_ids), job.input_ids.device
        is_sampled = per_row.values("do_sample", bool(config.do_sample)) or [bool(config.do_sample)] * self._size
        self._is_sampled = is_sampled
        kind = job.options.get("output_logprobs")
        self._logprobs = StepLogprobs(kind, job.options.get("top_logprobs"))
        self._sampler = Sampler(
            *split_warpers(job.processors, job.own_processors),
            is_sampled,
            has_top_k=[bool(k) for k in per_row.values("top_k", config.top_k) or [True] * self._size],
            device=device,
            wants_scores=job.wants("output_scores") or self._logprobs.needs_scores,
            wants_logprobs=kind == "processed",
        )
        row_seeds = per_row.values("seed", None) or [None] * self._size
        self._rng = RowRNG(job.seed(), row_seeds, is_sampled, job.places, device)
        self._criteria = list(job.criteria)
        if job.has_row_limits:
            max_lengths = index_of([min(limit, 2**62) for limit in job.limits], device) + job.input_ids.shape[1]
            self._criteria = [RowMaxLength(max_lengths), *job.criteria_but_length()]
        pad = pad_token_of(config, job.tokenizer)
        self._pad = None if pad is None else torch.as_tensor(pad).to(device)

        self._is_live = torch.ones(self._size, dtype=torch.bool, device=device)
        self._scores: tuple | None = () if job.wants("output_scores") else None
        self._logits: tuple | None = () if job.wants("output_logits") else None
        self._synced_steps = 0  # what the host knows, maybe one step late
        self._was_live, self._is_late = self._batch.is_live, False
        # A caller's criterion may ask the streamer what it has seen.
        self._streams_first = job.streamer is not None and compat.STREAMS_BEFORE_CRITERIA and bool(job.own_criteria)

    def run(self) -> Any:
        job, runner = self._job, self._job.runner
        if job.listener is not None:
            self._prompts = job.input_ids.tolist()
            job.listener.start(job.reader(), self._prompts)
        self._sync(self._step(runner.logits(self._batch)))
        # Drafts and buckets go by what the host has read.
        may_be_late = job.plan.may_overrun and not job.plan.takes(DRAFTS) and isinstance(runner, ModelRunner)
        self._is_late = may_be_late and is_read_late(self._batch.device, runner.is_compiled)
        unsynced: deque[LateRead] = deque()
        try:
            with compat.decoding_context(job.model):
                while any(self._batch.is_live):
                    self._drop_finished()
                    output = self._step(runner.logits(self._batch))
                    if not self._is_late:
                        self._sync(output)
                        continue
                    unsynced.append(LateRead(output))
                    is_at_limit = self._synced_steps + len(unsynced) == max(job.limits)
                    while any(self._batch.is_live) and len(unsynced) > (0 if is_at_limit else 1):
                        self._sync(unsynced.popleft())
        finally:
            for read in unsynced:  # its memory must outlive the copy
                read.tolist()
        if unsynced and isinstance(runner, ModelRunner):
            runner.trim(len(unsynced))
        runner.release(self._batch, list(range(len(self._batch.rows))))
        self._batch.input_ids = self._batch.input_ids[:, : job.input_ids.shape[1] + self._synced_steps]
        if job.streamer is not None:
            job.streamer.end()
        return self._result()

    def _drop_finished(self) -> None:
        runner = self._job.runner
        # A cache that is returned holds each row's closing token, so the row is fed once more.
        is_needed = self._was_live if self._job.config.return_dict_in_generate else self._batch.is_live
        is_live = [is_needed[row] for row in self._batch.rows]
        if self._job.drops_rows and (kept := worth_keeping(is_live, self._batch.device)):
            runner.filter(self._batch, kept)
            self._batch.filter(kept)
            self._sampler.restrict(self._batch.rows)

    def _step(self, logits: torch.Tensor) -> torch.Tensor:
        """[3, rows] the tokens, the peaks and which rows are live, and for a stream their log-probabilities too."""
        is_all_live = all(self._batch.is_live) and not self._is_late
        tokens, peaks = self._choose(logits, is_all_live)
        if self._pad is not None and not is_all_live:
            tokens = torch.where(self._is_live, tokens, self._pad)
        self._batch.extend(tokens)
        if self._streams_first:
            self._job.streamer.put(tokens.cpu())
        for criterion in self._criteria:
            if not _is_far_off(criterion, self._batch.input_ids.shape[1]):
                self._is_live = self._is_live > criterion(self._batch.input_ids, self._scores)
        logprobs = None if self._job.listener is None else self._logprobs.last
        return torch.stack([tokens, peaks, self._is_live, *([] if logprobs is None else [logprobs])])

    def _sync(self, output: torch.Tensor | LateRead) -> None:
        job, batch = self._job, self._batch
        tokens, peaks, is_live, *logprobs = output.tolist()  # the step's one read
        tokens, self._was_live = list(map(int, tokens)), batch.is_live
        rows = zip(peaks, self._is_sampled, batch.is_live, strict=True)
        raise_first([live and fault_of(peak, is_sampled) for peak, is_sampled, live in rows], self._synced_steps)
        batch.sync(tokens, list(map(bool, is_live)))
        self._synced_steps += 1
        if job.streamer is not None and not self._streams_first:
            job.streamer.put(torch.tensor(tokens, device="cpu"))
        if job.listener is not None:
            job.listener.step(tokens, self._was_live, batch.is_live, next(iter(logprobs), None), self._finish_reason)

    def _finish_reason(self, row: int) -> str:
        record = self._job.record(self._job.input_ids, torch.empty(0), self._job.limits)
        return record.finish_reason(row, self._prompts[row], self._batch.generated[row])

    def _choose(self, logits: torch.Tensor, is_all_live: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The whole batch's tokens and peaks. Keeps what the output is to hold of this step."""
        batch = self._batch
        # Taken first, since a processor may work in place.
        logprobs = logits.log_softmax(1) if self._logprobs.is_raw else None
        if self._logits is not None:
            self._logits += (batch.spread(logits.clone()),)
        choice = self._sampler(batch.input_ids, logits, self._rng.next())
        if choice.scores is not None and self._scores is not None:
            scores = batch.spread(choice.scores)
            self._scores += (scores if is_all_live else scores.where(self._is_live[:, None], 0),)  # may be NaN there
        if choice.scores is not None and self._logprobs.needs_scores:
            logprobs = choice.scores.log_softmax(1)
        values = {} if choice.logprobs is None else {"logprobs": choice.logprobs}
        values = values if logprobs is None else self._logprobs.values(logprobs, choice.tokens)
        self._logprobs.add({name: batch.spread(value) for name, value in values.items()})
        return batch.spread(choice.tokens), batch.spread(choice.peaks)

    def _result(self) -> Any:
        job, batch, steps = self._job, self._batch, self._synced_steps
        sequences = job.returned(batch.input_ids, slice(None))
        if not job.wants_record:
            return sequences
        lengths = index_of(list(map(len, batch.generated)), batch.device)
        record = job.record(batch.input_ids, lengths, job.limits, **self._logprobs.outputs(lengths, steps))
        if not job.config.return_dict_in_generate:
            return sequences
        scores, logits = (None if kept is None else kept[:steps] for kept in (self._scores, self._logits))
        keys = {"sequences": sequences, "scores": scores, "logits": logits, **job.runner.outputs(batch)}
        return output_of(record, job.model.config.is_encoder_decoder, **keys)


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
