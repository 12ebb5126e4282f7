"""The server's routes, and how it shuts down."""

import asyncio
import functools
import secrets
import socket
import threading
import time
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hf_fastgen.protocol.errors import RequestError
from hf_fastgen.protocol.fields import FIELDS
from hf_fastgen.protocol.replies import writer_of
from hf_fastgen.serve.answers import GONE, Answer, error_response, json_response
from hf_fastgen.serve.guards import Guard, body_of
from hf_fastgen.serve.ticket import server_error
from hf_fastgen.serve.worker import Worker

GRACE = 5  # seconds that clients have to read the last replies, at shutdown
_KEEP_ALIVE = 75  # seconds. Clients drop an idle connection sooner, and so never send on one that is being closed


class Server(uvicorn.Server):
    def __init__(self, name: str, worker: Worker, keys: list[str]) -> None:
        """Replies give `name` as their model."""
        self._name, self._worker, self._guard = name, worker, Guard(keys)
        self._model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "hf_fastgen"}
        app = FastAPI(openapi_url=None, exception_handlers={RequestError: _refused, HTTPException: _has_no_route})
        app.add_route("/health", self._health)
        app.add_route("/v1/models", self._list_models)
        app.add_route("/v1/models/{name:path}", self._show_model)
        for url in FIELDS:
            app.add_route(url, functools.partial(self._generate, url), ["POST"], url)
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", timeout_keep_alive=_KEEP_ALIVE))

    def serve_on(self, listener: socket.socket) -> None:
        """Returns after the shutdown. The model runs in this thread, which has OpenMP's team from loading it."""

        def answer_http() -> None:
            try:
                self.run([listener])
            finally:
                self._worker.stop()

        (http := threading.Thread(target=answer_http)).start()
        try:
            self._worker.run()
        finally:
            self.should_exit = True
            http.join()

    async def _health(self, request: Request) -> Response:
        self._guard.refuse_pages(request)
        self._worker.require_running()
        return json_response({"status": "ok"})

    async def _list_models(self, request: Request) -> Response:
        self._guard.caller_of(request)
        return json_response({"object": "list", "data": [self._model]})

    async def _show_model(self, request: Request) -> Response:
        self._guard.caller_of(request)
        if request.path_params["name"] != self._name:
            raise RequestError(f"This server has only {self._name}.", "model", "model_not_found", 404)
        return json_response(self._model)

    async def _generate(self, url: str, http: Request) -> Response:
        caller = self._guard.caller_of(http)
        self._worker.require_room()
        try:
            ticket = await self._worker.submit(url, await body_of(http), caller)
        except RequestError:
            raise
        except ClientDisconnect:
            return error_response(GONE)
        except Exception as error:
            return error_response(server_error(error))
        return Answer(ticket, writer_of(ticket.request, self._name, secrets.token_hex(12)))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn lets running replies end, but would also wait forever for a client that does not read."""
        closing = asyncio.ensure_future(super().shutdown(sockets))
        has_work = True
        while has_work and not closing.done():
            has_work = bool(self._worker.requests)
            await asyncio.wait([closing], timeout=GRACE)


async def _refused(request: Request, error: RequestError) -> Response:
    return error_response(error)


async def _has_no_route(request: Request, error: Any) -> Response:
    message = f"There is no {request.method} {request.url.path}. Requests go by POST to {', '.join(FIELDS)}."
    return error_response(RequestError(message, status=error.status_code))
