"""`stream`."""

import asyncio
import contextlib
import copy
import functools
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import torch
from transformers import Pipeline, PreTrainedModel

from hf_fastgen.api import patches
from hf_fastgen.api.channel import Channel, Piece
from hf_fastgen.engine.preparation.configs import requested
from hf_fastgen.tasks.text_generation.settings import is_requested, require_text_generation
from hf_fastgen.utils.device import autocast_dtype


class Stream:
    """An iterator of pieces, for `for` and for `async for`. Closing, cancelling or dropping it stops the generation."""

    def __init__(self, model: PreTrainedModel, work: Callable[[], Any]) -> None:
        self._model, self._work = model, work
        self._channel, self._ready = Channel(), deque[Piece]()
        self._is_async = False

    @property
    def output(self) -> Any:
        """What the call returned, once the last piece is read and the iteration has ended."""
        return self._channel.output

    def _begin(self) -> None:
        """The thread does not refer to this object, so dropping it is noticed."""
        model, work, channel = self._model, self._work, self._channel
        if channel.thread is not None or channel.is_closed:
            return
        dtype = autocast_dtype(model.device)  # autocast belongs to a thread
        device_type = model.device.type if dtype else "cpu"

        def generate() -> Any:
            with patches.attached(), torch.autocast(device_type, dtype, enabled=dtype is not None):
                output = work()
            if not channel.has_rows and output is not None and len(output):
                raise ValueError(f"Cannot use `stream`: {type(model).__name__} has a `generate` of its own.")
            return output

        channel.open(generate)

    def _receive(self) -> None:
        item = self._channel.items.get()
        if isinstance(item, BaseException):
            raise item
        if item is None:
            self._channel.close()
        else:
            self._channel.room.release()
            self._ready += item

    def _stop(self) -> None:
        self._ready.clear()
        self._channel.close()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Piece:
        try:
            self._begin()
            while not self._ready:
                if self._channel.is_closed:
                    raise StopIteration
                self._receive()
        except BaseException:
            self.close()
            raise
        return self._ready.popleft()

    def close(self) -> None:
        """Stops the generation, and waits for the step that is running."""
        self._stop()
        self._channel.join()

    def __del__(self) -> None:
        self._stop() if self._is_async else self.close()

    async def __aiter__(self) -> AsyncIterator[Piece]:
        # A generator, which the event loop closes when a task is cancelled in the body of its `async for`.
        try:
            while (piece := await anext(self, None)) is not None:
                yield piece
        finally:
            self._stop()

    async def __anext__(self) -> Piece:
        self._is_async, channel = True, self._channel
        try:
            self._begin()
            while not self._ready:
                await self._until(lambda: channel.is_closed or not channel.items.empty())
                if channel.is_closed:
                    raise StopAsyncIteration
                self._receive()
        except BaseException:
            self._stop()
            raise
        return self._ready.popleft()

    async def aclose(self) -> None:
        """Does what `close` does, without blocking the event loop."""
        self._is_async = True
        self._stop()
        if self._channel.thread is not None:
            await asyncio.to_thread(self._channel.join)

    async def _until(self, condition: Callable[[], bool]) -> None:
        loop, has_news = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(has_news.set)

        self._channel.on_item = wake
        await asyncio.sleep(0)  # other tasks get their turn even if pieces are waiting
        while not condition():
            await has_news.wait()
            has_news.clear()


def stream(model: PreTrainedModel | Pipeline, *args: Any, **kwargs: Any) -> Stream:
    """Run `model.generate(*args, **kwargs)` and yield `(row, text)` as each row's text becomes certain.

    It needs `tokenizer=`, and no `install`. `model` may also be a text-generation pipeline, with the arguments of its
    call. A row's pieces add up to its entry in `texts`, and also have `token_ids`, `logprobs` and `finish_reason`. With
    `tools`, their `raw_text` does, and the text is the answer alone, beside the `thought` and the `tool_call_deltas`.
    Generation runs in a thread from the first read, and any error is raised to the reader.
    """
    if kwargs.get("custom_generate") is not None:
        raise ValueError("Cannot use `stream`: `custom_generate` replaces the loop.")
    if isinstance(model, Pipeline):
        require_text_generation("stream", model, args, kwargs)
        return Stream(model.model, functools.partial(_call_pipeline, model, args, kwargs))
    if kwargs.get("tokenizer") is None:
        raise ValueError("`stream` needs the model's tokenizer. Pass `tokenizer=`.")
    return Stream(model, functools.partial(_generate, model, args, kwargs))


def _generate(model: PreTrainedModel, args: tuple, kwargs: dict[str, Any]) -> Any:
    config = args[1] if len(args) > 1 else kwargs.get("generation_config")
    is_unasked = requested(model, config, kwargs)[0] is None
    return model.generate(*args, **({**kwargs, "fastgen": True} if is_unasked else kwargs))


def _call_pipeline(pipeline: Pipeline, args: tuple, kwargs: dict[str, Any]) -> Any:
    added = {"tokenizer": pipeline.tokenizer, **({} if is_requested(pipeline, kwargs) else {"fastgen": True})}
    # The pipeline keeps this keyword for its own decoding.
    if (skips := {**pipeline._postprocess_params, **kwargs}.get("skip_special_tokens")) is not None:
        added["skip_special_tokens"] = skips
    pipeline = copy.copy(pipeline)
    pipeline._forward_params = {**added, **pipeline._forward_params}
    results = pipeline(*args, **kwargs)
    if not isinstance(results, Iterator):
        return results
    deque(results, maxlen=0)  # a lazy input may be endless, so its results are not kept
    return None
