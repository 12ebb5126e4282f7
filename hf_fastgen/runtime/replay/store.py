"""The recordings that stay between calls, within a bound for each model."""

import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field

import torch

from hf_fastgen.runtime.replay.executable import Executable
from hf_fastgen.runtime.replay.lean import LeanTape
from hf_fastgen.utils.reason import Reason

_LEAST_BYTES, _SHARE_OF_WEIGHTS = 2**26, 0.02
_MOST_VARIANTS, _MOST_KEYS = 4, 4096
_REPLAYS_THAT_PAY = 32  # for one recording
_MOST_DOUBLINGS = 8


@dataclass(eq=False)
class Recording:
    tape: LeanTape
    # Those of one epoch have agreed with the model in the same call. So if one still agrees, they all do.
    epoch: int
    has_served: bool = False
    checked_at: int = -1  # when its last check began, on the clock of the epochs
    # By their lanes. A thread takes one out for a pass, so no two share buffers.
    _idle: dict[int, list[Executable]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        idle = sum(one.nbytes for own in list(self._idle.values()) for one in list(own))
        return idle or self.tape.nbytes

    def take(self, lanes: int) -> Executable | None:
        try:
            return self._idle[lanes].pop()
        except LookupError:
            return None

    def give_back(self, executable: Executable) -> None:
        self._idle.setdefault(executable.lanes, []).append(executable)


@dataclass
class Usage:
    """How the steps with one key have run, whatever the state of the model."""

    eager_passes: int = 0  # since the last recording
    debt: int = 0  # the replays that have yet to pay for the recordings

    @property
    def backoff(self) -> int:
        """How many times as long the next recording has to wait. A model that keeps changing makes them useless."""
        return 2 ** (self.debt // _REPLAYS_THAT_PAY)

    def count_recording(self) -> None:
        self.eager_passes = 0
        self.debt = min(self.debt + _REPLAYS_THAT_PAY, _MOST_DOUBLINGS * _REPLAYS_THAT_PAY)

    def count_replays(self, count: int) -> None:
        self.debt = max(self.debt - count, 0)


@dataclass
class Store:
    """One model's recordings, by its snapshot's digest and the step's key. One key has a variant for each branch."""

    budget: int
    failures: dict[tuple, Reason] = field(default_factory=dict)  # why the model cannot replay
    _usage: dict[tuple, Usage] = field(default_factory=dict)
    _recordings: OrderedDict[tuple, list[Recording]] = field(default_factory=OrderedDict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def nbytes(self) -> int:
        recordings = (one for variants in list(self._recordings.values()) for one in variants)
        return sum(one.nbytes for one in recordings)

    def __bool__(self) -> bool:
        return bool(self._recordings)

    def variants(self, key: tuple) -> list[Recording]:
        with self._lock:
            if key in self._recordings:
                self._recordings.move_to_end(key)
            return self._recordings.get(key, [])

    def usage_of(self, step_key: tuple) -> Usage:
        if len(self._usage) > _MOST_KEYS:
            self._usage.clear()
        return self._usage.setdefault(step_key, Usage())

    def put_first(self, key: tuple, recording: Recording) -> None:
        with self._lock:
            others = [other for other in self._recordings.get(key, ()) if other is not recording]
            self._recordings[key] = [recording, *others][:_MOST_VARIANTS]
        self.make_room()

    def forget_recordings(self) -> None:
        with self._lock:
            self._recordings.clear()

    def make_room(self) -> None:
        with self._lock:
            while self.nbytes > self.budget or len(self._recordings) > _MOST_KEYS:
                self._recordings.popitem(last=False)
            if len(self.failures) > _MOST_KEYS:
                self.failures.clear()


_STORES: weakref.WeakKeyDictionary[torch.nn.Module, Store] = weakref.WeakKeyDictionary()


def store_of(model: torch.nn.Module) -> Store:
    if (store := _STORES.get(model)) is None:
        weights = sum(weight.numel() * weight.element_size() for weight in model.parameters())
        store = _STORES.setdefault(model, Store(max(_LEAST_BYTES, int(weights * _SHARE_OF_WEIGHTS))))
    return store


def forget_recordings() -> None:
    _STORES.clear()
