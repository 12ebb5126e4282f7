"""`batch_size="auto"`: sorts a pipeline's prompts, runs them in batches, and gives their outputs in order."""

import gc
import reprlib
import traceback
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from itertools import starmap
from typing import Any

import torch
from torch.utils.data import DataLoader

from hf_fastgen.controls.sampling.rng import as_integer
from hf_fastgen.engine.engine import MOST_ROWS
from hf_fastgen.engine.job import Job
from hf_fastgen.engine.preparation.prepare import prepare
from hf_fastgen.engine.scheduler import Scheduler
from hf_fastgen.planning.call import call_mode
from hf_fastgen.tasks.text_generation.batch_rules import BatchRules
from hf_fastgen.tasks.text_generation.batches import PromptBatch
from hf_fastgen.tasks.text_generation.prompts import Prompt, by_prefix_and_length
from hf_fastgen.tasks.text_generation.stages import Stages
from hf_fastgen.utils.failures import Failure, attempts, is_out_of_memory, name_in, raised
from hf_fastgen.utils.iterables import entries_of, progress_bar, windows

# Prompts that are sorted together. A list has its whole answer at once; a dataset should yield soon.
_LIST_WINDOW, _LAZY_WINDOW = 4096, 256
_REFILL_AT = 0.75  # of a full batch. Each refill takes a pass for its prompts, so it waits for several places

Outcome = dict[str, Any] | Failure


