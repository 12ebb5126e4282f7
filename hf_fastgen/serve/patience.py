"""Lets the other jobs go on while one is busy with its grammar, whose cost the client decides."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from typing import Any

import torch

from hf_fastgen.engine.job import PAUSE, Job
from hf_fastgen.runtime.runner.runner import Steps

PATIENCE = 0.02  # seconds for which the others wait
POLL = 0.001


def patiently(helpers: Executor, loop: Callable[[Job], Steps[Any]], job: Job) -> Steps[Any]:
    """Stands in for a job's `loop`. What it does between two passes runs in one of the `helpers`."""
    job.pauses_after_prompts = True
    steps = loop(job)
    need = next(steps)  # which feeds the prompt
    resumed: Future = Future()
    resumed.set_result(None)
    try:
        while True:
            answer = yield need
            resumed = helpers.submit(contextvars.copy_context().run, _resume, steps, answer)
            wait([resumed], PATIENCE)
            while not resumed.done():
                yield PAUSE
                wait([resumed], POLL)
            if (need := resumed.result()) is None:
                return None
    finally:
        resumed.add_done_callback(lambda _: steps.close())


@torch.no_grad()
def _resume(steps: Steps[Any], answer: Any) -> Any:
    """The job's next need, or None at its end."""
    try:
        return steps.send(answer)
    except StopIteration:
        return None
