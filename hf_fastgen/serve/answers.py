"""`Answer`: the HTTP response to a request that the worker has taken."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from hf_fastgen.protocol.deltas import Delta
from hf_fastgen.protocol.errors import RequestError
from hf_fastgen.protocol.writer import Writer
from hf_fastgen.serve.ticket import Ticket, announce

GONE = RequestError("The client has gone.", status=499)  # nginx's status for it, which only the log sees
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: dict[str, Any], status: int = 200) -> Response:
    """`JSONResponse` would fail on half a surrogate pair, which a request may have had."""
    return Response(json.dumps(body), status, _HEADERS.get(status), "application/json")


def error_response(error: RequestError) -> Response:
    return json_response(error.body(), error.status)


class Answer(Response):
    """It sends nothing before the first token, so that an error up to then has its status."""

    def __init__(self, ticket: Ticket, writer: Writer) -> None:
        super().__init__()
        self._ticket, self._writer = ticket, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            response = await self._response()
            if isinstance(response, StreamingResponse):
                await response.stream_response(send)  # calling it would start a second watcher
            else:
                await response(scope, receive, send)
        finally:
            self._ticket.is_closed = True
            watcher.cancel()

    async def _response(self) -> Response:
        writer = self._writer
        while not writer.is_done:
            if isinstance(update := await self._ticket.next_update(), RequestError):
                return error_response(update)
            events = self._add(update)
            if writer.parameters.given.get("stream"):
                return StreamingResponse(self._stream(events), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        return json_response(writer.stamp | writer.body())

    def _add(self, deltas: list[Delta]) -> list[dict[str, Any]]:
        return [event for delta in deltas for event in self._writer.add(delta)]

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._ticket.fail(GONE)
        announce([self._ticket])

    async def _stream(self, events: list[dict[str, Any]]) -> AsyncIterator[str]:
        yield "".join(map(_frame, events))
        while not self._writer.is_done:
            if isinstance(update := await self._ticket.next_update(), RequestError):
                yield _frame(self._writer.failure(update))
                return
            if events := self._add(update):
                yield "".join(map(_frame, events))
        yield self._writer.stream_end


def _frame(event: dict[str, Any]) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
