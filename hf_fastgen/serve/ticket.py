"""`Ticket`: a request on its way between the event loop and the worker's thread."""

import asyncio
import contextlib
import logging
import traceback
from collections import deque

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
        self._updates: asyncio.Queue[Delta | RequestError] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def put(self, update: Delta | RequestError) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._updates.put_nowait, update)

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

    async def next_update(self) -> Delta | RequestError:
        return await self._updates.get()


def server_error(error: BaseException) -> RequestError:
    """Logs the error without its message, which may quote the prompt."""
    kind = type(error).__name__
    logger.error("A request failed with a %s at:\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
    return RequestError(f"{kind}: {error}", status=500)
