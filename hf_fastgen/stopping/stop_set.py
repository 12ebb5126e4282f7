"""A set of stop strings, matched on bytes: by Python on the host, and by tensors on an accelerator."""

import bisect
import functools
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from hf_fastgen.text.entries import check_size, listed
from hf_fastgen.text.token_text import UNKNOWN
from hf_fastgen.text.trie import MAX_TOKENS, SuffixTrie
from hf_fastgen.utils.ragged import Ragged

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
        """[count, width] the strings, aligned at the right. Spare rows match nothing."""
        patterns = np.full((count, width), 256, np.int16)
        for row, string in zip(patterns, self.strings, strict=False):
            row[:] = _ANY_BYTE
            row[width - len(string) :] = list(string)
        return patterns


class DeviceStopSets:
    """One set for all rows, or one for each."""

    def __init__(self, sets: list[StopSet], text: Ragged) -> None:
        device = text.data.device
        self._text = text
        self._width = max(1, *(stops.longest for stops in sets))
        self._always = torch.tensor([b"" in stops.strings for stops in sets]).to(device)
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

    def __call__(self, input_ids: torch.Tensor) -> torch.Tensor:
        """[rows] whether a stop string ends inside the last token."""
        windows, in_last_token = self._windows(input_ids)
        if self._trie is None:
            is_match = ((windows[:, :, None] == self._patterns) | (self._patterns == _ANY_BYTE)).all(-1).any(-1)
        else:
            nodes = torch.cat(list(self._trie.walk(windows.flatten(0, 1).long())), 1)
            is_match = self._is_end[nodes].any(1).view_as(in_last_token)
        return (is_match & in_last_token).any(1) | self._always

    def _windows(self, input_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[rows, places, width] the bytes up to each of the text's last places, and which lie in the last token."""
        places = self._text.longest
        tail = self._text.tail(input_ids, places + self._width - 1, UNKNOWN[0])
        back = torch.arange(places - 1, -1, -1, device=tail.device)  # bytes from the text's end
        return tail.unfold(1, self._width, 1), back < self._text.lengths_of(input_ids[:, -1:])
