"""`PrefixTree`: one model's kept keys and values, as a radix tree over their tokens."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import torch

from hf_fastgen.runtime.cache.states import State, state_bytes

Run = list[torch.Tensor]  # each attention layer's keys, then its values [heads, tokens, features]
Children = dict[tuple[Hashable, int], "Segment"]  # by the model's settings and their first token
Path = list[tuple["Segment", int]]  # segments from the root down, and how many tokens of each

_clock, _serials = itertools.count(), itertools.count()


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def length_of(path: Path) -> int:
    return sum(count for _, count in path)


@dataclass(eq=False)
class Segment:
    """A node of the tree. Its tensors never change, so a call may go on reading one that has been dropped."""

    settings: Hashable  # those that it was computed under, such as the active adapter
    tokens: np.ndarray
    run: Run
    state: State | None = None  # the recurrent layers after its last token
    children: Children = field(default_factory=dict)
    serial: int = field(default_factory=_serials.__next__)
    last_use: int = 0

    @property
    def key(self) -> tuple[Hashable, int]:
        return self.settings, int(self.tokens[0])

    @functools.cached_property
    def run_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.run) + self.tokens.nbytes

    @property
    def nbytes(self) -> int:
        return self.run_bytes + state_bytes(self.state or [])

    def copy_of(self, part: slice) -> "Segment":
        """Copies the tensors, since a view would keep the rest of the segment in memory."""
        return Segment(self.settings, self.tokens[part].copy(), [tensor[:, part].clone() for tensor in self.run])


class PrefixTree:
    """Keeps its size and its order of use up to date, so that no operation visits more than one path."""

    def __init__(self, weights: Hashable) -> None:
        self.weights, self.nbytes = weights, 0
        self._roots: Children = {}
        # By serial, the least recently used first, each with the dict that holds it. A parent follows its children.
        self._by_use: OrderedDict[int, tuple[Segment, Children]] = OrderedDict()

    def clear(self) -> None:
        self._roots, self._by_use, self.nbytes = {}, OrderedDict(), 0

    def path(self, settings: Hashable, tokens: np.ndarray) -> Path:
        """The segments that `tokens` begin with."""
        found, children = [], self._roots
        while len(tokens) and (segment := children.get((settings, int(tokens[0])))) is not None:
            count = common_length(segment.tokens, tokens)
            found.append((segment, count))
            if count < len(segment.tokens):
                break
            children, tokens = segment.children, tokens[count:]
        return found

    def extend(self, path: Path, new: Segment | None, state: State | None) -> None:
        """Puts `new` after `path`, and `state` at the end of both. All of them count as just used."""
        segments = [segment for segment, _ in path]
        if path and (new or state):
            last, count = path[-1]
            if count < len(last.tokens):
                segments[-1] = self._split(last, count)
        if new is not None:
            self._place(new, segments[-1].children if segments else self._roots)
            self.nbytes += new.nbytes
            segments.append(new)
        if state:
            self.nbytes += state_bytes(state) - state_bytes(segments[-1].state or [])
            segments[-1].state = state
        for segment in reversed(segments):
            segment.last_use = next(_clock)
            self._by_use.move_to_end(segment.serial)

    def _place(self, segment: Segment, siblings: Children) -> None:
        siblings[segment.key] = segment
        self._by_use[segment.serial] = segment, siblings

    def _split(self, segment: Segment, count: int) -> Segment:
        """Returns the first part. The second takes the segment's children, and its place in the order of use."""
        head, tail = segment.copy_of(slice(count)), segment.copy_of(slice(count, None))
        tail.state, tail.children = segment.state, segment.children
        tail.serial, tail.last_use = segment.serial, segment.last_use
        _, siblings = self._by_use[segment.serial]
        self._place(head, siblings)
        self._place(tail, head.children)
        return head

    def oldest_use(self) -> int:
        segment, _ = next(iter(self._by_use.values()))
        return segment.last_use

    def drop_oldest(self) -> None:
        _, (segment, siblings) = self._by_use.popitem(last=False)
        del siblings[segment.key]
        self.nbytes -= segment.nbytes
