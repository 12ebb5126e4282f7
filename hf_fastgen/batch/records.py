"""What goes into a run, and what comes out of it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

import torch

from hf_fastgen.cli.loading import Refusal
from hf_fastgen.protocol.errors import TooLong
from hf_fastgen.utils.failures import Failure, retry_in_halves

Rows = Iterator[tuple[str, dict[str, Any] | ValueError]]  # an input file's rows, each after its place, such as "Line 3"


@dataclass(frozen=True)
class Entry:
    """One request of the input."""

    position: int
    place: str  # such as "Line 3", for messages
    custom_id: str
    url: str = ""
    body: str = "{}"  # JSON
    error: str | None = None  # why it could not be read
    cells: dict[str, Any] = field(default_factory=dict)  # its row of the input, if the output is to repeat that


@dataclass(frozen=True)
class Result:
    """What a request came to: the body of a response, or an error."""

    position: int
    custom_id: str
    body: dict[str, Any] | None = None
    error: dict[str, str] | None = None

    @classmethod
    def of_error(cls, entry: Entry, error: Exception) -> "Result":
        if isinstance(error, TooLong):
            code = "context_length_exceeded"
        elif isinstance(error, RuntimeError | MemoryError):
            code = "server_error"
        else:
            code = "invalid_request"
        return cls(entry.position, entry.custom_id, error={"code": code, "message": f"{entry.place}: {error}"})


Task = Callable[[list[Entry]], Iterable[Result]]  # gives each result as it finishes, in any order


def answer(
    entries: list[Entry], prepare: Callable, groups_of: Callable, run: Callable, device: torch.device
) -> Iterator[Result]:
    """Yields a result for each entry. An error costs only the entry that causes it.

    `prepare` checks an entry, and makes a request that has it as `entry`. `groups_of` splits a list of requests into
    those that run together. `run` takes such a group, and yields each request with the body of its response.
    """
    requests, failed = [], []
    for entry in entries:
        try:
            if entry.error is not None:
                raise ValueError(entry.error)
            requests.append(prepare(entry))
        except ImportError as error:  # no fault of the request, so it must not be saved as one
            raise Refusal(str(error)) from error
        except Exception as error:
            failed.append(Result.of_error(entry, error))
    yield from failed
    for group in groups_of(requests):
        check_device = torch.ones(1, device=device).item  # raises if an error has left the device unusable
        yield from starmap(_result, retry_in_halves(run, group, check_device))


def _result(request: Any, outcome: dict[str, Any] | Failure) -> Result:
    if isinstance(outcome, Failure):
        return Result.of_error(request.entry, outcome.error)
    return Result(request.entry.position, request.entry.custom_id, outcome)
