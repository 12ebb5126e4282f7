"""Calls that run at the same time."""

import contextlib
import threading
from concurrent.futures import Future
from unittest import mock

from hf_fastgen.engine import pass_queue
from hf_fastgen.planning.reasons import sharing


def in_thread(work):
    """A daemon, so that a call that hangs fails its test and no more."""
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_result(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(model, calls, around=lambda index: contextlib.nullcontext()):
    """Each call's output or error. No call gets its second token before all have their first."""
    barrier = threading.Barrier(len(calls))

    def generate(index, options):
        steps = []

        def meet(ids, scores):
            if not steps:
                steps.append(barrier.wait(120))
            return scores

        with around(index):
            return model.generate(**{**options, "logits_processor": [meet, *options.get("logits_processor", ())]})

    futures = [in_thread(lambda pair=pair: generate(*pair)) for pair in enumerate(calls)]
    return [future.result(240) for future in futures]


@contextlib.contextmanager
def shared(patience=0.5):
    """The calls in each pass that went through a queue. More patience keeps them together on a busy machine."""
    groups, lead = [], pass_queue.PassQueues._lead

    def spy(self, queue, group, execute):
        groups.append(len(group))
        lead(self, queue, group, execute)

    with (
        mock.patch.object(pass_queue.PassQueues, "_lead", spy),
        mock.patch.object(pass_queue, "LEAST_PATIENCE", patience),
        mock.patch.object(sharing, "usable_cores", lambda: 2),  # the tests leave torch one thread
    ):
        yield groups
