"""Carries a stream's pieces from the thread that generates to the reader."""

import atexit
import contextvars
import functools
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hf_fastgen.engine.request import Request
from hf_fastgen.engine.text import RowText, TextReader
from hf_fastgen.planning.call import CALL_MODE, CURRENT, CallMode, Prompts, call_mode
from hf_fastgen.text.call_reader import Reply

_STEPS_AHEAD = 8  # of the reader, after which generation waits


class Piece(tuple[int, str]):
    """`(row, text)`, with the row's tokens since its last piece.

    `finish_reason`, `tool_calls` and `invalid_tool_calls` are None until its last one.
    """

    token_ids: list[int]
    logprobs: list[float] | None  # with `output_logprobs`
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
    reply_of: Callable[[list[int]], Reply]
    # Not yet given out.
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def add(self, request: Request, logprob: float | None) -> Piece | None:
        token, finish_reason = request.generated[-1], request.finish_reason
        self.token_ids.append(token)
        self.logprobs += [] if logprob is None else [logprob]
        piece = Piece((self.number, self.text.add(token, finish_reason is not None)))
        if not (piece.text or finish_reason):
            return None
        piece.token_ids, piece.logprobs, piece.finish_reason = self.token_ids, self.logprobs or None, finish_reason
        reply = self.reply_of(request.generated) if finish_reason else None
        piece.tool_calls = reply.tool_calls if reply else None
        piece.invalid_tool_calls = reply.invalid_tool_calls if reply else None
        self.token_ids, self.logprobs = [], []
        return piece


class Channel:
    """The loop's listener. `items` gets each step's pieces, and at last an error or None."""

    def __init__(self) -> None:
        self.items: queue.SimpleQueue[list[Piece] | BaseException | None] = queue.SimpleQueue()
        self.room = threading.Semaphore(_STEPS_AHEAD)
        self.on_item: Callable[[], Any] = lambda: None
        self.thread: threading.Thread | None = None
        self.is_closed = False
        self.steps = 0
        self.output: Any = None
        self.rows: list[_Row] = []
        self._prompts: Prompts | None = None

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

    def start(self, reader: TextReader, prompts: list[list[int]]) -> None:
        batch = call_mode().prompts  # a pipeline makes a call for each
        if self.rows and batch is self._prompts:
            raise ValueError("Cannot use `stream`: the model's own `generate` decodes more than once for this input.")
        places = batch.list_indices if batch else [0]
        samples = len(prompts) // len(places)
        numbers = [place * samples + sample for place in places for sample in range(samples)]
        self.rows = [
            _Row(number, reader.row(row, prompts[row]), functools.partial(reader.calls.read, row, prompts[row]))
            for row, number in enumerate(numbers)
        ]
        self._prompts = batch

    def step(self, requests: list[Request], logprobs: list[float] | None) -> None:
        if self.is_closed:
            return
        self.steps += 1
        pieces = [
            state.add(request, logprobs[row] if logprobs else None)
            for row, (state, request) in enumerate(zip(self.rows, requests, strict=True))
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
