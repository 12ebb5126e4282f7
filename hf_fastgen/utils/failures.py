"""An item's error travels in its place in the list, so that it costs no other item its result.

A generator ends for good with its first exception. So errors pass through ours as values, and `raised` raises them.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")
_NAMED = re.compile(r"(prompt|text|input)s? at position")


@dataclass(frozen=True, eq=False)
class Failure:
    error: Exception


def attempts(items: Iterator[T]) -> Iterator[T | Failure]:
    """Yields each item, or the error that getting it raised."""
    while True:
        try:
            item: T | Failure = next(items)
        except StopIteration:
            return
        except Exception as error:
            item = Failure(error)
        yield item


def _result_of(outcome: T | Failure) -> T:
    if isinstance(outcome, Failure):
        raise outcome.error
    return outcome


def raised(outcomes: Iterable[T | Failure]) -> Iterator[T]:
    """Raises each failure in its turn, and can be read on afterwards."""
    return map(_result_of, outcomes)


def retry_in_halves(
    run: Callable[[list[T]], Iterable[tuple[T, R]]], items: list[T], check: Callable[[], object] = lambda: None
) -> Iterator[tuple[T, R | Failure]]:
    """Yields each item with its result, as `run` does, or with the error that it raises when it runs alone.

    After an error, the items that have no result yet run again in two halves. `check` may raise to prevent that.
    """
    waiting = {id(item): item for item in items}
    try:
        for item, result in run(items):
            del waiting[id(item)]
            yield item, result
    except Exception as error:
        check()
        if len(items) == 1 and waiting:
            yield items[0], Failure(error)
            return
    # The halves run outside of `except`, where the error's traceback no longer holds the failed batch's tensors.
    rest = list(waiting.values())
    middle = len(rest) // 2
    for half in filter(None, (rest[:middle], rest[middle:])):
        yield from retry_in_halves(run, half, check)


def is_out_of_memory(error: Exception) -> bool:
    # Only cuda has a class for it. The last sign is that of mps, for one tensor that is too large.
    signs = "out of memory", "can't allocate memory", "not enough memory", "invalid buffer size"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error).lower() for sign in signs)


def name_in(error: Exception, noun: str, position: int, detail: str = "") -> Exception:
    """Adds the item's position to an error that lacks it. The error keeps its type and traceback."""
    if any(map(_NAMED.search, [str(error), *vars(error).get("__notes__", ())])):
        return error
    subject, arguments = f"The {noun} at position {position}{detail}", error.args
    error.args = (f"{subject}: {error}",)
    if subject not in str(error):  # an OSError or a UnicodeError makes its message from its fields
        error.args = arguments
        vars(error).setdefault("__notes__", []).append(subject)
    return error
