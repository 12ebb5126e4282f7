"""The cache layers that a model is given in place of stock's. They write in place, and read as each pass says."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_fastgen.runtime.cache.attention import PoolLayout, SharedKeys
from hf_fastgen.runtime.cache.states import State
from hf_fastgen.runtime.kernels.attention import packed_entries
from hf_fastgen.utils.device import needs_contiguous_attention
from hf_fastgen.utils.holes import cache_hole


@dataclass
class Access:
    """How one pass writes and reads the layers that share a `SlotTable`."""

    count: int  # the number of pools
    size: int  # the slots of one pool
    # A slice names the same slots in every pool. A tensor [rows, tokens] counts slots through all pools.
    write: slice | torch.Tensor
    read: slice | torch.Tensor | None  # None if the pass attends to its own tokens alone
    layout: PoolLayout | None = None

    @property
    def reads_in_place(self) -> bool:
        return isinstance(self.read, slice)

    @property
    def slots(self) -> range:
        """Of each pool, for a pass that reads them in place."""
        assert isinstance(self.read, slice)
        return range(self.size)[self.read]


class PooledLayer(DynamicLayer):
    """Keeps keys and values in pools of slots. One more slot, the trash, takes what is written for padding."""

    access: Access

    def __init__(self, stock: DynamicLayer) -> None:
        self.__dict__.update(vars(stock))
        self.stock, self.cumulative_length = stock, 0
        self.window: int | None = self.sliding_window if self.is_sliding else None
        self.stores: list[torch.Tensor] = []  # keys and values [heads, pools * slots + 1, features]
        self._pools: list[torch.Tensor] = []  # views of them [pools, heads, slots, features]
        self.packed = b""  # where those lie, for the C attention

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def make_stores(self, count: int, size: int, like: list[torch.Tensor]) -> None:
        """The stores start as zeros, since a NaN would spread even from under the mask."""
        self.set_stores(count, size, [part.new_zeros(len(part), count * size + 1, part.shape[-1]) for part in like])

    def set_stores(self, count: int, size: int, stores: list[torch.Tensor]) -> None:
        self.stores, self.is_initialized = stores, True
        self._pools = [store[:, :-1].unflatten(1, (count, size)).transpose(0, 1) for store in stores]
        self.packed = packed_entries(*self._pools) if stores else b""

    def take_over(self, access: Access, length: int) -> None:
        """Moves the entries of stock's layer here. One with a window holds only the last of the `length` columns."""
        if self.stock.keys is None or not self.stock.keys.numel():  # it reads another layer's entries
            return
        keys, values = self.stock.keys, self.stock.values
        self.write_and_read(
            access, *(functional.pad(part, (0, 0, length - part.shape[2], 0)) for part in (keys, values))
        )
        self.keys = self.stock.keys = keys[:, :, :0].clone()
        self.values = self.stock.values = values[:, :, :0].clone()

    def gather(self, slots: torch.Tensor) -> list[torch.Tensor]:
        """Copies the keys and values [heads, slots, features] of these slots. The trash gives zeros."""
        for store in self.stores:
            store[:, -1] = 0
        return [store.index_select(1, slots.to(store.device)) for store in self.stores]

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> tuple:
        self.cumulative_length += key_states.shape[2]
        return cache_hole(PooledLayer.write_and_read, self, self.access, key_states, value_states)

    def write_and_read(self, access: Access, key_states: torch.Tensor, value_states: torch.Tensor) -> tuple:
        """Running it again changes nothing, so a step may be repeated."""
        write, read = access.write, access.read
        if not self.stores:
            self.make_stores(access.count, access.size, [key_states[0], value_states[0]])
        for store, pools, new in zip(self.stores, self._pools, (key_states, value_states), strict=True):
            if isinstance(write, slice):
                pools.narrow(2, write.start, new.shape[2]).copy_(new)
            else:
                store[:, write.to(store.device)] = new.transpose(0, 1).to(store.dtype)
        if read is None:
            return key_states, value_states
        if isinstance(read, slice):
            slots = access.slots
            keys, values = (pools.narrow(2, slots.start, len(slots)) for pools in self._pools)
        else:
            flat = read.to(key_states.device).flatten()
            gathered = (store.index_select(1, flat) for store in self.stores)
            keys, values = (part.unflatten(1, read.shape).transpose(0, 1) for part in gathered)
        if needs_contiguous_attention(keys.device):
            keys, values = keys.contiguous(), values.contiguous()
        return (keys if access.layout is None else SharedKeys.of(keys, access.layout)), values


class PooledWindowLayer(PooledLayer, DynamicSlidingWindowLayer):
    """Takes its mask's sizes from stock's class."""


POOLED_KINDS = {DynamicLayer: PooledLayer, DynamicSlidingWindowLayer: PooledWindowLayer}


@dataclass(frozen=True)
class CacheAccess:
    """How one pass uses all layers."""

    layers: list[PooledLayer]
    by_window: dict[int | None, Access]
    state: State
    length: int  # the columns that stock's cache would have before the pass
    mask: np.ndarray | None  # [rows, columns] false for padding, if there is any that the model has to hide

    def activate(self, length: Any = None) -> None:
        """Points the layers at this pass. A recording passes a `Symbol` as the `length`."""
        for layer in self.layers:
            layer.access = self.by_window[layer.window]
            layer.cumulative_length = self.length if length is None else length
