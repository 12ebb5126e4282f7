"""`Delta`: what is new in one choice of a reply. A stream sends each, and a whole reply is their sum."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from hf_fastgen.api.channel import Piece
from hf_fastgen.protocol.logprobs import Step, step_of
from hf_fastgen.protocol.requests import Request
from hf_fastgen.tasks.scoring.echo import TokenScore, score_prompt
from hf_fastgen.text.token_text import TokenText


@dataclass(frozen=True)
class Delta:
    row: int
    text: str = ""  # of the answer
    raw_text: str = ""  # as generated, with the thought and the markup of calls
    thought: str = ""
    call_deltas: list[dict[str, Any]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # if log-probabilities are wanted
    tokens: int = 0
    # These come with the last token.
    finish_reason: str | None = None  # "stop" or "length"
    calls: list[dict[str, Any]] = field(default_factory=list)
    invalid_calls: list[dict[str, Any]] = field(default_factory=list)
    cached_tokens: int | None = None  # of the prompt, in a server


class DeltaReader:
    """Turns the pieces of one row into deltas."""

    def __init__(self, request: Request, row: int, tokenizer: Any) -> None:
        self._request, self._row, self._token_text = request, row, TokenText(tokenizer)
        self._held: deque[tuple[int, TokenScore]] = deque()  # the tokens whose text has not come yet
        self._unmatched_bytes = 0  # of the text so far, which no step has spelled

    def echo(self, model: Any) -> Delta:
        """The prompt, which comes before the first piece."""
        prompt, top = self._request.rows[self._row].prompt, self._request.parameters.top_logprobs
        scores = [] if top is None else [None, *score_prompt(model, prompt.ids, top)]
        steps = [step_of(token, score, self._token_text) for token, score in zip(prompt.ids, scores, strict=False)]
        return Delta(self._row, prompt.text, steps=steps, finish_reason=None if self._request.generates else "length")

    def read(self, piece: Piece) -> Delta:
        return Delta(
            self._row,
            piece.text,
            piece.raw_text,
            piece.thought,
            piece.tool_call_deltas,
            self._steps(piece),
            len(piece.token_ids),
            piece.finish_reason and ("stop" if piece.finish_reason in ("eos", "stop_string") else "length"),
            piece.tool_calls or [],
            piece.invalid_tool_calls or [],
        )

    def _steps(self, piece: Piece) -> list[Step]:
        """EOS and the tokens of a stop string get none, except with `echo`, where evaluators count from the end."""
        if piece.logprobs is None:
            return []
        held, token_text = self._held, self._token_text
        scores = map(TokenScore, piece.logprobs, piece.top_logprobs)
        held += zip(piece.token_ids, scores, strict=True)
        self._unmatched_bytes += len(piece.raw_text.encode())
        echoes = self._request.parameters.echoes
        if piece.finish_reason == "eos" and not echoes:
            held.pop()
        takes_all = echoes or piece.finish_reason not in (None, "stop_string")
        steps = []
        while held and (takes_all or self._unmatched_bytes > 0):
            token, score = held.popleft()
            self._unmatched_bytes -= len(token_text.shown(token, False) or b"")
            steps.append(step_of(token, score, token_text))
        return steps
