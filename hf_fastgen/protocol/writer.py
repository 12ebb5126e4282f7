"""`Writer`: adds up a request's deltas. A subclass writes them as the events and the body of one URL."""

import hashlib
import json
import time
from dataclasses import dataclass, field
from typing import Any

from hf_fastgen.protocol.deltas import Delta
from hf_fastgen.protocol.errors import RequestError
from hf_fastgen.protocol.logprobs import Step
from hf_fastgen.protocol.requests import Request
from hf_fastgen.text.calls.call_format import ID_LENGTH

Json = dict[str, Any]


def stamp_of(kind: str, name: str) -> Json:
    """The id and the time of a body whose `object` is `kind`."""
    now = int(time.time())
    return {"id": f"resp_{name}", "created_at": now} if kind == "response" else {"id": f"cmpl-{name}", "created": now}


@dataclass
class Choice:
    """The sum of one row's deltas."""

    text: str = ""
    raw_text: str = ""
    thought: str = ""
    steps: list[Step] = field(default_factory=list)
    tokens: int = 0
    thought_tokens: int = 0
    has_begun_call: bool = False
    ending: Delta = Delta(0)  # the one with the finish reason, once that has come

    def add(self, delta: Delta) -> None:
        self.text += delta.text
        self.raw_text += delta.raw_text
        self.thought += delta.thought
        self.steps += delta.steps
        self.tokens += delta.tokens
        self.has_begun_call |= bool(delta.call_deltas)
        if delta.thought:
            self.thought_tokens = self.tokens
        if delta.finish_reason:
            self.ending = delta


class Writer:
    kind: str  # the `object` of its body
    stream_end = "data: [DONE]\n\n"

    def __init__(self, request: Request, model: str, name: str) -> None:
        """All ids in the reply come from `name`."""
        self.request, self.parameters, self.model, self.name = request, request.parameters, model, name
        self.stamp = stamp_of(self.kind, name)
        self.choices = [Choice() for _ in request.rows]
        self.cached_tokens: int | None = None
        self._open_rows = len(request.rows)

    @property
    def is_done(self) -> bool:
        return not self._open_rows

    def add(self, delta: Delta) -> list[Json]:
        """Returns the events that a stream sends for it."""
        self.choices[delta.row].add(delta)
        self._open_rows -= delta.finish_reason is not None
        if delta.cached_tokens is not None and delta.row % self.parameters.samples == 0:  # a prompt counts once
            self.cached_tokens = (self.cached_tokens or 0) + delta.cached_tokens
        return self.events(delta)

    def events(self, delta: Delta) -> list[Json]:
        raise NotImplementedError

    def body(self) -> Json:
        """The whole reply, without its `stamp`."""
        raise NotImplementedError

    def failure(self, error: RequestError) -> Json:
        """The event that ends a stream after an error."""
        return error.body()

    def token_counts(self) -> tuple[int, int, int]:
        """Those of the prompts, of the choices, and of the thoughts in those."""
        return (
            sum(len(prompt.ids) for prompt in self.request.prompts),
            sum(choice.tokens for choice in self.choices),
            sum(choice.thought_tokens for choice in self.choices),
        )

    def call_id(self, row: int, number: int) -> str:
        """It is the same in each run of a batch. Mistral's templates fix its form."""
        return hashlib.sha256(json.dumps([self.name, row, number]).encode()).hexdigest()[:ID_LENGTH]
