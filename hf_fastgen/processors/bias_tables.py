"""Biases on token sequences, compiled so that a step costs by the longest sequence and not by their number."""

from dataclasses import dataclass

import numpy as np
import torch

from hf_fastgen.text.trie import ROOT, SuffixTrie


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
        self._on_device: dict[tuple[torch.device, int], DeviceBiases] = {}

    def on(self, device: torch.device, vocabulary_size: int) -> DeviceBiases:
        key = (device, vocabulary_size)
        if key not in self._on_device:
            self._on_device[key] = self._transfer(device, vocabulary_size)
        return self._on_device[key]

    def _transfer(self, device: torch.device, vocabulary_size: int) -> DeviceBiases:
        if self._largest_token >= vocabulary_size:
            raise ValueError(
                f"The model vocabulary size is {vocabulary_size}, but entry {self._entry_of_largest} of "
                f"`{self._name}` holds the token {self._largest_token}."
            )
        always = np.zeros(vocabulary_size, np.float32)
        singles = slice(self._counts[ROOT])  # the root is the first node that has any
        always[self._last_tokens[singles]] = self._values[singles]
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
