"""`replay="graphs"`: each run of ops between two eager ones becomes a CUDA graph, and so one launch."""

import gc
import threading
from collections.abc import Callable
from typing import Any

import torch

from hf_fastgen.replay.executable import Call

_FEWEST_OPS = 3  # a shorter run is launched sooner than a graph
_capturing = threading.Lock()
_streams: dict[torch.device, Any] = {}  # cuBLAS keeps a workspace for each stream, so all captures use one


class Graphs:
    """The graphs of one executable. They share a pool for their temporaries, since they run one after the other."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()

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
            if self._device not in _streams:
                _streams[self._device] = torch.cuda.Stream(self._device)
            stream, was_collecting = _streams[self._device], gc.isenabled()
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
