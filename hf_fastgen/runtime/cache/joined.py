"""The cache of a pass that has the rows of several calls. Each call's keys and values stay where they are."""

from dataclasses import dataclass
from typing import Any

import torch

from hf_fastgen.runtime.cache.attention import JoinedKeys
from hf_fastgen.runtime.cache.layers import Access, CacheAccess, PooledLayer, PooledWindowLayer
from hf_fastgen.utils.holes import cache_hole


@dataclass
class JoinedAccess:
    # For each call: its access, its rows in the pass, and a mask [rows, 1, 1, columns] if they have padding.
    parts: list[tuple[Access, slice, torch.Tensor | None]]
    layout = None

    @property
    def reads_in_place(self) -> bool:
        return all(access.reads_in_place for access, _, _ in self.parts)


class JoinedLayer(PooledLayer):
    def __init__(self, members: tuple[PooledLayer, ...]) -> None:
        self.__dict__.update(vars(members[0]))
        self.members = members
        self.packed = b"".join(layer.packed for layer in members)

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> tuple:
        self.cumulative_length += key_states.shape[2]
        return cache_hole(JoinedLayer.write_each, self, self.access, key_states, value_states)

    def write_each(self, access: JoinedAccess, key_states: torch.Tensor, value_states: torch.Tensor) -> tuple:
        parts: list[tuple] = []
        for layer, (call_access, rows, mask) in zip(self.members, access.parts, strict=True):
            keys, values = layer.write_and_read(call_access, key_states[rows], value_states[rows])
            parts.append((rows, keys, values, mask))
        _, keys, values, _ = parts[0]  # the model only hands these on to `attention`, which reads `parts`
        return JoinedKeys.of(keys, parts), values


class JoinedWindowLayer(JoinedLayer, PooledWindowLayer):
    """Takes its mask's sizes from stock's class."""


def joined_access(accesses: list[CacheAccess], rows: list[slice], masks: list[torch.Tensor | None]) -> CacheAccess:
    by_layer = zip(*(access.layers for access in accesses), strict=True)
    layers: list[PooledLayer] = [
        JoinedWindowLayer(members) if members[0].is_sliding else JoinedLayer(members) for members in by_layer
    ]
    by_window: dict[int | None, Any] = {}
    for window in accesses[0].by_window:
        by_call = [access.by_window[window] for access in accesses]
        by_window[window] = JoinedAccess(list(zip(by_call, rows, masks, strict=True)))
    return CacheAccess(layers, by_window, [], max(access.length for access in accesses), None)
