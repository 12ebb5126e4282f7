"""`Replayer`: runs each step of a call from a recording if one serves, and decides when to make one."""

from functools import cached_property
from itertools import takewhile

import torch

from hf_fastgen.replay.executable import Executable, Values
from hf_fastgen.replay.graphs import Graphs
from hf_fastgen.replay.lean import LeanTape, lean
from hf_fastgen.replay.recorder import Recorder, Step, checkpoint
from hf_fastgen.replay.snapshot import Snapshot
from hf_fastgen.replay.store import Recording, store_of
from hf_fastgen.replay.tape import GuardFailed, is_same
from hf_fastgen.utils.device import is_host
from hf_fastgen.utils.reason import Reason

MOST_LANES = 32
_MOST_MISSES = 3
_LARGEST_STATE = 2**25  # bytes. A replay copies a recurrent state, which beyond this costs a CPU more than it saves


def is_due(passes: int, passes_left: int, step: Step, device: torch.device) -> bool:
    """Whether a step that has run so often is worth recording, which costs a few steps and saves part of each.

    A CPU spends a wide pass on arithmetic, so there it has to come more often.
    """
    if is_host(device) and sum(tensor.nbytes for tensor in step.state) > _LARGEST_STATE:
        return False
    least = 5 + step.tokens // 2 * is_host(device)
    return passes >= (least if passes_left >= 2 * least else 3 * least)


def _surroundings(device: torch.device, has_graphs: bool) -> tuple:
    """What a recording, or a failure to make one, depends on besides the model."""
    kind = device.type
    is_autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return is_autocast and torch.get_autocast_dtype(kind), has_graphs, torch.is_inference_mode_enabled()


def thread_state(device: torch.device, has_graphs: bool = False) -> tuple:
    """Those, and what else differs between threads. Work on another stream may still be using a recording's buffers."""
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    return *_surroundings(device, has_graphs), stream, torch.get_num_threads()


def known_failure(modules: list[torch.nn.Module], device: torch.device, has_graphs: bool) -> Reason | None:
    """Why an earlier call could not record this model as it is now."""
    failures = store_of(modules[0]).failures
    return failures.get((Snapshot(modules).digest, _surroundings(device, has_graphs))) if failures else None


