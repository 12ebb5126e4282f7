"""`prepare` makes jobs, and a `Scheduler` serves them."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import hf_fastgen
from hf_fastgen.api import patches
from hf_fastgen.engine.engine import engine_of
from hf_fastgen.engine.preparation.prepare import prepare
from hf_fastgen.engine.scheduler import Scheduler
from hf_fastgen.utils import compat
from tests.support.models import inputs_for, tiny_model
from tests.support.spies import calls_to, jobs_per_pass

LINEAR = torch.nn.Linear.forward


def calls_for(model, *counts, **options):
    lengths = [dict(max_new_tokens=count, min_new_tokens=count) for count in counts]
    return [{**inputs_for(model, (4 + seed,), seed), **own, **options} for seed, own in enumerate(lengths)]


def drained(scheduler):
    ended = []
    while not scheduler.is_idle:
        ended += scheduler.step()
    return ended


def test_a_scheduler_is_driven_by_hand():
    model = tiny_model("llama")
    calls = calls_for(model, 9, 3, 4)
    with hf_fastgen.install(speculate=False):
        long, short, late = jobs = [prepare(model.generate, **call) for call in calls]
    scheduler = Scheduler(model, max_rows=2)
    for job in jobs:
        scheduler.submit(job)
    assert [scheduler.step() for _ in range(9)] == [[], [], [short], [], [], [], [late], [], [long]]
    assert scheduler.is_idle
    assert [job.output.tolist() for job in jobs] == [model.generate(**call).tolist() for call in calls]


def test_jobs_of_all_kinds_run_side_by_side():
    model = tiny_model("llama")
    calls = calls_for(model, 6, 8, 10, 12)
    calls[1] |= dict(num_beams=2)
    calls[2] |= dict(use_cache=False)
    with hf_fastgen.install(), Scheduler(model) as scheduler:
        for call in calls:
            scheduler.submit(prepare(model.generate, **call))
        outputs = [job.output.tolist() for job in drained(scheduler)]
    assert sorted(outputs) == sorted(model.generate(**call).tolist() for call in calls)


@pytest.mark.parametrize("speed", [{}, dict(share_passes=True, fast_matmul=False)], ids=["lanes", "rows"])
def test_a_job_that_fails_or_is_cancelled_costs_no_other(speed):
    model = tiny_model("gpt2", n_positions=16)
    calls = calls_for(model, 30, 9, 9, 9, 9)  # the first runs out of positions
    calls[0] |= inputs_for(model, (12,))
    calls[1] |= dict(logits_processor=[lambda ids, scores: scores if ids.shape[1] < 8 else {}[0]])
    with hf_fastgen.install(speculate=False, **speed), Scheduler(model) as scheduler, jobs_per_pass() as passes:
        jobs = [prepare(model.generate, **call) for call in calls]
        for job in jobs:
            scheduler.submit(job)
        scheduler.step()
        scheduler.cancel(jobs[2])
        assert set(drained(scheduler)) == set(jobs) - {jobs[2]} and max(passes) == 4
    assert [type(job.error) for job in jobs[:2]] == [IndexError, KeyError] and jobs[2].output is None
    assert [job.output.tolist() for job in jobs[3:]] == [model.generate(**call).tolist() for call in calls[3:]]


def test_leaving_the_scheduler_leaves_no_trace():
    model = tiny_model("llama")
    with Scheduler(model, max_rows=1) as scheduler:
        with hf_fastgen.install():
            for call in calls_for(model, 9, 9):
                scheduler.submit(prepare(model.generate, **call))
        scheduler.step(), scheduler.step()
        assert patches.is_attached() and engine_of(model).members and len(scheduler.waiting) == 1
    assert not patches.is_attached() and not engine_of(model).members and torch.nn.Linear.forward is LINEAR


def test_a_job_is_freed_without_the_garbage_collector():
    model = tiny_model("llama")
    gc.disable()
    try:
        with hf_fastgen.install():
            job = prepare(model.generate, **calls_for(model, 9)[0])
            Scheduler(model).run(job)
        runner = weakref.ref(job.runner)
        del job
        assert runner() is None
    finally:
        gc.enable()


def test_all_jobs_are_read_in_one_transfer(monkeypatch):
    monkeypatch.setattr("hf_fastgen.utils.device.HOST_TYPES", set())
    model = tiny_model("llama")
    with hf_fastgen.install(speculate=False), Scheduler(model) as scheduler:
        for call in calls_for(model, 9, 9, 9):
            scheduler.submit(prepare(model.generate, **call))
        scheduler.step()
        with calls_to(torch.Tensor, "cpu") as transfers, calls_to(torch.Tensor, "tolist") as reads:
            scheduler.step()
    ((joined,),) = transfers
    assert len(reads) == 3 and all(read.untyped_storage() is joined.untyped_storage() for (read,) in reads)


def test_prompts_are_fed_outside_stocks_decoding_context():
    model, events = tiny_model("llama"), []
    context = mock.MagicMock()
    context.__enter__.side_effect = lambda *_: events.append("enter")
    context.__exit__.side_effect = lambda *_: events.append("exit")
    first, second = calls_for(model, 9, 9)
    second["logits_processor"] = [lambda ids, scores: events.append("token") or scores]
    with hf_fastgen.install(), mock.patch.object(compat, "decoding_context", lambda _: context):
        scheduler = Scheduler(model)
        for call in first, second:
            scheduler.submit(prepare(model.generate, **call))
            scheduler.step()
        drained(scheduler)
    assert events == ["enter", "exit", "token", "enter", *["token"] * 8, "exit"]


def test_a_call_that_needs_stocks_loop_has_no_job():
    model = tiny_model("llama")
    with hf_fastgen.install(), pytest.raises(ValueError, match="prefill_chunk_size"):
        prepare(model.generate, **inputs_for(model), prefill_chunk_size=2)
    assert not patches.is_attached()


def test_a_streamers_stop_iteration_reaches_the_caller():
    model, streamer = tiny_model("llama"), mock.Mock()
    streamer.put.side_effect = [None, None, None]
    with hf_fastgen.install(), pytest.raises(StopIteration):
        model.generate(**calls_for(model, 9)[0], streamer=streamer)
