"""`Replayer`: runs each step of a call from a recording if one serves, and decides when to make one.

A recording freezes whatever the model's code has read: attributes, functions, closures, globals and torch's settings.
Not all of that can be watched. So each call runs one step both ways before it trusts the recordings of earlier calls,
unless another call has done so since it began.
"""

import itertools

import torch

from hf_fastgen.runtime.kernels import checks
from hf_fastgen.runtime.replay.attention import with_fixed_attention
from hf_fastgen.runtime.replay.executable import Executable, Values
from hf_fastgen.runtime.replay.graphs import graphs_on
from hf_fastgen.runtime.replay.lean import lean
from hf_fastgen.runtime.replay.recorder import Recorder, Step, checkpoint
from hf_fastgen.runtime.replay.snapshot import Snapshot
from hf_fastgen.runtime.replay.store import Recording, store_of
from hf_fastgen.runtime.replay.tape import GuardFailed, is_same
from hf_fastgen.utils.device import autocast_dtype, is_host
from hf_fastgen.utils.reason import Reason

MOST_LANES = 32
_LARGEST_STATE = 2**25  # bytes. A replay copies a recurrent state, which beyond this costs a CPU more than it saves
_PASSES_THAT_PAY_FOR_A_CHECK = 2
_epochs = itertools.count()


