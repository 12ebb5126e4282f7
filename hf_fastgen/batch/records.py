"""What goes into a run, and what comes out of it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Rows = Iterator[tuple[str, dict[str, Any] | ValueError]]  # of an input file, each with its place there


class Refusal(Exception):
    """The run cannot go on. The message is all that the user needs."""


class TooLong(ValueError):
    """A prompt and its reply do not fit the model."""


@dataclass(frozen=True)
class Entry:
    """One request of the input."""

    position: int
    place: str  # such as "Line 3", for messages
    custom_id: str
    url: str = ""
    body: str = "{}"  # JSON
    error: str | None = None  # why it could not be read


@dataclass(frozen=True)
class Result:
    """Has the body of a response, or an error."""

    position: int
    custom_id: str
    body: dict[str, Any] | None = None
    error: dict[str, str] | None = None

    @classmethod
    def of_error(cls, entry: Entry, error: Exception) -> "Result":
        if isinstance(error, TooLong):
            code = "context_length_exceeded"
        else:
            code = "server_error" if isinstance(error, RuntimeError | MemoryError) else "invalid_request"
        return cls(entry.position, entry.custom_id, error={"code": code, "message": f"{entry.place}: {error}"})


Task = Callable[[list[Entry]], Iterable[Result]]  # gives each result as it finishes, in any order


def prepared(entries: list[Entry], prepare: Callable[[Entry], T]) -> tuple[list[T], list[Result]]:
    """What `prepare` makes of the good entries, and the errors of the others."""
    ready, failed = [], []
    for entry in entries:
        try:
            if entry.error is not None:
                raise ValueError(entry.error)
            ready.append(prepare(entry))
        except ImportError as error:  # no fault of the request, so it must not be saved as one
            raise Refusal(str(error)) from error
        except Exception as error:
            failed.append(Result.of_error(entry, error))
    return ready, failed


def isolating(run: Callable[[list], Iterable[Result]], jobs: list, check: Callable[[], Any]) -> Iterator[Result]:
    """After an error, the unanswered jobs run again in halves, until it is down to one. Each job has an `entry`.

    `check` raises if the error has left the device unusable.
    """
    waiting = {job.entry.position: job for job in jobs}
    try:
        for result in run(jobs):
            del waiting[result.position]
            yield result
    except Exception as error:
        check()
        if len(jobs) == 1 and waiting:
            yield Result.of_error(jobs[0].entry, error)
            return
    rest = list(waiting.values())
    for half in filter(None, (rest[: len(rest) // 2], rest[len(rest) // 2 :])):
        yield from isolating(run, half, check)
