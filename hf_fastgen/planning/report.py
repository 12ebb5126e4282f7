"""Tells the logger, and whoever observes, what each call did."""

import contextlib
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


@contextlib.contextmanager
def observe(callback: Callable[[Report], None]) -> Iterator[None]:
    """Within it, `callback` gets a report after each call, in the thread that made it."""
    _observers.append(callback)
    try:
        yield
    finally:
        _observers.remove(callback)


def log_plan(model: object, reasons: Mapping[str, str | None]) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        lines = [f"fast   {path}" if why is None else f"stock  {path}: {why}" for path, why in reasons.items()]
        logger.debug("Plan for %s:\n%s", type(model).__name__, "\n".join(lines))


def publish(report: Report) -> None:
    for callback in list(_observers):
        callback(report)
