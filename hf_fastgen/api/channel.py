"""Carries a stream's pieces from the thread that generates to the reader."""

import atexit
import contextvars
import functools
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hf_fastgen.engine.job import Job, OnStep
from hf_fastgen.engine.text import RowText
from hf_fastgen.planning.call import CALL_MODE, CURRENT, CallMode, Prompts
from hf_fastgen.runtime.runner.request import Request
from hf_fastgen.text.calls.reply import Delta, Reply
from hf_fastgen.text.calls.reply_reader import ReplyReader

_STEPS_AHEAD = 8  # of the reader, after which generation waits


class Piece(tuple[int, str]):
    """`(row, text)`, with the row's tokens since its last piece.

    In a row with tools, `text` is the answer alone, beside the `thought` and the `tool_call_deltas`.
    `finish_reason`, `tool_calls` and `invalid_tool_calls` are None until its last one.
    """

    raw_text: str  # as generated
    thought: str
    tool_call_deltas: list[dict[str, Any]]
    token_ids: list[int]
    logprobs: list[float] | None  # with `output_logprobs`
    top_logprobs: list[list[tuple[int, float]]]  # for each of those, the likeliest ids with theirs
    finish_reason: str | None
    tool_calls: list[dict[str, Any]] | None
    invalid_tool_calls: list[dict[str, Any]] | None

    @property
    def row(self) -> int:
        return self[0]

    @property
    def text(self) -> str:
        return self[1]


@dataclass
class _Row:
    number: int
    text: RowText
    reader: ReplyReader | None  # if it has tools
    # Not yet given out.
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)

    def add(self, request: Request, logprob: float | None) -> Piece | None:
        token, finish_reason = request.generated[-1], request.finish_reason
        self.token_ids.append(token)
        self.logprobs += [] if logprob is None else [logprob]
        self.top_logprobs += [] if logprob is None else [request.top_logprobs]
        is_last = finish_reason is not None
        raw_text = self.text.add(token, is_last)
        delta = self.reader.add(token, is_last, self.text.uncertain) if self.reader else Delta(raw_text)
        if not (delta or raw_text or is_last):
            return None
        piece = Piece((self.number, delta.text))
        piece.raw_text, piece.thought, piece.tool_call_deltas = raw_text, delta.thought, delta.tool_call_deltas
        piece.token_ids, piece.logprobs, piece.finish_reason = self.token_ids, self.logprobs or None, finish_reason
        reply = (self.reader.reply() if self.reader else Reply()) if is_last else None
        piece.tool_calls = reply.tool_calls if reply else None
        piece.invalid_tool_calls = reply.invalid_tool_calls if reply else None
        piece.top_logprobs = self.top_logprobs
        self.token_ids, self.logprobs, self.top_logprobs = [], [], []
        return piece


class Channel:
    """The loop's listener. `items` gets each step's pieces, and at last an error or None."""

    def __init__(self) -> None:
        self.items: queue.SimpleQueue[list[Piece] | BaseException | None] = queue.SimpleQueue()
        self.room = threading.Semaphore(_STEPS_AHEAD)
        self.on_item: Callable[[], Any] = lambda: None
        self.thread: threading.Thread | None = None
        self.is_closed = False
        self.output: Any = None
        self.parts_thoughts = False  # from the text, also in rows without tools
        self.has_rows = False  # one of our loops has begun
        self._last_prompts: Prompts | None = None

    def open(self, work: Callable[[], Any]) -> None:
        def run() -> None:
            CURRENT.set(None)
            CALL_MODE.set(CallMode(listener=self))
            last: BaseException | None = None
            try:
                output = work()
                self.output = None if self.is_closed else output
            except BaseException as error:
                last = error
            self._put(last)
            _OPEN.discard(self)

        self.thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
        _OPEN.add(self)
        self.thread.start()

    def close(self) -> None:
        """Generation ends after its current step, or after one more if it is waiting for the reader."""
        self.is_closed = True
        self.room.release()

    def join(self) -> None:
        if self.thread not in (None, threading.current_thread()):  # the garbage collector may run in any thread
            self.thread.join()  # type: ignore[union-attr]

    def _put(self, item: list[Piece] | BaseException | None) -> None:
        self.items.put(item)
        self.on_item()

    def follow(self, job: Job, prompts: list[list[int]]) -> OnStep:
        """A pipeline has a job for each batch, and several of them may be running."""
        if self.has_rows and job.pipeline is self._last_prompts:
            raise ValueError("Cannot use `stream`: the model's own `generate` decodes more than once for this input.")
        self.has_rows, self._last_prompts = True, job.pipeline
        places = job.pipeline.list_indices if job.pipeline else [0]
        samples, reader = len(prompts) // len(places), job.reader()
        numbers = [place * samples + sample for place in places for sample in range(samples)]
        rows = []
        for row, (number, prompt) in enumerate(zip(numbers, prompts, strict=True)):
            reply_reader = reader.calls.row(row, prompt) if self.parts_thoughts or reader.calls.tools_of(row) else None
            rows.append(_Row(number, reader.row(row, prompt), reply_reader))
        return functools.partial(self._step, rows)

    def _step(self, rows: list[_Row], requests: list[Request], logprobs: list[float] | None) -> None:
        if self.is_closed:
            return
        pieces = [
            row.add(request, logprobs[index] if logprobs else None)
            for index, (row, request) in enumerate(zip(rows, requests, strict=True))
            if request.was_live
        ]
        self._put([piece for piece in pieces if piece is not None])
        self.room.acquire()

    def stops(self, input_ids: Any, scores: Any) -> bool:
        """A stopping criterion, so that a call whose reader has gone returns like any other."""
        return self.is_closed


_OPEN: set[Channel] = set()


@atexit.register
def _close_all() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process."""
    for channel in list(_OPEN):
        channel.close()
        channel.join()