class Replayer:
    """For one call. With `is_watched`, the caller's code runs between steps, and might change the model."""

    def __init__(self, modules: list[torch.nn.Module], device: torch.device, has_graphs: bool, is_watched: bool):
        self._modules, self._device, self._has_graphs, self._is_watched = modules, device, has_graphs, is_watched
        self._store, self._surroundings = store_of(modules[0]), _surroundings(device, has_graphs)
        self._bound: dict[Executable, list[Values]] = {}
        self.failure: Reason | None = None
        self.is_ready = False  # a recording has served the last step

    @cached_property
    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot(self._modules)
        self.failure = self._store.failures.get((snapshot.digest, self._surroundings))
        return snapshot

    def model_key(self) -> object:
        """The same for calls that would replay the same recordings."""
        return (self._snapshot.digest, self._has_graphs) if self._may_replay() else self

    def run(self, steps: list[Step], passes_left: int) -> list[torch.Tensor]:
        """Each step's result, as if they ran in turn. Those that one recording serves share a pass."""
        results: list[torch.Tensor] = []
        while len(results) < len(steps):
            waiting = steps[len(results) :][:MOST_LANES]
            alike = list(takewhile(lambda step, key=waiting[0].key: step.key == key, waiting))  # type: ignore[misc]
            results += self._run_some(alike, passes_left * len(steps))
        return results

    def _run_some(self, steps: list[Step], passes_left: int) -> list[torch.Tensor]:
        """The results of the first step at least."""
        store, step = self._store, steps[0]
        key = (*step.key, *thread_state(self._device, self._has_graphs))
        is_recorded_now = is_due(store.passes[key] + 1, passes_left, step, self._device)
        self.is_ready = False
        if (store or is_recorded_now) and self._may_replay():
            full_key = self._snapshot.digest, key
            if results := self._replay(steps, full_key):
                self.is_ready = self.failure is None
                return results
            if is_recorded_now and store.misses[full_key] < _MOST_MISSES:
                del store.passes[key]
                return [self._record(step, full_key)]
        store.passes[key] += 1
        return [step.run(step.length)]

    def _may_replay(self) -> bool:
        snapshot = self._snapshot
        if self._is_watched and self.failure is None and not snapshot.holds():
            self.failure = Reason("the model was changed during the call")
        return self.failure is None

    def _fail(self, reason: Reason) -> None:
        self.failure = self._store.failures[self._snapshot.digest, self._surroundings] = reason

    def _executable(self, tape: LeanTape, lanes: int) -> Executable:
        return Executable(tape, lanes, Graphs(self._device) if self._has_graphs else None)

    def _record(self, step: Step, key: tuple) -> torch.Tensor:
        restore = checkpoint(step.state)
        try:
            result, tape = Recorder(self._snapshot.tensors, step).record()
        except (TypeError, AttributeError, RuntimeError, ValueError) as error:
            restore()
            result = step.run(step.length)  # if the step itself is at fault, this raises
            tape = Reason(f"recording the model raises a {type(error).__name__}")
        if not self._snapshot.holds() and Snapshot(self._modules).digest != self._snapshot.digest:
            self.failure = Reason("the model changes its own attributes in a step")
        elif isinstance(tape, Reason):
            self._fail(tape)
        else:
            self._store.misses[key] += 1  # until it has served
            self._store.put(key, [Recording(lean(tape)), *self._store.variants(key)])
        return result

    def _replay(self, steps: list[Step], key: tuple) -> list[torch.Tensor]:
        """The results of as many steps as one recording fits."""
        variants = self._store.variants(key)
        for recording in variants:
            fitting = steps if recording.has_served else steps[:1]
            while fitting:
                restore = [checkpoint(step.state) for step in fitting]
                try:
                    results = self._replay_on(recording, fitting)
                except GuardFailed as failure:
                    for undo in restore:
                        undo()
                    fitting = fitting[: failure.lane]
                    continue
                if self.failure is not None:
                    self._store.put(key, [])
                elif not recording.has_served or recording is not variants[0]:
                    recording.has_served = True
                    del self._store.misses[key]
                    self._store.put(key, [recording, *(other for other in variants if other is not recording)])
                return results
        return []

    def _replay_on(self, recording: Recording, steps: list[Step]) -> list[torch.Tensor]:
        lanes = 1 if len(steps) == 1 else MOST_LANES
        executable = recording.take(lanes) or self._executable(recording.tape, lanes)
        is_new = not executable.is_checked
        try:
            return self._check(executable, steps) if is_new else self._run(executable, steps)
        finally:
            recording.give_back(executable)
            if is_new:
                self._store.make_room()

    def _run(self, executable: Executable, steps: list[Step]) -> list[torch.Tensor]:
        with torch._C._DisableAutocast():
            if len(self._bound.get(executable, ())) < len(steps):
                self._bound[executable] = executable.bind(len(steps))
            return executable.run(self._bound[executable], [[step.length, *step.inputs] for step in steps])

    def _check(self, executable: Executable, steps: list[Step]) -> list[torch.Tensor]:
        """Compares with the model, on a step or two after the recorded one, so that a frozen value shows."""
        steps, replayed, failure = steps[:2], [], None
        restore = [checkpoint(step.state) for step in steps]
        for _ in range(1 + self._has_graphs):  # the first run captures them
            try:
                replayed = self._run(executable, steps)
            except (RuntimeError, TypeError, IndexError) as error:
                failure = Reason(f"a replay raises a {type(error).__name__}: {str(error).partition(chr(10))[0]}")
            for undo in restore:
                undo()
        expected = [step.run(step.length) for step in steps]  # if a step itself is at fault, this raises
        executable.is_checked = failure is None and all(map(is_same, replayed, expected))
        if not executable.is_checked:
            self._fail(failure or Reason("a replay gave other logits than the model"))
        return expected
