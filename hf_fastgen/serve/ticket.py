"""`Ticket`: a request on its way between the event loop and the worker's thread."""

import asyncio
import contextlib
import logging
import traceback
from collections import deque
from collections.abc import Iterable

from hf_fastgen.protocol.deltas import Delta
from hf_fastgen.protocol.errors import RequestError
from hf_fastgen.protocol.requests import Request

logger = logging.getLogger("uvicorn.error")


class Ticket:
    """Its queue has no bound but the reply's length, so the worker never waits for a client."""

    def __init__(self, request: Request, caller: bytes) -> None:
        self.request, self.caller = request, caller
        self.unstarted = deque(range(len(request.rows)))
        self.is_closed = False  # it has failed, or its client has gone
        self._updates: deque[Delta | RequestError] = deque()
        self._has_news = asyncio.Event()
        self.is_urgent = True  # its reader waits for the first update, or has the last of a choice to send
        self._loop = asyncio.get_running_loop()

    def put(self, update: Delta | RequestError) -> None:
        """The reader gets it after `announce`."""
        self._updates.append(update)
        self.is_urgent |= isinstance(update, RequestError) or update.finish_reason is not None

    def fail(self, error: BaseException) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        if isinstance(error, RequestError):
            self.put(error)
        elif isinstance(error, ValueError | ImportError):
            self.put(RequestError(str(error), self.request.parameters.blamed_in(str(error))))
        else:
            self.put(server_error(error))

    async def next_update(self) -> list[Delta] | RequestError:
        """All the deltas that have come, or the error that follows them."""
        while not self._updates:
            self._has_news.clear()
            await self._has_news.wait()
        if isinstance(error := self._updates[0], RequestError):
            return error
        deltas = []
        while self._updates and isinstance(delta := self._updates[0], Delta):
            deltas.append(delta)
            self._updates.popleft()
        return deltas


def announce(tickets: Iterable[Ticket]) -> None:
    """Wakes the readers that have updates, all at once, since each wake-up of the loop takes time from the model."""

    def wake() -> None:
        for ticket in due:
            ticket._has_news.set()

    if due := [ticket for ticket in tickets if ticket._updates]:
        for ticket in due:
            ticket.is_urgent = False
        with contextlib.suppress(RuntimeError):  # the loop has ended
            due[0]._loop.call_soon_threadsafe(wake)


def server_error(error: BaseException) -> RequestError:
    """Logs the error without its message, which may quote the prompt."""
    kind = type(error).__name__
    logger.error("A request failed with a %s at:\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
    return RequestError(f"{kind}: {error}", status=500)
