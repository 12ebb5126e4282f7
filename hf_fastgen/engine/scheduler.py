"""`Scheduler`: one thread's waiting and running jobs. `generate` gives it one, and a pipeline's list many."""

import math
from collections import deque
from contextlib import ExitStack
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_fastgen.engine.engine import engine_of
from hf_fastgen.engine.job import Job
from hf_fastgen.runtime.kernels import matmul
from hf_fastgen.runtime.runner.runner import Passes, Read, Steps
from hf_fastgen.utils import compat
from hf_fastgen.utils.device import read_together
from hf_fastgen.utils.failures import is_out_of_memory


class Scheduler:
    """Jobs that run together have at most `max_rows` rows, which may come to hold `max_tokens` tokens.

    A job that ends has its `output` or its `error`. As a context manager, the scheduler cancels the others on exit.
    """

    def __init__(self, model: PreTrainedModel, max_rows: float = math.inf, max_tokens: float = math.inf) -> None:
        self.max_rows, self.max_tokens = max_rows, max_tokens
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Steps[Any]] = {}
        self._needs: dict[Job, Passes | Read] = {}  # what each running job waits for
        self._ended: list[Job] = []
        self._model, self._engine = model, engine_of(model)
        self._member = self._engine.new_member()
        self._decoding: ExitStack | None = None

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *exception: object) -> None:
        with ExitStack() as stack:  # so that an error in one leaves no other behind
            stack.callback(self._rest)
            for job in [*self.waiting, *self.running]:
                stack.callback(self.cancel, job)

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    @property
    def rows(self) -> int:
        return sum(job.rows for job in self.running)

    @property
    def tokens(self) -> int:
        return sum(job.tokens for job in self.running)

    def has_room(self, rows: int, tokens: int) -> bool:
        """Whether a job of that size fits beside those that are running."""
        return self.rows + rows <= self.max_rows and self.tokens + tokens <= self.max_tokens

    def submit(self, job: Job) -> None:
        self.waiting.append(job)

    def cancel(self, job: Job) -> None:
        """Drops a job that has not ended. It gets neither an output nor an error."""
        if job in self.waiting:
            self.waiting.remove(job)
        self._close(job)

    def step(self) -> list[Job]:
        """Starts the jobs that fit, gives each running job its next token, and returns those that have ended."""
        with torch.no_grad():
            self._admit()
            self._enter_decoding()
            self._run_passes()
            self._read()
        ended, self._ended = self._ended, []
        return ended

    def run(self, job: Job) -> Any:
        """Serves one job to its end, and returns its output or raises its error."""
        with self:
            self.submit(job)
            while not self.is_idle:
                self.step()
        return job.result()

    def _admit(self) -> None:
        while self.waiting and (not self.running or self.has_room(self.waiting[0].rows, self.waiting[0].tokens)):
            self._leave_decoding()
            job = self.waiting[0]
            job.forward.prompt_turn = self._engine.turn_for(job, job.input_ids.numel())
            self.running[job] = job.steps()
            self.waiting.popleft()
            self._resume(job, None)  # which feeds its prompts

    def _run_passes(self) -> None:
        passes = {job: need for job, need in self._needs.items() if isinstance(need, Passes)}
        for job in passes:
            job.forward.is_crowded = len(self.running) > 2 and job.plan.joining is not None
        for jobs in self._engine.groups(passes):
            self._run_group({job: passes[job] for job in jobs})

    def _run_group(self, passes: dict[Job, Passes]) -> None:
        try:
            answers = self._engine.run(self._member, passes)
        except Exception as error:
            if len(passes) == 1:
                self._end(next(iter(passes)), error)
                return
            if is_out_of_memory(error):
                self.max_rows = max(self.rows * 3 // 4, 1)
        else:
            for job, logits in answers.items():
                self._resume(job, logits)
            return
        for job, own in passes.items():  # so that only the job at fault gets the error
            self._run_group({job: own})

    def _read(self) -> None:
        tensors = {job: need.tensor for job, need in self._needs.items() if isinstance(need, Read)}
        for job, values in zip(tensors, read_together(list(tensors.values())), strict=True):
            self._resume(job, values)

    def _resume(self, job: Job, answer: Any) -> None:
        try:
            with matmul.using(job.call.products):
                self._needs[job] = self.running[job].send(answer)
        except StopIteration as end:
            job.output = end.value
            self._end(job)
        except Exception as error:
            self._end(job, error)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        job.error = error
        self._ended.append(job)
        self._close(job)

    def _close(self, job: Job) -> None:
        self._needs.pop(job, None)
        with job.call.exits:
            if (steps := self.running.pop(job, None)) is not None:
                steps.close()
            if not self.running:
                self._rest()

    def _enter_decoding(self) -> None:
        """Stock's sampling loop switches some models to other kernels after the prompt."""
        if self._decoding is None and any(job.config.num_beams == 1 for job in self.running):
            self._decoding = ExitStack()
            self._decoding.enter_context(compat.decoding_context(self._model))

    def _leave_decoding(self) -> None:
        decoding, self._decoding = self._decoding, None
        if decoding is not None:
            decoding.close()

    def _rest(self) -> None:
        """While nothing runs, the model is as it was, and no other thread waits for this one."""
        self._engine.leave(self._member)
        self._leave_decoding()
