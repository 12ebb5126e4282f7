"""`Worker`: runs the model for all requests."""

import asyncio
import contextlib
import functools
import queue
import time
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass

from hf_fastgen.api import patches
from hf_fastgen.engine.job import Job
from hf_fastgen.engine.scheduler import Scheduler
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.protocol.errors import RequestError
from hf_fastgen.serve.jobs import Jobs, last_delta, misses_a_prefix
from hf_fastgen.serve.patience import PATIENCE, POLL, aside, patiently
from hf_fastgen.serve.ticket import Ticket, announce
from hf_fastgen.tasks.text_generation.batch_rules import token_budget

_SEND_EVERY = 0.04  # seconds. Quicker passes send their tokens together, since each write takes time from the model
_ENDED = "The server has stopped running its model."


@dataclass(frozen=True)
class Limits:
    requests: int = 256  # that run or wait
    rows: int = 32  # that run
    tokens: int | None = None  # that those may hold when another starts. By default, as many as in a pipeline's batch


class Worker:
    """One thread calls `run`, and the event loop the other public methods. Each choice is a job of one row."""

    def __init__(self, jobs: Jobs, limits: Limits) -> None:
        self.jobs, self._limits = jobs, limits
        self._most_tokens = limits.tokens or token_budget(jobs.model, ModelFacts(jobs.model))
        self._scheduler = Scheduler(jobs.model, limits.rows)
        self._has_ended = False
        self._inbox: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()  # None ends `run`
        self._reading = 0  # requests that have no ticket yet
        self.tickets: set[Ticket] = set()  # all that run or wait
        # Only `run` uses these.
        self._waiting: deque[Ticket] = deque()  # for their next choice to start
        self._preparing: dict[Future[Job], Ticket] = {}
        self._running: dict[Job, Ticket] = {}
        self._last_sent = 0.0

    @property
    def requests(self) -> int:
        return self._reading + len(self.tickets)

    def require_running(self) -> None:
        if self._has_ended:
            raise RequestError(_ENDED, status=503)

    def require_room(self) -> None:
        self.require_running()
        if self.requests >= self._limits.requests:
            message = f"The server has {self._limits.requests} requests already, which is its limit. Try again soon."
            raise RequestError(message, code="rate_limit_exceeded", status=429)

    async def submit(self, url: str, body: bytes, caller: bytes) -> Ticket:
        """The request is read aside, since a long one takes seconds to tokenize."""
        self.require_room()
        self._reading += 1
        try:
            request = await asyncio.wrap_future(aside(self.jobs.read, url, body))
        finally:
            self._reading -= 1
        self.tickets.add(ticket := Ticket(request, caller))
        self._inbox.put(ticket)
        if self._has_ended:  # in the meantime
            self._fail_all()
        return ticket

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        try:
            with patches.attached(), self._scheduler:
                while self._receive():
                    self._step()
        finally:
            self._has_ended = True
            self._fail_all()

    def _fail_all(self) -> None:
        tickets, self.tickets = list(self.tickets), set()
        for ticket in tickets:
            ticket.fail(RequestError(_ENDED, status=503))
        announce(tickets)

    def _receive(self) -> bool:
        """Takes in new tickets, and waits for one if there is no work. Returns False when it is time to end."""
        patience = 0 if self._running or self._waiting else POLL if self._preparing else None
        with contextlib.suppress(queue.Empty):
            while (ticket := self._inbox.get(timeout=patience)) is not None:
                self._waiting.append(ticket)
                patience = 0
            return False
        return True

    def _step(self) -> None:
        served = list(self.tickets)  # with those that end in this step
        try:
            self._start_next()
            self._drop_closed()
            self._advance()
        finally:
            if is_due := time.monotonic() >= self._last_sent + _SEND_EVERY:
                self._last_sent = time.monotonic()
            announce(ticket for ticket in served if is_due or ticket.is_urgent)

    def _start_next(self) -> None:
        """Starts one choice at most, so that its prompt is in the prefix cache for the next."""
        if not self._next_prepared() and self._waiting and self._has_room(self._waiting[0]):
            self._start(self._waiting.popleft())
        if prepared := self._next_prepared():
            ticket = self._preparing[prepared]
            if prepared.exception() or ticket.is_closed or self._has_room(ticket):
                self._submit(prepared, self._preparing.pop(prepared))

    def _next_prepared(self) -> Future[Job] | None:
        return next((prepared for prepared in self._preparing if prepared.done()), None)

    def _advance(self) -> None:
        for job in self._scheduler.step():
            self._release(ticket := self._running.pop(job))
            if job.error is None:
                ticket.put(last_delta(job))
            else:
                ticket.fail(job.error)
                job.error = None  # its traceback refers to the job
        if not self._running:  # a pass that ran out of memory has lowered it
            self._scheduler.max_rows = self._limits.rows

    def _has_room(self, ticket: Ticket) -> bool:
        """For its next choice. One that is still being prepared holds none, since that may take long."""
        held = sum(job.input_ids.shape[1] + len(job.requests[0].generated) for job in self._running)
        needed = len(ticket.request.rows[ticket.unstarted[0]].prompt.ids)
        return not held or (len(self._running) < self._scheduler.max_rows and held + needed <= self._most_tokens)

    def _start(self, ticket: Ticket) -> None:
        if ticket.request.parameters.echoes:
            try:
                self.jobs.echo(ticket, ticket.unstarted[0])
            except Exception as error:
                ticket.fail(error)
        if ticket.request.generates and not ticket.is_closed:
            self._prepare(ticket)
        else:
            self._requeue(ticket)

    def _prepare(self, ticket: Ticket) -> None:
        prepared = aside(self.jobs.prepare, ticket, ticket.unstarted[0])
        self._preparing[prepared] = ticket
        wait([prepared], PATIENCE)  # a schema may take much longer to compile

    def _submit(self, prepared: Future[Job], ticket: Ticket) -> None:
        if (error := prepared.exception()) is not None:
            ticket.fail(error)
        elif misses_a_prefix(job := prepared.result()) and not ticket.is_closed:
            self._scheduler.cancel(job)
            self._prepare(ticket)  # which is quick now, since its grammar is compiled
            return
        else:
            if ticket.request.parameters.is_constrained:
                job.loop = functools.partial(patiently, job.loop)
            self._running[job] = ticket
            self._scheduler.submit(job)
        self._requeue(ticket)

    def _requeue(self, ticket: Ticket) -> None:
        """Requests take turns, so that one with many choices holds up no other."""
        ticket.unstarted.popleft()
        if ticket.unstarted and not ticket.is_closed:
            self._waiting.append(ticket)
        self._release(ticket)

    def _drop_closed(self) -> None:
        for ticket in [ticket for ticket in self._waiting if ticket.is_closed]:
            self._waiting.remove(ticket)
            self._release(ticket)
        for job, ticket in list(self._running.items()):
            if ticket.is_closed:
                self._scheduler.cancel(job)
                del self._running[job]
                self._release(ticket)

    def _release(self, ticket: Ticket) -> None:
        """Frees a ticket's place, unless it has work left."""
        if ticket not in (*self._waiting, *self._preparing.values(), *self._running.values()):
            self.tickets.discard(ticket)
