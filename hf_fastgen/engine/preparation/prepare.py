"""`prepare`: has stock prepare a call, and takes it as a `Job` where decoding would begin.

`generate` may be wrapped, as by PEFT, Whisper or a pipeline, so no argument of ours can reach it. A context variable
asks for the job instead. The call then returns an empty reply, and does not raise: such a wrapper cleans up only after
a `generate` that has returned.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hf_fastgen.engine.job import Job
from hf_fastgen.engine.preparation.empty_replies import Abandoned, empty_reply
from hf_fastgen.planning.call import CALL_MODE, CURRENT, Call, CallMode, Handover, call_mode
from hf_fastgen.planning.plan import LOOP


def prepare(generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Job:
    """The job of `generate(*args, **kwargs)`, which may be any function that comes to call a model's `generate`.

    Submit it to a `Scheduler`, which frees what it holds when it ends or is cancelled.
    """
    handover = _take_over(lambda: generate(*args, **kwargs), call_mode())
    if handover.call is None:
        raise ValueError("hf_fastgen has seen no call of `generate`. Is it installed?")
    if handover.job is None:
        handover.call.exits.close()
        raise ValueError(f"Only stock's own loop can run this call: {handover.call.paths.get(LOOP)}.")
    return handover.job


def planned_call(work: Callable[[], Any]) -> Call | None:
    """The first `generate` call of `work`, with its paths, whichever loop would run it. Nothing is decoded."""
    call = _take_over(work, CallMode()).call
    if call is not None:
        call.exits.close()
    return call


def _take_over(work: Callable[[], Any], mode: CallMode) -> Handover:
    handover = Handover()
    mode_token, call_token = CALL_MODE.set(replace(mode, handover=handover)), CURRENT.set(None)
    try:
        work()
    except (Exception, Abandoned):
        if handover.call is None:  # or else it is about the empty reply, which is not the caller's fault
            raise
    except BaseException:
        if handover.call is not None:
            handover.call.exits.close()
        raise
    finally:
        CURRENT.reset(call_token)
        CALL_MODE.reset(mode_token)
    return handover


def hand_over(call: Call, job: Job | None) -> Any:
    """Gives the call to `prepare`, and returns what `generate` is to return."""
    handover = call.mode.handover
    assert handover is not None
    reply = empty_reply(call)
    call.mode = replace(call.mode, handover=None)  # or the job would be part of a cycle, and outlive its use
    handover.call, handover.job, call.is_handed_over = call, job, True
    return reply