class Batcher:
    """An iterable of what the pipeline's `forward` gives for each input alone. It goes on after an error."""

    def __init__(
        self, stages: Stages, rules: BatchRules, inputs: Any, num_workers: int, *params: Mapping[str, Any]
    ) -> None:
        self._stages, self._rules, self._inputs, self._num_workers = stages, rules, inputs, num_workers
        self._numbered = stages.numbered(inputs)
        self._preprocess_params, self._params = params[0], {**params[1], **rules.changes}
        self._scheduler = Scheduler(rules.model, min(rules.most_rows, MOST_ROWS), rules.budget)
        self._queues: dict[Prompt, deque[Prompt]] = {}  # in which each prompt waits, with those that it may join
        self._running: dict[Job, PromptBatch] = {}
        self._outcomes: dict[Prompt, Outcome] = {}  # of those that have ended before their turn

    def __len__(self) -> int:
        return len(self._inputs)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return raised(self._outcomes_in_order())

    def _outcomes_in_order(self) -> Iterator[Outcome]:
        """A queue runs only when one of its prompts is due, so a faulty prompt fails after those before it."""
        with progress_bar(self._inputs, "Generating", "prompt") as bar:
            for window in self._windows():
                self._enqueue([item for item in window if isinstance(item, Prompt)])
                for item in window:
                    while isinstance(item, Prompt) and item not in self._outcomes:
                        self._serve(self._queues[item], bar)
                        if call_mode().is_over:
                            return
                    yield self._outcomes.pop(item) if isinstance(item, Prompt) else item

    def _windows(self) -> Iterator[list[Prompt | Failure]]:
        if not isinstance(self._inputs, list):
            return windows(self._prompts(), _LAZY_WINDOW)
        # A list gives no answer after an error, so all its prompts are checked before the first is served.
        for place in range(_LIST_WINDOW, len(self)):
            self._encode(place, self._inputs[place])
        return windows(raised(self._prompts()), _LIST_WINDOW)

    def _prompts(self) -> Iterator[Prompt | Failure]:
        numbered: Any = self._numbered
        if isinstance(self._inputs, Sized) and self._num_workers:
            entries = iter(DataLoader(numbered, batch_size=None, num_workers=self._num_workers, collate_fn=tuple))
            return attempts(starmap(self._prompt, entries))
        return attempts(starmap(self._prompt, entries_of(numbered)))

    def _encode(self, place: int, given: Any) -> Any:
        try:
            return self._stages.preprocess((place, given), **self._preprocess_params)
        except Exception as error:
            name_in(error, "prompt", place, f", {reprlib.repr(getattr(given, 'messages', given))}")
            raise

    def _prompt(self, place: int, given: Any) -> Prompt:
        encoded, per_row = self._encode(place, given), self._stages.per_row
        ids, mask = encoded["input_ids"][0].tolist(), encoded.get("attention_mask")
        row = dict(per_row[place] or {}) if per_row is not None else {}
        if isinstance(row.get("seed"), torch.Generator):  # rows may share one, so it is read in their order
            row["seed"] = as_integer(row["seed"])
        limit = row.get("max_new_tokens") or self._rules.limit(len(ids))
        return Prompt(place, encoded["prompt_text"], ids, mask, row, limit)

    def _enqueue(self, prompts: list[Prompt]) -> None:
        by_kind: dict[Any, deque[Prompt]] = {}
        for prompt in by_prefix_and_length(prompts):
            by_kind.setdefault(self._rules.kind_of(prompt), deque()).append(prompt)
        self._queues = {prompt: queue for queue in by_kind.values() for prompt in queue}

    def _serve(self, waiting: deque[Prompt], bar: Any) -> None:
        """Runs the next batch, and further ones from `waiting` as rows end, until nothing is running."""
        pipeline = self._stages.pipeline
        self._running.clear()
        with self._scheduler as scheduler, pipeline.device_placement():
            self._submit(waiting, bar)
            while not scheduler.is_idle:
                for job in scheduler.step():
                    self._collect(job, waiting, bar)
                if self._should_refill(waiting):
                    self._submit(waiting, bar)

    def _should_refill(self, waiting: deque[Prompt]) -> bool:
        scheduler = self._scheduler
        if not waiting or scheduler.waiting or not scheduler.running or call_mode().is_over:
            return False
        if not all(job.plan.joining for job in scheduler.running):
            return False
        is_nearly_full = (
            scheduler.rows > _REFILL_AT * scheduler.max_rows or scheduler.tokens > _REFILL_AT * scheduler.max_tokens
        )
        return not is_nearly_full and self._fits(1, len(waiting[0].ids) + waiting[0].limit)

    def _fits(self, prompts: int, length: int) -> bool:
        rows = prompts * self._rules.rows_per_prompt
        return self._scheduler.has_room(rows, rows * length)

    def _take(self, waiting: deque[Prompt]) -> list[Prompt]:
        """The first prompt, and as many more as there is room for."""
        prompts = [waiting.popleft()]
        width, limit = len(prompts[0].ids), prompts[0].limit
        while waiting:
            width, limit = max(width, len(waiting[0].ids)), max(limit, waiting[0].limit)
            # A row that has ended may stay in the batch, and must not run out of positions there.
            if not self._fits(len(prompts) + 1, width + limit) or width + limit > self._rules.positions:
                break
            prompts.append(waiting.popleft())
        return prompts

    def _submit(self, waiting: deque[Prompt], bar: Any) -> None:
        batch = PromptBatch(self._take(waiting), self._stages, self._rules)
        if call_mode().handover is not None:  # `explain` takes the first call for itself
            batch.generate(self._params, has_company=False)
            return
        try:
            job = prepare(batch.generate, self._params, has_company=bool(self._running))
        except Exception as error:
            self._after_error(error, batch.prompts, waiting, bar)
        else:
            self._scheduler.submit(job)
            self._running[job] = batch

    def _collect(self, job: Job, waiting: deque[Prompt], bar: Any) -> None:
        batch = self._running.pop(job)
        if job.error is None:
            self._outcomes.update(zip(batch.prompts, batch.outputs(job), strict=True))
            bar.update(len(batch.prompts))
            return
        has_streamed = job.listener is not None and any(request.generated for request in job.requests)
        if has_streamed and len(batch.prompts) > 1:  # a stream cannot take its pieces back
            job.error.args = (f"In the batch of the prompts at positions {batch.places}: {job.error}",)
            raise job.error
        self._after_error(job.error, batch.prompts, waiting, bar)

    def _after_error(self, error: Exception, prompts: list[Prompt], waiting: deque[Prompt], bar: Any) -> None:
        """A batch waits again in halves, until the error is down to one prompt."""
        traceback.clear_frames(error.__traceback__)  # they hold its tensors while the others run
        half, scheduler = (len(prompts) + 1) // 2, self._scheduler
        if is_out_of_memory(error) and (len(prompts) > 1 or self._running):  # all later batches are smaller too
            gc.collect()
            length = max(len(prompt.ids) for prompt in prompts) + max(prompt.limit for prompt in prompts)
            tokens = scheduler.tokens + half * self._rules.rows_per_prompt * length
            scheduler.max_tokens = min(tokens, scheduler.max_tokens * 3 // 4)
            waiting.extendleft(reversed(prompts))
        elif len(prompts) > 1:
            for part in prompts[:half], prompts[half:]:
                self._queues.update(dict.fromkeys(part, deque(part)))
        else:
            self._outcomes[prompts[0]] = Failure(error)
            bar.update()
