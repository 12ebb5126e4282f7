"""The body of a response, as OpenAI's API has it."""

import hashlib
import json
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from hf_fastgen.api.channel import Piece
from hf_fastgen.protocol.parameters import Parameters
from hf_fastgen.text.calls.call_format import ID_LENGTH
from hf_fastgen.text.calls.reply import Reply
from hf_fastgen.text.token_text import UNKNOWN, TokenText

_LEAST_LOGPROB = -9999.0  # OpenAI's value for no chance at all. JSON has no infinity


@dataclass
class Sample:
    """What one row has generated so far."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top: list[list[tuple[int, float]]] = field(default_factory=list)  # the likeliest tokens of each step
    finish_reason: str | None = None
    reply: Reply = field(default_factory=Reply)  # its tool calls, once it has ended

    def add(self, piece: Piece) -> None:
        self.text += piece.raw_text
        self.token_ids += piece.token_ids
        self.logprobs += piece.logprobs or []
        self.finish_reason = piece.finish_reason


class Replies:
    def __init__(self, model: str, tokenizer: Any) -> None:
        self._model, self._token_text = model, TokenText(tokenizer)

    def body(self, custom_id: str, parameters: Parameters, prompt_tokens: int, samples: list[Sample]) -> dict[str, Any]:
        tokens = sum(len(sample.token_ids) for sample in samples)
        return {
            "object": "chat.completion" if parameters.is_chat else "text_completion",
            "model": self._model,
            "choices": [self._choice(custom_id, index, parameters, sample) for index, sample in enumerate(samples)],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": tokens,
                "total_tokens": prompt_tokens + tokens,
            },
        }

    def _choice(self, custom_id: str, index: int, parameters: Parameters, sample: Sample) -> dict[str, Any]:
        reason = "stop" if sample.finish_reason in ("eos", "stop_string") else "length"
        steps = None if parameters.top_logprobs is None else self._token_logprobs(sample)
        if not parameters.is_chat:
            logprobs = None if steps is None else _completion_logprobs(steps)
            return {"index": index, "text": sample.text, "logprobs": logprobs, "finish_reason": reason}
        message: dict[str, Any] = {"role": "assistant", "content": sample.text, "refusal": None}
        if calls := sample.reply.tool_calls:
            message["content"] = sample.reply.content.strip() or None
            message["tool_calls"] = [_tool_call(call, [custom_id, index, number]) for number, call in enumerate(calls)]
            reason = "tool_calls" if reason == "stop" else reason
        if invalid := sample.reply.invalid_tool_calls:
            message["invalid_tool_calls"] = [
                {**_tool_call(call, [custom_id, index, number]), "error": call["error"]}
                for number, call in enumerate(invalid, len(calls))
            ]
        logprobs = None if steps is None else {"content": steps, "refusal": None}
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}

    def _token_logprobs(self, sample: Sample) -> list[dict[str, Any]]:
        """Has an entry for each token of the text. The EOS token and those of a stop string are no part of it."""
        ids = sample.token_ids[:-1] if sample.finish_reason == "eos" else sample.token_ids
        if sample.finish_reason == "stop_string":
            shown = [self._token_text.shown(token, False) or b"" for token in ids]
            starts = accumulate(map(len, shown[:-1]), initial=0)
            text_bytes = len(sample.text.encode())
            ids = ids[: sum(start < text_bytes for start in starts)]
        steps = zip(ids, sample.logprobs, sample.top or [[]] * len(ids), strict=False)
        return [
            {**self._token(token, logprob), "top_logprobs": [self._token(*pair) for pair in top]}
            for token, logprob, top in steps
        ]

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        raw = b"" if self._token_text[token] == UNKNOWN else self._token_text[token]
        text = raw.decode(errors="backslashreplace")  # parts of characters have to differ, since they serve as keys
        return {"token": text, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(raw)}


def _tool_call(call: dict[str, Any], place: list) -> dict[str, Any]:
    """A call without an id gets one from `place`, so it is the same in each run. Mistral's templates fix its form."""
    call_id = call.get("id") or hashlib.sha256(json.dumps(place).encode()).hexdigest()[:ID_LENGTH]
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": call["function"]["name"], "arguments": arguments}}


def _completion_logprobs(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """The layout of /v1/completions, in which the chosen token is always among the top ones."""
    written, offsets = bytearray(), []
    for step in steps:
        offsets.append(len(written.decode(errors="ignore")))
        written += bytes(step["bytes"])
    return {
        "tokens": [step["token"] for step in steps],
        "token_logprobs": [step["logprob"] for step in steps],
        "top_logprobs": [{top["token"]: top["logprob"] for top in (*step["top_logprobs"], step)} for step in steps],
        "text_offset": offsets,
    }
