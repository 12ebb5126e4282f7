"""Writes the replies of /v1/chat/completions and /v1/completions, and picks the writer for a request."""

import json

from hf_fastgen.protocol.deltas import Delta
from hf_fastgen.protocol.fields import CHAT, COMPLETION, RESPONSE
from hf_fastgen.protocol.logprobs import Columns, Step
from hf_fastgen.protocol.requests import Request
from hf_fastgen.protocol.response_output import ResponseWriter
from hf_fastgen.protocol.writer import Choice, Json, Writer


class _ChoicesWriter(Writer):
    chunk_kind: str

    def events(self, delta: Delta) -> list[Json]:
        chunk = {**self.stamp, "object": self.chunk_kind, "model": self.model}
        wants_usage = self.parameters.given.get("stream_options", {}).get("include_usage")
        if wants_usage:
            chunk["usage"] = None
        events = [{**chunk, "choices": [choice]} for choice in self.chunk_choices(delta)]
        if wants_usage and self.is_done:
            events.append({**chunk, "choices": [], "usage": self._usage()})
        return events

    def body(self) -> Json:
        choices = [self.whole_choice(row, choice) for row, choice in enumerate(self.choices)]
        return {"object": self.kind, "model": self.model, "choices": choices, "usage": self._usage()}

    def chunk_choices(self, delta: Delta) -> list[Json]:
        """Each makes a chunk."""
        raise NotImplementedError

    def whole_choice(self, row: int, choice: Choice) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        prompt, generated, thought = self.token_counts()
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        if self.cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        if thought:
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return usage


class CompletionWriter(_ChoicesWriter):
    kind = chunk_kind = "text_completion"

    def __init__(self, request: Request, model: str, name: str) -> None:
        super().__init__(request, model, name)
        self._streamed = [self._columns(row) for row in range(len(request.rows))]

    def _columns(self, row: int) -> Columns:
        prompt = self.request.rows[row].prompt
        return Columns(len(prompt.ids), prompt.text) if self.parameters.echoes else Columns()

    def chunk_choices(self, delta: Delta) -> list[Json]:
        if not (delta.text or delta.steps or delta.finish_reason):
            return []
        return [self._choice(delta.row, delta, self._streamed[delta.row], delta.finish_reason)]

    def whole_choice(self, row: int, choice: Choice) -> Json:
        return self._choice(row, choice, self._columns(row), choice.ending.finish_reason)

    def _choice(self, row: int, part: Choice | Delta, columns: Columns, finish_reason: str | None) -> Json:
        logprobs = None if self.parameters.top_logprobs is None else columns.of(part.steps)
        return {"index": row, "text": part.text, "logprobs": logprobs, "finish_reason": finish_reason}


class ChatWriter(_ChoicesWriter):
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def __init__(self, request: Request, model: str, name: str) -> None:
        super().__init__(request, model, name)
        self._opened_rows = 0

    def chunk_choices(self, delta: Delta) -> list[Json]:
        """The role and the finish reason have chunks of their own. Clients want the choices opened in order."""
        row = delta.row
        choices = [
            _chunk_choice(new, {"role": "assistant", "content": ""}) for new in range(self._opened_rows, row + 1)
        ]
        self._opened_rows += len(choices)
        calls = [self._call_delta(row, call) for call in delta.call_deltas]
        news = _filled(reasoning_content=delta.thought, content=delta.text, tool_calls=calls)
        if news or delta.steps:
            choices.append(_chunk_choice(row, news) | {"logprobs": self._logprobs(delta.steps)})
        if delta.finish_reason:
            invalid = _filled(invalid_tool_calls=self._invalid_calls(delta))
            choices.append(_chunk_choice(row, invalid) | {"finish_reason": _finish_reason(delta)})
        return choices

    def whole_choice(self, row: int, choice: Choice) -> Json:
        ending, content = choice.ending, choice.text
        calls = [self._call(row, number, call) for number, call in enumerate(ending.calls)]
        if choice.has_begun_call and not calls:
            content = choice.raw_text
        message = {"role": "assistant", "content": content.strip() or None if calls else content, "refusal": None}
        invalid = self._invalid_calls(ending)
        message |= _filled(reasoning_content=choice.thought, tool_calls=calls, invalid_tool_calls=invalid)
        logprobs = self._logprobs(choice.steps)
        return {"index": row, "message": message, "logprobs": logprobs, "finish_reason": _finish_reason(ending)}

    def _logprobs(self, steps: list[Step]) -> Json | None:
        return None if self.parameters.top_logprobs is None else {"content": steps, "refusal": None}

    def _call_delta(self, row: int, call: Json) -> Json:
        index, function = call["index"], {key: call[key] for key in ("name", "arguments") if key in call}
        opening = {"id": self.call_id(row, index), "type": "function"} if "name" in call else {}
        return {"index": index, **opening, "function": function}

    def _call(self, row: int, number: int, call: Json) -> Json:
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        return {"id": call.get("id") or self.call_id(row, number), "type": "function", "function": function}

    def _invalid_calls(self, ending: Delta) -> list[Json]:
        numbered = enumerate(ending.invalid_calls, len(ending.calls))
        return [{**self._call(ending.row, number, call), "error": call["error"]} for number, call in numbered]


def _chunk_choice(row: int, delta: Json) -> Json:
    return {"index": row, "delta": delta, "logprobs": None, "finish_reason": None}


def _filled(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _finish_reason(ending: Delta) -> str | None:
    return "tool_calls" if ending.calls and ending.finish_reason == "stop" else ending.finish_reason


def writer_of(request: Request, model: str, name: str) -> Writer:
    writers = {CHAT: ChatWriter, COMPLETION: CompletionWriter, RESPONSE: ResponseWriter}
    return writers[request.parameters.url](request, model, name)
