"""The recordings that stay between calls, within a bound for each model."""

import threading
import weakref
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

import torch

from hf_fastgen.replay.executable import Executable
from hf_fastgen.replay.lean import LeanTape
from hf_fastgen.utils.reason import Reason

_LEAST_BYTES, _SHARE_OF_WEIGHTS = 2**26, 0.02
_MOST_VARIANTS, _MOST_KEYS = 4, 4096


@dataclass(eq=False)
class Recording:
    tape: LeanTape
    has_served: bool = False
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
class Store:
    """One model's recordings, by its snapshot's digest and the step's key. One key has a variant for each branch."""

    budget: int
    passes: Counter[tuple] = field(default_factory=Counter)  # that ran eagerly, by key
    misses: Counter[tuple] = field(default_factory=Counter)  # recordings that never served, by digest and key
    failures: dict[tuple, Reason] = field(default_factory=dict)  # why the model cannot replay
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

    def put(self, key: tuple, variants: list[Recording]) -> None:
        with self._lock:
            self._recordings[key] = variants[:_MOST_VARIANTS]
        self.make_room()

    def make_room(self) -> None:
        with self._lock:
            while self.nbytes > self.budget or len(self._recordings) > _MOST_KEYS:
                self._recordings.popitem(last=False)
            for table in (self.passes, self.misses, self.failures):
                if len(table) > _MOST_KEYS:
                    table.clear()


_STORES: weakref.WeakKeyDictionary[torch.nn.Module, Store] = weakref.WeakKeyDictionary()


def store_of(model: torch.nn.Module) -> Store:
    if (store := _STORES.get(model)) is None:
        weights = sum(weight.numel() * weight.element_size() for weight in model.parameters())
        store = _STORES.setdefault(model, Store(max(_LEAST_BYTES, int(weights * _SHARE_OF_WEIGHTS))))
    return store


def forget_recordings() -> None:
    _STORES.clear()
