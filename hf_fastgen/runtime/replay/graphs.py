"""`replay="graphs"`: each run of ops between two eager ones becomes a CUDA graph, and so one launch."""

import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hf_fastgen.runtime.replay.executable import Call

_FEWEST_OPS = 3  # a shorter run is launched sooner than a graph
_MOST_STREAMS = 16  # each has a workspace of up to 32 MiB
_POOLED_STREAMS = 32  # torch hands out the same ones in turn
_capturing = threading.Lock()
_streams_in_use: set[Any] = set()


def graphs_on(device: torch.device) -> "Graphs | None":
    """Graphs with a stream of their own, or None if too many are alive.

    Freeing a graph frees the cuBLAS workspace of the stream that captured it, even if other graphs still use that
    (pytorch#193402). The stream has a high priority only because other code seldom takes one from that pool.
    """
    with _capturing:
        if len(_streams_in_use) >= _MOST_STREAMS:
            return None
        for _ in range(_POOLED_STREAMS):
            stream = torch.cuda.Stream(device, priority=-1)
            if stream not in _streams_in_use:
                _streams_in_use.add(stream)
                return Graphs(device, stream)
    return None


def _free(graphs: list[Any], stream: Any) -> None:
    for graph in graphs:
        graph.reset()
    _streams_in_use.discard(stream)


class Graphs:
    """The graphs of one executable. They run in turn and die together, so they share a stream and a memory pool."""

    def __init__(self, device: torch.device, stream: Any) -> None:
        self._device, self._stream, self._pool = device, stream, torch.cuda.graph_pool_handle()
        self._graphs: list[Any] = []
        weakref.finalize(self, _free, self._graphs, stream).atexit = False

    def __call__(self, calls: list[Call]) -> Call:
        replay: Callable[[], Any] | None = None

        def run(values: list[Any]) -> None:
            nonlocal replay
            if replay is None:
                replay = self._capture(lambda: [call(values) for call in calls])
            else:
                replay()

        return run if len(calls) >= _FEWEST_OPS else lambda values: [call(values) for call in calls]

    def _capture(self, work: Callable[[], Any]) -> Callable[[], Any]:
        """Does the work once, which warms the stream up, and then captures it, which runs nothing."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        with _capturing:
            self._graphs.append(graph)
            stream, was_collecting = self._stream, gc.isenabled()
            stream.wait_stream(current)
            gc.disable()  # freeing another graph would end the capture
            try:
                # Not `torch.cuda.graph`, which empties the allocator's cache, and keeps its stream after an error.
                with torch.cuda.stream(stream):
                    work()
                    graph.capture_begin(self._pool, capture_error_mode="thread_local")
                    try:
                        work()
                    finally:
                        graph.capture_end()
            finally:
                current.wait_stream(stream)
                if was_collecting:
                    gc.enable()
        return graph.replay
