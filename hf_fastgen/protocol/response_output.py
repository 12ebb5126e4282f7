"""Writes the replies of /v1/responses, in which the thought, the text and each call are items of their own."""

import contextlib
import itertools
import json
from dataclasses import dataclass, field
from typing import Any

from hf_fastgen.protocol.deltas import Delta
from hf_fastgen.protocol.errors import RequestError
from hf_fastgen.protocol.logprobs import Step
from hf_fastgen.protocol.requests import Request
from hf_fastgen.protocol.writer import Json, Writer

# For each type of item: the prefix of its id, and the name of its text in events.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}
# The parameters that a response repeats, with their defaults.
_REPEATED: Json = {
    **dict.fromkeys(["instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p"]),
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


@dataclass
class _Item:
    kind: str
    index: int
    id: str
    call: Json | None  # the `call_id` and `name` of a call
    text: str = ""  # or the arguments
    steps: list[Step] = field(default_factory=list)
    status: str = "in_progress"

    def part(self) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": self.text}
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": list(self.steps)}

    def json(self) -> Json:
        head = {"type": self.kind, "id": self.id, "status": self.status}
        if self.call is not None:
            return {**head, **self.call, "arguments": self.text}
        content = [] if self.status == "in_progress" else [self.part()]
        return {**head, "content": content, **({"summary": []} if self.kind == "reasoning" else {"role": "assistant"})}


class ResponseWriter(Writer):
    """A call stays open until the reply ends, since only then is it known to be valid."""

    kind, stream_end = "response", ""

    def __init__(self, request: Request, model: str, name: str) -> None:
        super().__init__(request, model, name)
        self._numbers = itertools.count()
        self._events: list[Json] = []  # that are yet to be sent
        self._items: list[_Item] = []
        self._calls: list[_Item] = []
        self._prose: _Item | None = None  # the thought or message that is open
        self._emit("created", response=self._stamped("in_progress"))
        self._emit("in_progress", response=self._stamped("in_progress"))

    def events(self, delta: Delta) -> list[Json]:
        if delta.thought:
            self._write(self._prose_of("reasoning"), delta.thought)
        if delta.text:
            self._write(self._prose_of("message"), delta.text, delta.steps)
        for call in delta.call_deltas:
            if "name" in call:
                names = {"call_id": self.call_id(0, call["index"]), "name": call["name"]}
                self._calls.append(self._open("function_call", names))
            if call["arguments"]:
                self._write(self._calls[call["index"]], call["arguments"])
        if delta.finish_reason:
            self._close_all(delta)
            self._emit(self._status, response=self._stamped(self._status))
        events, self._events = self._events, []
        return events

    def body(self) -> Json:
        return self._response(self._status)

    def failure(self, error: RequestError) -> Json:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._emit("failed", response={**self._stamped("failed"), "error": {"code": code, "message": str(error)}})
        return self._events.pop()

    @property
    def _status(self) -> str:
        return "completed" if self.choices[0].ending.finish_reason == "stop" else "incomplete"

    def _emit(self, name: str, **fields: Any) -> None:
        self._events.append({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})

    def _emit_about(self, item: _Item, name: str, **fields: Any) -> None:
        place = {"content_index": 0} if item.call is None else {}
        self._emit(name, item_id=item.id, output_index=item.index, **place, **fields)

    def _prose_of(self, kind: str) -> _Item:
        if self._prose is None or self._prose.kind != kind:
            self._prose = self._open(kind)
            self._emit_about(self._prose, "content_part.added", part=self._prose.part())
        return self._prose

    def _open(self, kind: str, call: Json | None = None) -> _Item:
        self._close_prose("completed")
        index = len(self._items)
        self._items.append(item := _Item(kind, index, f"{_ITEMS[kind][0]}_{self.call_id(0, index)}", call))
        self._emit("output_item.added", output_index=index, item=item.json())
        return item

    def _write(self, item: _Item, text: str, steps: list[Step] | None = None) -> None:
        item.text += text
        item.steps += steps or []
        self._emit_about(item, f"{_ITEMS[item.kind][1]}.delta", delta=text, **_logprobs(item, steps or []))

    def _close(self, item: _Item, status: str) -> None:
        item.status, name = status, f"{_ITEMS[item.kind][1]}.done"
        if item.call is None:
            self._emit_about(item, name, text=item.text, **_logprobs(item, item.steps))
            self._emit_about(item, "content_part.done", part=item.part())
        else:
            self._emit_about(item, name, arguments=item.text)
        self._emit("output_item.done", output_index=item.index, item=item.json())

    def _close_prose(self, status: str) -> None:
        if self._prose is not None:
            self._close(self._prose, status)
        self._prose = None

    def _close_all(self, ending: Delta) -> None:
        if not self._items:
            self._prose_of("message")
        for item in self._calls:
            self._close(item, "completed" if _is_among(item, ending.calls) else "incomplete")
        self._close_prose(self._status)

    def _stamped(self, status: str) -> Json:
        return {**self.stamp, **self._response(status)}

    def _response(self, status: str) -> Json:
        return {
            "object": self.kind,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [item.json() for item in self._items],
            "usage": self._usage() if self.is_done else None,
            **{name: self.parameters.given.get(name, default) for name, default in _REPEATED.items()},
        }

    def _usage(self) -> Json:
        prompt, generated, thought = self.token_counts()
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": prompt + generated,
        }


def _logprobs(item: _Item, steps: list[Step]) -> Json:
    """Only the events of a message have them, and without their bytes."""

    def brief(entry: Json) -> Json:
        return {"token": entry["token"], "logprob": entry["logprob"]}

    logprobs = [{**brief(step), "top_logprobs": list(map(brief, step["top_logprobs"]))} for step in steps]
    return {"logprobs": logprobs} if item.kind == "message" else {}


def _is_among(item: _Item, calls: list[Json]) -> bool:
    with contextlib.suppress(ValueError):  # its arguments were cut short
        function = {"name": (item.call or {})["name"], "arguments": json.loads(item.text)}
        return any(call["function"] == function for call in calls)
    return False
