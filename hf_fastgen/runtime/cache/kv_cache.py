"""`KVCache`, and its layouts that keep stock's tensors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, EncoderDecoderCache

from hf_fastgen.runtime.cache.attention import PoolLayout, SharedKeys
from hf_fastgen.utils.rows import index_of, renumbered, take

Entries = list[tuple[torch.Tensor, torch.Tensor]]  # each layer's keys and values [rows, heads, length, features]


class KVCache(ABC):
    """Owns the storage of one of transformers' caches, and moves its rows."""

    def __init__(self, cache: Cache, device: torch.device) -> None:
        self.cache, self.device = cache, device

    def fork(self, prompt_of_row: list[int]) -> None:
        """Goes from a row for each distinct prompt to the rows of the batch, each of which gets its prompt's."""
        self.filter(prompt_of_row)

    @abstractmethod
    def filter(self, indices: list[int]) -> None:
        """Goes on with these rows alone."""

    def reorder(self, parents: list[int]) -> None:
        """Each row takes the history of its parent, a beam of the same input."""
        self.filter(parents)

    def trim(self, length: int) -> None:
        """Keeps the first `length` columns, counted as in stock's padded layout."""
        if (excess := self.cache.get_seq_length() - length) > 0:
            self.cache.crop(-excess)

    def entries(self, indices: list[int], length: int) -> Entries:
        """A copy of these rows in stock's layout, padded to `length` columns."""
        index = index_of(indices, self.device)
        return [(take(keys, index), take(values, index)) for keys, values in entries_in(self.cache)]

    def to_stock(self, length: int) -> Cache:
        return self.cache


class StockCache(KVCache):
    """Each row has its own copy, in layers of any kind."""

    def filter(self, indices: list[int]) -> None:
        self.cache.reorder_cache(index_of(indices, self.device))


class CrossCache(StockCache):
    """An encoder's keys and values, which are the same for all beams of an input."""

    def reorder(self, parents: list[int]) -> None:
        pass


class SharedCrossCache(CrossCache):
    """Keeps one copy of an encoder's keys and values for each distinct input."""

    def fork(self, prompt_of_row: list[int]) -> None:
        self._prompt_of_row = prompt_of_row
        layout = PoolLayout.of(prompt_of_row, self.device)
        for layer in filled_layers(self.cache):
            layer.keys = SharedKeys.of(layer.keys, layout)

    def filter(self, indices: list[int]) -> None:
        prompt_of_row = [self._prompt_of_row[i] for i in indices]
        kept = list(dict.fromkeys(prompt_of_row))
        if kept != list(range(max(self._prompt_of_row) + 1)):
            super().filter(kept)
        self.fork(renumbered(prompt_of_row))

    def entries(self, indices: list[int], length: int) -> Entries:
        return super().entries([self._prompt_of_row[i] for i in indices], length)

    def to_stock(self, length: int) -> Cache:
        super().filter(self._prompt_of_row)
        return self.cache


def caches_in(cache: Any) -> list[Cache]:
    """The cache for self-attention, and then that for cross-attention if there is one."""
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [] if cache is None else [cache]


def filled_layers(cache: Cache) -> list[Any]:
    return [layer for layer in cache.layers if getattr(layer, "keys", None) is not None and layer.keys.numel()]


def entries_in(cache: Cache) -> Entries:
    return [(layer.keys, layer.values) for layer in filled_layers(cache)]


@dataclass
class CacheSlice:
    """The entries of some rows. In the cache that is returned, they end before column `end`."""

    rows: torch.Tensor
    entries: Entries
    end: int


def assemble(cache: Cache, slices: list[CacheSlice], batch_size: int, length: int) -> None:
    """Fills `cache` with `length` columns of the whole batch, in stock's layout. What no slice holds is 0."""
    for layer in reversed(filled_layers(cache)):
        held = min(length, layer.sliding_window - 1) if layer.is_sliding else length
        parts = [(piece, piece.entries.pop()) for piece in slices]  # popped, so that memory is freed layer by layer
        for side, name in enumerate(("keys", "values")):
            _, heads, _, features = getattr(layer, name).shape
            whole = getattr(layer, name).new_zeros(batch_size, heads, held, features)
            for piece, entries in parts:
                end = piece.end - (length - held)
                if (count := min(end, entries[side].shape[2])) > 0:
                    whole[piece.rows.to(whole.device), :, end - count : end] = entries[side][:, :, -count:]
            setattr(layer, name, whole)
        if layer.is_sliding:
            layer.cumulative_length = length
