"""`PrefixCache`: keys and values that are kept between calls."""

import functools
import math
import re
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from hf_fastgen.runtime.cache import fingerprints
from hf_fastgen.runtime.cache.prefix_tree import Path, PrefixTree, Run, Segment, common_length, length_of
from hf_fastgen.runtime.cache.states import State, state_bytes

# A thread waits for another's prefix if that saves so many tokens, and they are this share of the other's work.
_LEAST_GAIN, _LEAST_SHARE = 8, 0.2
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def _bytes_in(size: Any) -> int:
    number = size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        digits, prefix, is_binary = match.groups("")
        number = float(digits) * (1024 if is_binary else 1000) ** ("", "k", "m", "g", "t").index(prefix.lower())
    if isinstance(number, bool) or not isinstance(number, Real) or not 1 <= float(number) < math.inf:
        raise ValueError(
            f'The size of a `prefix_cache` has to be a number of bytes above 0, or such as "2GiB", but is {size!r}.'
        )
    return int(float(number))


@dataclass(frozen=True)
class Hit:
    """What the cache has of one prompt."""

    segments: Path
    state: State | None
    seen: int  # the number of tokens that matched. A recurrent model may reuse fewer

    @property
    def length(self) -> int:
        return length_of(self.segments)


MISS = Hit([], None, 0)


@dataclass(frozen=True)
class _Claim:
    """The prompts that a thread is computing, and has not yet stored."""

    tree: PrefixTree
    settings: Hashable
    prompts: list[tuple[np.ndarray, int]]  # each with the length of its hit

    def is_worth_waiting_for(self, prompt: np.ndarray, cached: int) -> bool:
        """Whether enough of the claiming thread's work goes into a prefix that `prompt` lacks."""
        gain = max((common_length(prompt[:-1], claimed) for claimed, _ in self.prompts), default=0) - cached
        work = sum(len(claimed) - done for claimed, done in self.prompts)
        return gain >= max(_LEAST_GAIN, _LEAST_SHARE * work)


class PrefixCache:
    """Keeps what calls have computed, so that a later call computes only what follows the longest prefix seen before.

    `size` is in bytes, or a string such as "2GiB". The least recently used entries make room. Threads and models may
    share one. A pickled one comes back empty.
    """

    def __init__(self, size: int | float | str) -> None:
        self.size = _bytes_in(size)
        self._trees: weakref.WeakKeyDictionary[torch.nn.Module, PrefixTree] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self._news = threading.Condition(self._lock)
        self._claims: dict[threading.Thread, _Claim] = {}

    def __reduce__(self) -> tuple:
        return type(self), (self.size,)

    def __deepcopy__(self, memo: dict) -> "PrefixCache":
        return self  # transformers copies the configs that hold it

    def __repr__(self) -> str:
        return f"PrefixCache({self.size})"

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(tree.nbytes for tree in self._trees.values())

    def clear(self) -> None:
        with self._lock:
            self._trees.clear()

    def _look_up(
        self, modules: list[torch.nn.Module], prompts: list[np.ndarray], is_recurrent: bool
    ) -> tuple[Callable, list[Hit]]:
        """Returns a function that stores this call's entries, and each prompt's hit. `modules[0]` is the model.

        It waits for a prefix that another thread is computing. Others then wait for this one, until `_unclaim`.
        """
        # A miss reads the weights too, since what it stores has to be filed under them.
        weights, settings = fingerprints.of_weights(modules), fingerprints.of_settings(modules)
        return self._find(modules[0], weights, settings, prompts, is_recurrent)

    def _find(
        self, model: Any, weights: Hashable, settings: Hashable, prompts: list[np.ndarray], is_recurrent: bool
    ) -> tuple[Callable, list[Hit]]:
        """Other `weights` drop the model's entries. Those under other `settings` stay, and are not found."""
        with self._lock:
            self._unclaim()  # a thread that waits has no claim, so no two wait for each other
            tree = self._trees.get(model)
            if tree is None or tree.weights != weights:
                tree = self._trees[model] = PrefixTree(weights)
            while True:
                # The last token is always fed, for its logits.
                hits = [_hit(tree.path(settings, prompt[:-1]), is_recurrent) for prompt in prompts]
                claim = _Claim(tree, settings, [(prompt, hit.seen) for prompt, hit in zip(prompts, hits, strict=True)])
                if not self._should_wait(claim):
                    break
                self._news.wait()
            self._claims[threading.current_thread()] = claim
        return functools.partial(self._store, tree, settings), hits

    def _should_wait(self, wanted: _Claim) -> bool:
        claims = (claim for thread, claim in self._claims.items() if thread.is_alive())  # a fork leaves dead ones
        alike = [claim for claim in claims if claim.tree is wanted.tree and claim.settings == wanted.settings]
        return any(claim.is_worth_waiting_for(prompt, cached) for claim in alike for prompt, cached in wanted.prompts)

    def _unclaim(self) -> None:
        with self._lock:
            self._claims.pop(threading.current_thread(), None)
            self._news.notify_all()

    def _store(
        self, tree: PrefixTree, settings: Hashable, tokens: np.ndarray, read: Callable[[int], Run], state: State | None
    ) -> None:
        """`read(start)` copies the entries of `tokens[start:]`."""
        with self._lock:
            if claim := self._claims.get(threading.current_thread()):
                claim.prompts[:] = [(ids, done) for ids, done in claim.prompts if not np.array_equal(ids, tokens)]
            self._news.notify_all()
            path = tree.path(settings, tokens)
            start = length_of(path)
            new = Segment(settings, tokens[start:].copy(), read(start)) if start < len(tokens) else None
            reused = sum(segment.nbytes * count // len(segment.tokens) for segment, count in path)
            if reused + (new.nbytes if new else 0) + state_bytes(state or []) > self.size:
                new, state = None, None
            try:
                tree.extend(path, new, state)
                self._make_room()
            except BaseException:  # Ctrl-C, or no memory: a tree's size and order may be half updated
                for damaged in (tree, *self._trees.values()):
                    damaged.clear()
                raise

    def _make_room(self) -> None:
        trees = list(self._trees.values())
        while sum(tree.nbytes for tree in trees) > self.size:
            min((tree for tree in trees if tree.nbytes), key=PrefixTree.oldest_use).drop_oldest()


def _hit(path: Path, is_recurrent: bool) -> Hit:
    seen = length_of(path)
    if not is_recurrent:
        return Hit(path, None, seen)
    # A state can be copied but not trimmed, so the hit has to end with a whole segment that has one.
    for depth, (segment, count) in reversed(list(enumerate(path, 1))):
        if segment.state is not None and count == len(segment.tokens):
            return Hit(path[:depth], segment.state, seen)
    return Hit([], None, seen)
