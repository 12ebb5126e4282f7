"""Prepares a call for real, and leaves it before its first token."""

from collections.abc import Callable
from typing import Any

from hf_fastgen.planning.call import CALL_MODE, CURRENT, Call, CallMode, DryRunEnded


def dry_run(work: Callable[[], Any]) -> Call | None:
    """The first `generate` call of `work`, with its plan. None if it made none that our hooks see."""
    mode, current = CALL_MODE.set(CallMode(is_dry_run=True)), CURRENT.set(None)
    try:
        work()
    except DryRunEnded as ended:
        return ended.call
    finally:
        CURRENT.reset(current)
        CALL_MODE.reset(mode)
    return None
