"""Lets the other jobs go on while one is busy with work whose cost its client decides, such as a grammar."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch

from hf_fastgen.engine.job import PAUSE, Job
from hf_fastgen.runtime.runner.runner import Steps

PATIENCE = 0.02  # seconds for which the others wait
POLL = 0.001
T = TypeVar("T")


def aside(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Runs in a thread that ends with the work.

    A pool's threads would each keep a team of OpenMP's. With more of those than cores, they all sleep between two
    ops, which slows the model's passes by a third.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


def patiently(loop: Callable[[Job], Steps[Any]], job: Job) -> Steps[Any]:
    """Stands in for a job's `loop`. What it does between two passes runs aside."""
    job.pauses_after_prompts = True
    steps = loop(job)
    need = next(steps)  # which feeds the prompt
    resumed: Future = Future()
    resumed.set_result(None)
    try:
        while True:
            answer = yield need
            resumed = aside(_resume, steps, answer)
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
