"""`PrefixCache`: keys and values that are kept between calls."""

import functools
import itertools
import math
import re
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch

from hf_fastgen.cache import stamps
from hf_fastgen.cache.states import State, state_bytes

Run = list[torch.Tensor]  # each attention layer's keys, then its values [heads, tokens, features]
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def _bytes_in(size: Any) -> int:
    number = size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
    if isinstance(number, bool) or not isinstance(number, Real) or not 1 <= float(number) < math.inf:
        raise ValueError(
            f'The size of a `prefix_cache` has to be a number of bytes above 0, or such as "2GiB", but is {size!r}.'
        )
    return int(float(number))


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


@dataclass(eq=False)
class Segment:
    """A node of a radix tree. Its tensors never change, so a call may go on reading one that has been dropped."""

    tokens: np.ndarray
    run: Run
    state: State | None = None  # of the recurrent layers, after its last token
    children: dict[int, "Segment"] = field(default_factory=dict)  # by their first token
    last_use: int = 0

    @functools.cached_property
    def run_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.run) + self.tokens.nbytes

    @property
    def nbytes(self) -> int:
        return self.run_bytes + state_bytes(self.state or [])

    def cut(self, count: int) -> "Segment":
        """The same as two segments. They are copies, or dropping the second would free nothing."""
        head, tail = (
            Segment(self.tokens[part].copy(), [tensor[:, part].clone() for tensor in self.run], last_use=self.last_use)
            for part in (slice(count), slice(count, None))
        )
        tail.state, tail.children, head.children = self.state, self.children, {int(tail.tokens[0]): tail}
        return head

    def path(self, tokens: np.ndarray) -> list[tuple["Segment", int]]:
        """The segments below this one that `tokens` begin with, and how many tokens of each."""
        found, segment = [], self
        while len(tokens) and (child := segment.children.get(int(tokens[0]))) is not None:
            found.append((child, count := common_length(child.tokens, tokens)))
            segment, tokens = child, tokens[count if count == len(child.tokens) else len(tokens) :]
        return found


@dataclass(frozen=True)
class Hit:
    """What the cache has of one prompt."""

    segments: list[tuple[Segment, int]]
    state: State | None
    seen: int  # the tokens that matched, of which recurrent layers may reuse fewer

    @property
    def length(self) -> int:
        return sum(count for _, count in self.segments)


@dataclass
class _Shelf:
    """One model's entries, for one value of its weights."""

    weights: Hashable
    checksum: Hashable
    roots: dict[Hashable, Segment] = field(default_factory=dict)  # by its settings, such as the active adapter


class PrefixCache:
    """Keeps what calls have computed, so that a later call computes only what follows the longest prefix seen before.

    `size` is in bytes, or a string such as "2GiB". The least recently used entries make room. Threads and models may
    share one. A pickled one comes back empty.
    """

    def __init__(self, size: int | float | str) -> None:
        self.size = _bytes_in(size)
        self._shelves: weakref.WeakKeyDictionary[torch.nn.Module, _Shelf] = weakref.WeakKeyDictionary()
        self._lock, self._clock = threading.RLock(), itertools.count(1)

    def __reduce__(self) -> tuple:
        return type(self), (self.size,)

    def __deepcopy__(self, memo: dict) -> "PrefixCache":
        return self  # transformers copies the configs that hold it

    def __repr__(self) -> str:
        return f"PrefixCache({self.size})"

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(segment.nbytes for _, segment in self._segments())

    def clear(self) -> None:
        with self._lock:
            self._shelves.clear()

    def _segments(self) -> Iterator[tuple[Segment, Segment]]:
        """Each with its parent, which comes before it."""
        parents = [root for shelf in list(self._shelves.values()) for root in shelf.roots.values()]
        for parent in parents:
            for segment in parent.children.values():
                parents.append(segment)
                yield parent, segment

    def _look_up(
        self, modules: list[torch.nn.Module], prompts: list[np.ndarray], is_recurrent: bool
    ) -> tuple[Callable, list[Hit]]:
        """A function that stores this call's entries, and each prompt's hit. The first of `modules` is the model."""
        weights, settings = stamps.of_weights(modules), stamps.of_settings(modules)
        with self._lock:
            shelf = self._shelves.get(modules[0])
            root = shelf.roots.get(settings) if shelf is not None and shelf.weights == weights else None
            # The last token is always fed, for its logits.
            paths = [root.path(prompt[:-1]) if root else [] for prompt in prompts]
        is_stale = shelf is None or shelf.weights != weights
        checksum = stamps.checksum(modules) if is_stale or any(paths) else None  # it reads every weight
        with self._lock:
            if shelf is None or is_stale or checksum not in (None, shelf.checksum):
                shelf, paths = self._shelves.get(modules[0]), [[] for _ in prompts]
                if shelf is None or (shelf.weights, shelf.checksum) != (weights, checksum):  # or another thread's
                    shelf = self._shelves[modules[0]] = _Shelf(weights, checksum)
            return functools.partial(self._store, shelf, settings), [_hit(path, is_recurrent) for path in paths]

    def _store(
        self, shelf: _Shelf, settings: Hashable, tokens: np.ndarray, read: Callable[[int], Run], state: State | None
    ) -> None:
        """`read(start)` copies the entries of `tokens[start:]`. The tree is whole after each statement."""
        with self._lock:
            root = shelf.roots.get(settings) or Segment(tokens[:0], [])
            path = root.path(tokens)
            start, now = sum(count for _, count in path), next(self._clock)
            new = Segment(tokens[start:].copy(), read(start), last_use=now) if start < len(tokens) else None
            needed = sum(segment.nbytes * count // len(segment.tokens) for segment, count in path)
            is_kept = needed + (new.nbytes if new else 0) + state_bytes(state or []) <= self.size
            last = root
            for segment, count in path:
                if is_kept and count < len(segment.tokens) and (new or state):
                    segment = last.children[int(segment.tokens[0])] = segment.cut(count)
                last, segment.last_use = segment, now
            if not is_kept:
                return
            try:
                shelf.roots[settings] = root
                if new is not None:
                    last.children[int(new.tokens[0])] = new
                if state:
                    (new or last).state = state
            finally:
                self._make_room()

    def _make_room(self) -> None:
        segments = list(self._segments())
        excess = sum(segment.nbytes for _, segment in segments) - self.size
        # A parent was used no earlier than its children, so leaves go first.
        for parent, segment in sorted(reversed(segments), key=lambda pair: pair[1].last_use) if excess > 0 else ():
            del parent.children[int(segment.tokens[0])]
            if (excess := excess - segment.nbytes) <= 0:
                break
        for shelf in list(self._shelves.values()):
            shelf.roots = {settings: root for settings, root in shelf.roots.items() if root.children}


def _hit(path: list[tuple[Segment, int]], is_recurrent: bool) -> Hit:
    seen = sum(count for _, count in path)
    # A state can be copied but not trimmed.
    while is_recurrent and path and (path[-1][0].state is None or path[-1][1] < len(path[-1][0].tokens)):
        path = path[:-1]
    return Hit(path, path[-1][0].state if path and is_recurrent else None, seen)
