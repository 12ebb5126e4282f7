"""Tells the logger, and whoever observes, what each call did."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hf_fastgen.planning.call import Call
from hf_fastgen.utils.reason import Paths, Reason

logger = logging.getLogger("hf_fastgen")


@dataclass(frozen=True)
class Report:
    paths: Paths
    # Through the decoder, by us and by stock. Both are 0 for a call that stock's loop ran.
    tokens_fed: int
    stock_tokens: int


_observers: list[Callable[[Report], None]] = []
_list_observers: list[Callable[[dict], None]] = []


@contextlib.contextmanager
def _observing(observers: list, callback: Callable) -> Iterator[None]:
    observers.append(callback)
    try:
        yield
    finally:
        observers.remove(callback)


# Within these, a callback gets a report after each call, or the paths of each list that a pipeline is called on.
observe = functools.partial(_observing, _observers)
observe_lists = functools.partial(_observing, _list_observers)


def log_plan(model: object, reasons: Paths) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        lines = [f"fast   {path}" if why is None else f"stock  {path}: {why}" for path, why in reasons.items()]
        logger.debug("Plan for %s:\n%s", type(model).__name__, "\n".join(lines))


def closed_by_reason(paths: Paths) -> dict[Reason, list[str]]:
    """The closed paths that had something to gain."""
    reasons = [reason for reason in paths.values() if reason and not reason.is_moot]
    return {reason: [path for path in paths if paths[path] == reason] for reason in reasons}


def publish(report: Report) -> None:
    for callback in list(_observers):
        callback(report)


def publish_call(call: Call) -> None:
    if call.paths and call.settings.level and call.is_outermost:
        publish(Report(call.paths, call.tally.fed, call.tally.stock))


def publish_list(pipeline: object, paths: Paths) -> None:
    log_plan(pipeline, paths)
    for callback in list(_list_observers):
        callback(paths)
