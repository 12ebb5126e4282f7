"""A set of stop strings, matched on bytes: by Python on the host, and by tensors on an accelerator."""

import bisect
import functools
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from hf_fastgen.text.entries import check_size, listed
from hf_fastgen.text.pieces import Joined, Pieces
from hf_fastgen.text.trie import MAX_TOKENS, SuffixTrie

# Up to this many strings are compared all at once, in a few kernels. More go into a trie, which takes some per byte.
_MOST_COMPARED = 32
_ANY_BYTE = -1


class _NotAString(TypeError, AttributeError, ValueError):
    """Stock raises one of these, depending on the tokenizer and the value."""


def as_strings(stop_strings: Any, name: str = "stop_strings") -> tuple[str, ...]:
    if isinstance(stop_strings, str):
        return (stop_strings,)
    if not isinstance(stop_strings, Iterable):
        raise _NotAString(f"`{name}` has to be a string or a list of strings, but is {reprlib.repr(stop_strings)}.")
    strings = tuple(listed(name, stop_strings))
    check_size(name, strings)
    for index, string in enumerate(strings):
        if not isinstance(string, str):
            raise _NotAString(
                f"Each entry of `{name}` has to be a string, but entry {index} is {reprlib.repr(string)}."
            )
    return strings


class StopSet:
    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = {string.encode() for string in strings}
        if (size := sum(map(len, self.strings))) > MAX_TOKENS:
            raise ValueError(f"`stop_strings` holds {size:,} bytes, but the limit is {MAX_TOKENS:,}.")
        self._lengths = sorted(set(map(len, self.strings)))
        self.longest = max(self._lengths, default=0)

    def find(self, text: bytes, new: int) -> int | None:
        """Where the first stop string that reaches into `text[new:]` begins. The empty string matches at the end."""
        starts = [
            end - length
            for length in self._lengths
            for end in (range(max(new + 1, length), len(text) + 1) if length else [len(text)])
            if text[end - length : end] in self.strings
        ]
        return min(starts, default=None)

    def find_opening(self, text: bytes) -> int:
        """Where the longest ending of `text` begins that may yet become a stop string."""
        for start in range(max(len(text) - self.longest + 1, 0), len(text)):
            place = bisect.bisect_left(self._sorted, text[start:])
            if place < len(self._sorted) and self._sorted[place].startswith(text[start:]):
                return start
        return len(text)

    @functools.cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self.strings)

    def patterns(self, count: int, width: int) -> np.ndarray:
        """[count, width] the strings' bytes, padded on the left to match any. The rows left over match nothing."""
        patterns = np.full((count, width), 256, np.int32)
        for row, string in zip(patterns, self.strings, strict=False):
            row[:] = _ANY_BYTE
            row[width - len(string) :] = list(string)
        return patterns


class DeviceStopSets:
    """Matches stop strings on a device, with one set for all rows or one for each."""

    def __init__(self, sets: list[StopSet], text: Pieces) -> None:
        device = text.data.device
        self._text = text
        self._width = max(1, *(stops.longest for stops in sets))
        self._back = torch.arange(text.longest + self._width - 1, 0, -1, device=device)
        has_empty = [b"" in stops.strings for stops in sets]
        self._always = torch.tensor(has_empty).to(device) if any(has_empty) else None
        count = max(1, *(len(stops.strings) for stops in sets))
        self._trie = None
        if len(sets) == 1 and count > _MOST_COMPARED:
            strings = list(sets[0].strings)
            lengths = np.array([len(string) for string in strings])
            data = np.frombuffer(b"".join(strings), np.uint8).astype(np.int64)
            trie, nodes = SuffixTrie.build(data, np.cumsum(lengths), lengths)
            self._trie = trie.to(device)
            self._is_end = torch.from_numpy(np.bincount(nodes, minlength=len(trie)) > 0).to(device)
        else:
            patterns = np.stack([stops.patterns(count, self._width) for stops in sets])
            self._patterns = torch.from_numpy(patterns).to(device)[:, None]  # [sets, 1, strings, width]
            self._is_any = self._patterns == _ANY_BYTE

    def __call__(self, input_ids: torch.Tensor) -> torch.Tensor:
        """[rows] whether a stop string ends inside the last token."""
        text = Joined(self._text, self._text.known(input_ids))
        windows = text.at(text.places(self._back)).unfold(1, self._width, 1)  # the bytes up to each of the last places
        in_last_token = self._back[self._width - 1 :] <= text.lengths[:, -1:]
        if self._trie is None:
            is_match = ((windows[:, :, None] == self._patterns) | self._is_any).all(3)
        else:
            nodes = torch.cat(list(self._trie.walk(windows.flatten(0, 1).long())), 1)
            is_match = self._is_end[nodes].unflatten(0, in_last_token.shape)
        stops = (is_match & in_last_token[:, :, None]).flatten(1).any(1)
        return stops if self._always is None else stops | self._always
