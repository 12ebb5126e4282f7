"""`Jobs`: makes a job of each choice of a request, such that all can share their passes."""

import json
from dataclasses import replace
from typing import Any, Literal

import torch

from hf_fastgen.api import patches
from hf_fastgen.api.channel import Channel
from hf_fastgen.engine.job import Job
from hf_fastgen.engine.preparation.prepare import prepare
from hf_fastgen.engine.scheduler import Scheduler
from hf_fastgen.planning.call import Installed, mode_with
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.planning.plan import SHARED_PASSES, Plan
from hf_fastgen.protocol.deltas import Delta, DeltaReader
from hf_fastgen.protocol.errors import RequestError
from hf_fastgen.protocol.fields import COMPLETION, MOST_CHOICES
from hf_fastgen.protocol.messages import without_nulls
from hf_fastgen.protocol.parameters import parameters_of
from hf_fastgen.protocol.requests import Request, RequestReader
from hf_fastgen.runtime.cache.prefix_cache import PrefixCache
from hf_fastgen.serve.prefixes import CallersCache
from hf_fastgen.serve.ticket import Ticket

CHAT_TOKENS = 2**15  # for a request that names no limit
PREFIX_CACHE_SIZE = "1GiB"
_WORTH_PREPARING_AGAIN = 32  # tokens


class Jobs:
    def __init__(
        self, model: Any, tokenizer: Any, exact: bool = False, prefix_cache: PrefixCache | Literal[False] | None = None
    ) -> None:
        self.model, self._tokenizer = model, tokenizer
        self._reader = RequestReader(model, tokenizer, CHAT_TOKENS)
        # All requests get the same options, since calls that differ in them have passes of their own.
        self._speed = {"exact": True, "share_passes": True}
        keeps_bits = exact and ModelFacts(model).half_precision
        if keeps_bits and prefix_cache:
            raise ValueError("in half precision a cached prefix rounds differently, so --exact has no --prefix-cache.")
        if prefix_cache is None and not keeps_bits:
            prefix_cache = PrefixCache(PREFIX_CACHE_SIZE)
        self._prefix_cache = prefix_cache or None
        if self._plan().sharing != "lanes":
            self._speed = {"exact": True} if keeps_bits else {"exact": False, "share_passes": True}
        self.why_unshared = self._plan().paths[SHARED_PASSES]

    def _plan(self) -> Plan:
        job = self._prepare(self.read(COMPLETION, b'{"prompt": "Hi", "max_tokens": 1}'), 0, Channel(), None)
        Scheduler(self.model).cancel(job)
        return job.plan

    def read(self, url: str, body: bytes) -> Request:
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise RequestError("The body has to be a JSON object.")
        parameters = parameters_of(url, given, {})
        if "chat_template" in without_nulls(parameters.template_options):
            raise RequestError("A request cannot bring its own `chat_template`.", "chat_template_kwargs")
        if (choices := len(parameters.prompts) * parameters.samples) > MOST_CHOICES:
            message = f"A request may have {MOST_CHOICES} choices, but `n` for each prompt makes {choices}."
            raise RequestError(message, "n" if parameters.samples > 1 else "prompt")
        return self._reader.read(parameters, seed=int(torch.randint(2**62, ())))

    def echo(self, ticket: Ticket, row: int) -> None:
        """Gives the ticket the prompt of a row, which may take a pass of the model."""
        ticket.put(DeltaReader(ticket.request, row, self._tokenizer).echo(self.model))

    def prepare(self, ticket: Ticket, row: int) -> Job:
        """The job gives the ticket its deltas as it runs, all but the last."""
        listener = _Listener(ticket, DeltaReader(ticket.request, row, self._tokenizer))
        listener.parts_thoughts = self._reader.may_think(ticket.request.parameters)
        cache = self._prefix_cache and CallersCache(self._prefix_cache, ticket)
        return self._prepare(ticket.request, row, listener, cache)

    def _prepare(self, request: Request, row: int, listener: Channel, cache: PrefixCache | None) -> Job:
        ids = torch.tensor([request.rows[row].prompt.ids], device=self.model.device)
        options = self._reader.call_options(request.parameters, [request.rows[row]])
        options |= {"attention_mask": torch.ones_like(ids), "tokenizer": self._tokenizer}
        with patches.attached(Installed(True, {**self._speed, "prefix_cache": cache})), mode_with(listener=listener):
            return prepare(self.model.generate, ids, **options)


class _Listener(Channel):
    """A channel that hands each piece on at once, and so never waits for a reader."""

    def __init__(self, ticket: Ticket, reader: DeltaReader) -> None:
        super().__init__()
        self._ticket, self._reader = ticket, reader
        self.last: Delta | None = None  # it waits for the job's end, when the client may send its next request

    def _put(self, item: Any) -> None:
        for delta in map(self._reader.read, item):
            if delta.finish_reason:
                self.last = delta
            else:
                self._ticket.put(delta)
        self.room.release()


def misses_a_prefix(job: Job) -> bool:
    """Whether another job has cached much more of its prompt since it was prepared."""
    cache = job.call.speed_option("prefix_cache")
    return cache is not None and cache.tokens_gained() >= _WORTH_PREPARING_AGAIN


def last_delta(job: Job) -> Delta:
    """Of a job that has ended without an error."""
    return replace(job.call.mode.listener.last, cached_tokens=job.runner.cached_tokens[0])
