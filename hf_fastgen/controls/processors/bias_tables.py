"""Biases on token sequences, compiled so that a step costs by the longest sequence and not by their number."""

from dataclasses import dataclass

import numpy as np
import torch

from hf_fastgen.text.trie import ROOT, SuffixTrie
from hf_fastgen.utils.device import is_host

_MOST_COMPARED = 2**17  # the most tokens in `ComparedBiases`, with all sequences padded to the longest


@dataclass(frozen=True)
class DeviceBiases:
    """A `BiasTable` for one device and width of scores."""

    always: torch.Tensor  # [vocabulary] from the sequences of one token
    trie: SuffixTrie  # of each sequence without its last token
    starts: torch.Tensor  # [nodes] where the node's last tokens begin
    counts: torch.Tensor  # [nodes]
    last_tokens: torch.Tensor  # [sequences]
    values: torch.Tensor  # [sequences]
    offsets: torch.Tensor  # [largest count] 0, 1, 2, ...
    widths: list[int]  # the largest count at each depth, from 1

    def matches(self, input_ids: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Per prefix length, the tokens [rows, width] that would complete a sequence and their biases (else 0)."""
        found = []
        for width, nodes in zip(self.widths, self.trie.walk(input_ids), strict=False):
            if width:
                offsets = self.offsets[:width]
                real = offsets < self.counts[nodes]
                entries = (self.starts[nodes] + offsets) * real
                found.append((self.last_tokens[entries], torch.where(real, self.values[entries], 0.0)))
        return found


@dataclass(frozen=True)
class ComparedBiases:
    """A short `BiasTable` on an accelerator, where comparing every sequence takes fewer kernels than a trie."""

    always: torch.Tensor
    prefixes: torch.Tensor  # [sequences, longest] aligned at the right
    is_spare: torch.Tensor  # [sequences, longest] where `prefixes` has padding
    last_tokens: torch.Tensor  # [sequences]
    values: torch.Tensor  # [sequences]
    zero: torch.Tensor

    def matches(self, input_ids: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if (missing := self.prefixes.shape[1] - input_ids.shape[1]) > 0:
            input_ids = torch.nn.functional.pad(input_ids, (missing, 0), value=-1)
        is_begun = ((input_ids[:, None, -self.prefixes.shape[1] :] == self.prefixes) | self.is_spare).all(2)
        return [(self.last_tokens.expand_as(is_begun), torch.where(is_begun, self.values, self.zero))]


class BiasTable:
    """The sequences in `tokens`, of the given `lengths`, each with its bias. Of two equal ones the last wins."""

    def __init__(self, name: str, tokens: np.ndarray, lengths: np.ndarray, values: np.ndarray) -> None:
        self._name = name
        ends = np.cumsum(lengths)
        self._largest_token = int(tokens.max(initial=-1))
        self._entry_of_largest = int(np.searchsorted(ends, tokens.argmax(), side="right")) if len(tokens) else 0

        kept = np.flatnonzero(lengths)[::-1]  # backwards, because `np.unique` keeps the first of equals
        last_tokens = tokens[ends[kept] - 1]
        self._trie, nodes = SuffixTrie.build(tokens, ends[kept] - 1, lengths[kept] - 1)
        _, distinct = np.unique(nodes * (self._largest_token + 1) + last_tokens, return_index=True)
        nodes, kept = nodes[distinct], kept[distinct]
        self._last_tokens, self._values = last_tokens[distinct], values[kept].astype(np.float32)
        self._counts = np.bincount(nodes, minlength=len(self._trie))
        widths = np.zeros(self._trie.depth + 1, np.int64)
        np.maximum.at(widths, lengths[kept] - 1, self._counts[nodes])
        self._widths = widths[1:].tolist()
        self._prefixes: np.ndarray | None = None  # of the sequences of several tokens, padded on the left with -1
        longer, distances = kept[self._counts[ROOT] :, None], np.arange(self._trie.depth + 1, 1, -1)
        if 0 < len(longer) * len(distances) <= _MOST_COMPARED:
            places = (ends[longer] - distances).clip(0)
            self._prefixes = np.where(distances <= lengths[longer], tokens[places], -1)
        self._on_device: dict[tuple[torch.device, int, bool], DeviceBiases | ComparedBiases] = {}

    def on(self, device: torch.device, vocabulary_size: int) -> DeviceBiases | ComparedBiases:
        key = (device, vocabulary_size, is_host(device))
        if key not in self._on_device:
            self._on_device[key] = self._transfer(*key)
        return self._on_device[key]

    def _transfer(self, device: torch.device, vocabulary_size: int, on_host: bool) -> DeviceBiases | ComparedBiases:
        if self._largest_token >= vocabulary_size:
            raise ValueError(
                f"The model vocabulary size is {vocabulary_size}, but entry {self._entry_of_largest} of "
                f"`{self._name}` holds the token {self._largest_token}."
            )
        always = np.zeros(vocabulary_size, np.float32)
        singles = slice(self._counts[ROOT])  # the root is the first node that has any
        always[self._last_tokens[singles]] = self._values[singles]
        if self._prefixes is not None and not on_host:
            longer = slice(singles.stop, None)
            parts = always, self._prefixes, self._prefixes < 0, self._last_tokens[longer], self._values[longer]
            return ComparedBiases(*(torch.from_numpy(part).to(device) for part in (*parts, np.zeros(1, np.float32))))
        arrays = {
            "always": always,
            "starts": np.cumsum(self._counts) - self._counts,
            "counts": self._counts,
            "last_tokens": self._last_tokens,
            "values": self._values,
            "offsets": np.arange(max(self._widths, default=0)),
        }
        tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        return DeviceBiases(trie=self._trie.to(device), widths=self._widths, **tensors)
