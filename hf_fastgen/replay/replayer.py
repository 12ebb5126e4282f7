"""`Replayer`: runs each step of a call from a recording if one serves, and decides when to make one."""

from functools import cached_property
from typing import Any

import torch

from hf_fastgen.replay.executable import Executable
from hf_fastgen.replay.graphs import Graphs
from hf_fastgen.replay.lean import LeanTape, lean
from hf_fastgen.replay.recorder import Recorder, Step
from hf_fastgen.replay.snapshot import Snapshot
from hf_fastgen.replay.store import Recording, store_of
from hf_fastgen.replay.tape import GuardFailed
from hf_fastgen.utils.device import is_host

_MOST_MISSES = 3


def is_due(passes: int, passes_left: int, tokens: int, device: torch.device) -> bool:
    """Whether a step that has run so often is worth recording, which costs a few steps and saves part of each.

    A CPU spends a wide pass on arithmetic, so there it has to come more often.
    """
    least = 5 + tokens // 2 * is_host(device)
    return passes >= (least if passes_left >= 2 * least else 3 * least)


def known_failure(modules: list[torch.nn.Module]) -> str | None:
    """Why an earlier call could not record this model as it is now."""
    failures = store_of(modules[0]).failures
    return failures.get(Snapshot(modules).digest) if failures else None


class Replayer:
    """For one call. With `is_watched`, the caller's code runs between steps, and might change the model."""

    def __init__(self, modules: list[torch.nn.Module], device: torch.device, has_graphs: bool, is_watched: bool):
        self._modules, self._device, self._has_graphs, self._is_watched = modules, device, has_graphs, is_watched
        self._store = store_of(modules[0])
        self._bound: dict[Executable, list[Any]] = {}
        self.failure: str | None = None

    @cached_property
    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot(self._modules)
        self.failure = self._store.failures.get(snapshot.digest)
        return snapshot

    def run(self, step: Step, passes_left: int) -> torch.Tensor:
        store, key = self._store, (*step.key, *self._surroundings())
        is_recorded_now = is_due(store.passes[key] + 1, passes_left, step.tokens, self._device)
        if (store or is_recorded_now) and self._may_replay():
            full_key = self._snapshot.digest, key
            if (result := self._replay(step, full_key)) is not None:
                return result
            if is_recorded_now and store.misses[full_key] < _MOST_MISSES and self.failure is None:
                del store.passes[key]
                return self._record(step, full_key)
        store.passes[key] += 1
        return step.run(step.length)

    def _surroundings(self) -> tuple:
        kind = self._device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        # Work on another stream may still be using the buffers.
        stream = torch.cuda.current_stream(self._device).cuda_stream if kind == "cuda" else None
        return autocast, stream, self._has_graphs, torch.is_inference_mode_enabled(), torch.get_default_dtype()

    def _may_replay(self) -> bool:
        snapshot = self._snapshot
        if self._is_watched and self.failure is None and not snapshot.holds():
            self.failure = "the model was changed during the call"
        return self.failure is None

    def _fail(self, reason: str) -> None:
        self.failure = self._store.failures[self._snapshot.digest] = reason

    def _executable(self, tape: LeanTape) -> Executable:
        return Executable(tape, Graphs(self._device) if self._has_graphs else None)

    def _record(self, step: Step, key: tuple) -> torch.Tensor:
        # A step writes the same slots however often it runs, so it can start again.
        try:
            result, tape = Recorder(self._snapshot.tensors, step).record()
        except (TypeError, AttributeError, RuntimeError, ValueError) as error:
            result, tape = step.run(step.length), f"recording the model raises a {type(error).__name__}"
        if not self._snapshot.holds() and Snapshot(self._modules).digest != self._snapshot.digest:
            self.failure = "the model changes its own attributes in a step"
        elif isinstance(tape, str):
            self._fail(tape)
        else:
            executable = self._executable(lean_tape := lean(tape))
            self._store.misses[key] += 1  # until it has served
            self._store.put(key, [Recording(lean_tape, [executable], executable.nbytes), *self._store.variants(key)])
        return result

    def _replay(self, step: Step, key: tuple) -> torch.Tensor | None:
        """None if no recording fits the step."""
        variants = self._store.variants(key)
        for recording in variants:
            try:
                executable = recording.idle.pop()
            except IndexError:
                executable = self._executable(recording.tape)
            try:
                result = self._run(executable, step) if executable.is_checked else self._check(executable, step)
            except GuardFailed:
                continue
            finally:
                recording.idle.append(executable)
                if len(recording.idle) > 1:
                    self._store.make_room()
            if self.failure is not None:
                self._store.put(key, [])
            elif recording is not variants[0]:
                self._store.put(key, [recording, *(other for other in variants if other is not recording)])
            if executable.is_checked and not recording.has_served:
                recording.has_served = True
                del self._store.misses[key]
            return result
        return None

    def _run(self, executable: Executable, step: Step) -> torch.Tensor:
        if executable not in self._bound:
            self._bound[executable] = executable.bind()
        with torch._C._DisableAutocast():
            return executable.run(self._bound[executable], [step.length, *step.inputs])

    def _check(self, executable: Executable, step: Step) -> torch.Tensor:
        """Compares with an eager step. It is a later one than the recorded step, so what was frozen wrongly shows."""
        try:
            if self._has_graphs:
                self._run(executable, step)  # which captures them
            replayed = self._run(executable, step)
        except (RuntimeError, TypeError, IndexError) as error:
            expected = step.run(step.length)  # if the step itself is at fault, this raises
            self._fail(f"a replay raises a {type(error).__name__}: {str(error).partition(chr(10))[0]}")
            return expected
        expected = step.run(step.length)
        executable.is_checked = _have_same_bits(replayed, expected)
        if not executable.is_checked:
            self._fail("a replay gave other logits than the model")
        return expected


def _have_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(*(part.contiguous().view(torch.uint8) for part in (one, other)))
