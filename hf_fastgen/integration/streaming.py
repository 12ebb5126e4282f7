"""`stream`."""

import contextvars
import queue
import threading
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_fastgen.engine.text import RowText, TextReader
from hf_fastgen.integration import plugin
from hf_fastgen.integration.preparation import requested
from hf_fastgen.planning.call import CALL_MODE, CURRENT, CallMode

_STEPS_AHEAD = 8  # of the reader, after which generation waits


class _Closed(BaseException):
    """Unwinds `generate` once the reader has gone."""


class _Channel:
    """Carries each step's pieces from the generating thread to the reader. An error or None comes last."""

    def __init__(self) -> None:
        self.items: queue.SimpleQueue[list[tuple[int, str]] | BaseException | None] = queue.SimpleQueue()
        self.room = threading.Semaphore(_STEPS_AHEAD)
        self.is_closed = False
        self.texts: list[RowText] | None = None

    def start(self, reader: TextReader, prompts: list[list[int]]) -> None:
        if self.texts is not None:
            raise ValueError("Cannot use `stream`: the model's own `generate` decodes more than once for this input.")
        self.texts = [reader.row(row, prompt) for row, prompt in enumerate(prompts)]

    def step(self, tokens: list[int], was_live: list[bool], is_live: list[bool]) -> None:
        texts = enumerate(self.texts or ())
        pieces = [(row, text.add(tokens[row], not is_live[row])) for row, text in texts if was_live[row]]
        self.items.put([(row, piece) for row, piece in pieces if piece])
        self.room.acquire()
        if self.is_closed:
            raise _Closed


def stream(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Iterator[tuple[int, str]]:
    """Run `model.generate(*args, **kwargs)` and yield `(row, text)` as each row's text becomes certain.

    It needs `tokenizer=`, and no `install`. A row's pieces add up to its entry in `texts`. Generation runs in a
    thread from the first `next`, any error is raised to the reader, and closing the iterator stops it.
    """
    if kwargs.get("tokenizer") is None:
        raise ValueError("`stream` needs the model's tokenizer. Pass `tokenizer=`.")
    if kwargs.get("custom_generate") is not None:
        raise ValueError("Cannot use `stream`: `custom_generate` replaces the loop.")
    return _pieces(model, args, kwargs)


def _pieces(model: PreTrainedModel, args: tuple, kwargs: dict[str, Any]) -> Iterator[tuple[int, str]]:
    channel = _Channel()
    # Autocast belongs to a thread.
    device_type = model.device.type
    is_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if is_autocast else None

    def generate() -> None:
        CURRENT.set(None)
        CALL_MODE.set(CallMode(listener=channel))
        try:
            with plugin.attached(), torch.autocast(device_type if is_autocast else "cpu", dtype, is_autocast):
                config = args[1] if len(args) > 1 else kwargs.get("generation_config")
                is_unasked = requested(model, config, kwargs)[0] is None
                model.generate(*args, **({**kwargs, "fastgen": True} if is_unasked else kwargs))
            if channel.texts is None:
                raise ValueError(f"Cannot use `stream`: {type(model).__name__} has a `generate` of its own.")
            channel.items.put(None)
        except BaseException as error:
            channel.items.put(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(generate,), daemon=True)
    thread.start()
    try:
        while (item := channel.items.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            channel.room.release()
            yield from item
    finally:
        channel.is_closed = True
        channel.room.release()
        if thread is not threading.current_thread():  # the garbage collector may close an iterator in any thread
            thread.join()