def is_due(passes: float, passes_left: int, step: Step, device: torch.device) -> bool:
    """Whether a step that has run so often is worth recording, which costs a few steps and saves part of each.

    A CPU spends a wide pass on arithmetic, so there it has to come more often. Past a few dozen tokens, the
    recording's own cost hardly grows any more.
    """
    if is_host(device) and sum(tensor.nbytes for tensor in step.state) > _LARGEST_STATE:
        return False
    least = 5 + min(step.tokens // 2, 24) * is_host(device)
    return passes >= (least if passes_left >= 2 * least else 3 * least)


def _surroundings(device: torch.device, has_graphs: bool) -> tuple:
    """What a recording, or a failure to make one, depends on besides the model."""
    return autocast_dtype(device), has_graphs, torch.is_inference_mode_enabled()


def thread_state(device: torch.device, has_graphs: bool = False) -> tuple:
    """The settings that differ between threads. Work on another stream may still be using a recording's buffers."""
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    return *_surroundings(device, has_graphs), stream, *checks.settings()


def known_failure(modules: list[torch.nn.Module], device: torch.device, has_graphs: bool) -> Reason | None:
    """Why an earlier call could not record this model as it is now."""
    failures = store_of(modules[0]).failures
    return failures.get((Snapshot(modules).digest, _surroundings(device, has_graphs))) if failures else None


class Replayer:
    """Serves one call. With `has_callbacks`, the caller's code runs between steps, and might change the model."""

    def __init__(self, modules: list[torch.nn.Module], device: torch.device, has_graphs: bool, has_callbacks: bool):
        self._modules, self._device = modules, device
        self._has_graphs, self._has_callbacks = has_graphs, has_callbacks
        self._store, self._surroundings = store_of(modules[0]), _surroundings(device, has_graphs)
        self._snapshot: Snapshot
        self._has_snapshot = False
        self._bound: dict[Executable, list[Values]] = {}
        self._trusted: set[int] = set()  # the epochs whose recordings agree with the model in this call
        self._began_at = next(_epochs)
        self.failure: Reason | None = None
        self.is_ready = False  # a recording has served the last step

    def model_key(self) -> object:
        """The same for calls that would replay the same recordings. The one that runs the pass looks for changes."""
        return (self._snapshot.digest, self._has_graphs) if self._has_snapshot or self._may_replay() else self

    def run(self, steps: list[Step], passes_left: int) -> list[torch.Tensor]:
        """Each step's result, as if they ran in turn. Those that one recording serves share a pass."""
        results: list[torch.Tensor] = []
        while len(results) < len(steps):
            waiting = steps[len(results) :][:MOST_LANES]
            _, alike = next(itertools.groupby(waiting, lambda step: step.key))
            results += self._run_some(list(alike), passes_left * len(steps))
        return results

    def _run_some(self, steps: list[Step], passes_left: int) -> list[torch.Tensor]:
        """The results of the first step at least."""
        step = steps[0]
        key = (*step.key, *thread_state(self._device, self._has_graphs))
        usage = self._store.usage_of(key)
        should_record = is_due((usage.eager_passes + 1) / usage.backoff, passes_left, step, self._device)
        is_worth_trying = self._trusted or passes_left + len(steps) > _PASSES_THAT_PAY_FOR_A_CHECK
        self.is_ready = False
        if (should_record or (self._store and is_worth_trying)) and self._may_replay():
            if results := self._replay(steps, (self._snapshot.digest, key)):
                usage.count_replays(len(results))
                return results
            if should_record:
                usage.count_recording()
                return [self._record(step, (self._snapshot.digest, key))]
        usage.eager_passes += 1
        return [step.run(step.length)]

    def _may_replay(self) -> bool:
        if not self._has_snapshot:
            self._snapshot, self._has_snapshot = Snapshot(self._modules), True
            self.failure = self._store.failures.get((self._snapshot.digest, self._surroundings))
        elif self.failure is None:
            # Even without callbacks, another thread may move the weights.
            has_changed = self._has_changed() if self._has_callbacks else self._snapshot.has_moved()
            if has_changed:
                self.failure = Reason("the model was changed during the call")
        return self.failure is None

    def _has_changed(self) -> bool:
        """Something that was replaced by its like, or that no pass reads, is no change."""
        if self._snapshot.is_intact():
            return False
        snapshot = Snapshot(self._modules)
        if snapshot.digest != self._snapshot.digest:
            return True
        self._snapshot = snapshot
        return False

    def _fail(self, reason: Reason) -> None:
        self.failure = self._store.failures[self._snapshot.digest, self._surroundings] = reason

    def _record(self, step: Step, key: tuple) -> torch.Tensor:
        restore = checkpoint(step.state)
        try:
            tape = Recorder(self._snapshot.tensors, step).record()
        except (TypeError, AttributeError, RuntimeError, ValueError) as error:
            tape = Reason(f"recording the model raises a {type(error).__name__}")
        restore()
        # Under the recorder's modes torch may pick other kernels, so the step's result comes from a plain run.
        result = step.run(step.length)  # if the step itself is at fault, this raises
        if self._has_changed():
            self.failure = Reason("the model changes its own attributes in a step")
        elif isinstance(tape, Reason):
            self._fail(tape)
        else:
            self._trusted = self._trusted or {next(_epochs)}
            self._store.put_first(key, Recording(lean(with_fixed_attention(tape)), min(self._trusted)))
        return result

    def _replay(self, steps: list[Step], key: tuple) -> list[torch.Tensor]:
        """The results of as many steps as one recording fits."""
        variants = self._store.variants(key)
        for recording in variants:
            if recording.checked_at > self._began_at:
                self._trusted.add(recording.epoch)
            is_proven = recording.has_served and recording.epoch in self._trusted
            fitting = steps if is_proven else steps[:1]
            while fitting:
                restore = [checkpoint(step.state) for step in fitting]
                try:
                    results = self._replay_on(recording, fitting)
                except GuardFailed as failure:
                    for undo in restore:
                        undo()
                    fitting = fitting[: failure.lane]
                    continue
                if self.is_ready and recording is not variants[0]:
                    self._store.put_first(key, recording)
                return results
        return []

    def _replay_on(self, recording: Recording, steps: list[Step]) -> list[torch.Tensor]:
        lanes = 1 if len(steps) == 1 else MOST_LANES
        executable = idle = recording.take(lanes)
        if executable is None:
            graphs = graphs_on(self._device) if self._has_graphs else None
            executable = Executable(recording.tape, self._snapshot.tensors, lanes, graphs)
        executable.is_checked &= recording.epoch in self._trusted
        try:
            if executable.is_checked:
                results = self._run(executable, steps)
            else:  # two steps show whether lanes disturb each other
                results = self._check(recording, executable, steps[:2])
            self.is_ready = executable.is_checked
            return results
        finally:
            recording.give_back(executable)
            if idle is None:
                self._store.make_room()

    def _run(self, executable: Executable, steps: list[Step]) -> list[torch.Tensor]:
        with torch._C._DisableAutocast():
            if len(self._bound.get(executable, ())) < len(steps):
                self._bound[executable] = executable.bind(self._snapshot.tensors, len(steps))
            return executable.run(self._bound[executable], [[step.length, *step.inputs] for step in steps])

    def _check(self, recording: Recording, executable: Executable, steps: list[Step]) -> list[torch.Tensor]:
        """Runs the steps both ways, and returns the model's results.

        They come after the recorded one, so a value that the recording has frozen shows.
        """
        replayed, failure, began_at = [], None, next(_epochs)
        restore = [checkpoint(step.state) for step in steps]
        for _ in range(1 + self._has_graphs):  # the first run captures them
            try:
                replayed = self._run(executable, steps)
            except (RuntimeError, TypeError, IndexError) as error:
                failure = Reason(f"a replay raises a {type(error).__name__}: {str(error).partition(chr(10))[0]}")
            for undo in restore:
                undo()
        expected = [step.run(step.length) for step in steps]  # if a step itself is at fault, this raises
        if failure is None and all(map(is_same, replayed, expected)):
            self._trusted.add(recording.epoch)
            recording.epoch = min(self._trusted)  # so that one check serves later calls for all of these
            recording.has_served = executable.is_checked = True
            recording.checked_at = began_at
            return expected
        self._store.forget_recordings()
        if recording.epoch in self._trusted:  # or else it is only stale, and a new one will do
            self._fail(failure or Reason("a replay gave other logits than the model"))
        return expected
