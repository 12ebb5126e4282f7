"""Tells the logger, and whoever observes, what each call did."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

logger = logging.getLogger("hf_fastgen")


@dataclass(frozen=True)
class Report:
    fallback_reasons: dict[str, str | None]  # None for a path that was taken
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


def log_plan(model: object, reasons: Mapping[str, str | None]) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        lines = [f"fast   {path}" if why is None else f"stock  {path}: {why}" for path, why in reasons.items()]
        logger.debug("Plan for %s:\n%s", type(model).__name__, "\n".join(lines))


def publish(report: Report) -> None:
    for callback in list(_observers):
        callback(report)


def publish_list(pipeline: object, paths: dict[str, str | None]) -> None:
    log_plan(pipeline, paths)
    for callback in list(_list_observers):
        callback(paths)
