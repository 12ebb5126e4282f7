"""Layouts of one `DynamicCache`, which let rows share it, follow other rows, and leave."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from hf_fastgen.cache.attention import LAYOUT, GroupLayout
from hf_fastgen.utils.device import is_host
from hf_fastgen.utils.rows import index_of, renumbered, take

Entries = list[tuple[torch.Tensor, torch.Tensor]]  # each layer's keys and values [rows, heads, length, features]


def filled_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if layer.keys is not None and layer.keys.numel()]


def entries_in(cache: Any) -> Entries:
    return [(layer.keys, layer.values) for layer in filled_layers(cache)]


def _select(cache: Any, index: torch.Tensor) -> None:
    for layer in filled_layers(cache):
        layer.keys = take(layer.keys, index)
        layer.values = take(layer.values, index)


def _with_spare_slots(stored: torch.Tensor, count: int) -> torch.Tensor:
    """`cat` writes the result once, and `pad` would write it twice."""
    groups, heads, _, features = stored.shape
    return torch.cat([stored, stored.new_zeros(groups, heads, count, features)], 2)


class RowStore:
    """Stock's layout: each row has its own keys and values. `cache` starts with those of each group."""

    def __init__(self, cache: Any, groups: list[int], device: torch.device) -> None:
        self.cache, self.device = cache, device
        if max(groups) + 1 < len(groups):
            _select(cache, index_of(groups, device))

    def before_step(self) -> None:
        """Only a store with slots has something to do."""

    def reorder(self, parents: torch.Tensor) -> None:
        _select(self.cache, parents)

    def filter(self, places: list[int]) -> None:
        _select(self.cache, index_of(places, self.device))

    def entries(self, places: torch.Tensor) -> Entries:
        return [(take(keys, places), take(values, places)) for keys, values in entries_in(self.cache)]

    def unshare(self) -> "RowStore":
        return self


class GroupStore(RowStore):
    """Each group has one copy, which never changes: the encoder's keys and values."""

    def __init__(self, cache: Any, groups: list[int], device: torch.device) -> None:
        self.cache, self.device = cache, device
        self._seat(groups)

    def _seat(self, groups: list[int]) -> None:
        self.groups, self.layout = groups, GroupLayout.of(groups, self.device)
        self._mark_keys()

    def _mark_keys(self) -> None:
        for layer in filled_layers(self.cache):
            setattr(layer.keys, LAYOUT, self.layout)

    def filter(self, places: list[int]) -> None:
        groups = [self.groups[place] for place in places]
        if (kept := list(dict.fromkeys(groups))) != list(range(self.layout.groups)):
            self._keep_groups(index_of(kept, self.device))
        self._seat(renumbered(groups))

    def _keep_groups(self, index: torch.Tensor) -> None:
        _select(self.cache, index)

    def entries(self, places: torch.Tensor) -> Entries:
        return super().entries(self.layout.group_of_row[places])

    def unshare(self) -> RowStore:
        for layer in filled_layers(self.cache):
            layer.keys = layer.keys.detach()  # a new object, without the mark
        return RowStore(self.cache, self.groups, self.device)


@dataclass
class _Step:
    layout: GroupLayout
    slots: torch.Tensor  # [groups, seats] where the step's entries go


class _SlotLayer(DynamicLayer):
    """Keys and values [groups, heads, slots, features], in no order."""

    step: _Step

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock, self.length = stock, stock.get_seq_length()
        self.keys, self.values, self.is_initialized = stock.keys, stock.values, True
        stock.keys = stock.values = None

    def get_seq_length(self) -> int:
        return self.length

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> tuple:
        slots = self.step.slots.to(self.keys.device)[:, None, :, None]
        for stored, new in ((self.keys, key_states), (self.values, value_states)):
            seated = self.step.layout.fold(new[:, :, 0]).transpose(1, 2)
            stored.scatter_(2, slots.expand_as(seated), seated.to(stored.dtype))
        self.length += 1
        setattr(self.keys, LAYOUT, self.step.layout)
        return self.keys, self.values


class SlotStore(GroupStore):
    """Each group has a pool of slots, and a table says which of them each row sees.

    Following another row copies its line of the table. A slot that no row sees any more is written over.
    """

    def __init__(self, cache: Any, groups: list[int], device: torch.device, prompt_mask: torch.Tensor | None) -> None:
        self.length = self.occupied = cache.get_seq_length()  # `occupied` bounds the slots in use in any group
        filled = filled_layers(cache)
        cache.layers = [_SlotLayer(layer) if layer in filled else layer for layer in cache.layers]
        super().__init__(cache, groups, device)
        self._sees = torch.ones(len(groups), self.length, dtype=torch.bool, device=device)
        self._positions = torch.arange(self.length, device=device).repeat(self.layout.groups, 1)
        self._is_padding = self._positions < 0 if prompt_mask is None else prompt_mask[:, : self.length].to(device) == 0

    def _mark_keys(self) -> None:
        """`update` marks them at each step."""

    def slots_in_use(self) -> torch.Tensor:
        """The exact value for `occupied`, which the loop may read along with its own."""
        return self.layout.fold(self._sees).any(1).sum(1).amax()

    def before_step(self) -> None:
        layout = self.layout
        self.occupied += layout.seats
        if self.occupied > self._sees.shape[1]:
            self._grow()
        slots = (~layout.fold(self._sees).any(1)).float().topk(layout.seats, sorted=False).indices
        self._sees.scatter_(1, layout.unfold(slots)[:, None], True)
        self._positions.scatter_(1, slots, self.length)
        self.length += 1
        layout.attended = self._sees & ~self._is_padding[layout.group_of_row]
        layout.positions, layout.masks = self._positions, {}
        for layer in filled_layers(self.cache):
            layer.step = _Step(layout, slots)

    def _grow(self) -> None:
        # Spare slots cost attention, and growing costs a copy. An accelerator also wants few shapes.
        unit = max(16, 1 << self.occupied.bit_length() >> 5) if is_host(self.device) else 128
        extra = -(-self.occupied // unit) * unit - self._sees.shape[1]
        pad = torch.nn.functional.pad
        self._sees, self._positions = pad(self._sees, (0, extra)), pad(self._positions, (0, extra))
        self._is_padding = pad(self._is_padding, (0, extra))
        for layer in filled_layers(self.cache):
            layer.keys = _with_spare_slots(layer.keys, extra)
            layer.values = _with_spare_slots(layer.values, extra)

    def reorder(self, parents: torch.Tensor) -> None:
        self._sees = self._sees[parents]

    def filter(self, places: list[int]) -> None:
        self._sees = self._sees[index_of(places, self.device)]
        super().filter(places)

    def _keep_groups(self, index: torch.Tensor) -> None:
        super()._keep_groups(index)
        self._positions, self._is_padding = self._positions[index], self._is_padding[index]

    def _in_order(self, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Groups [rows, 1] and slots [rows, length] that give these rows' entries in stock's order."""
        groups = self.layout.group_of_row[places]
        positions = torch.where(self._sees[places], self._positions[groups], self.length)
        slots = torch.arange(positions.shape[1], device=self.device).expand_as(positions)
        return groups[:, None], positions.new_zeros(len(places), self.length + 1).scatter_(1, positions, slots)[:, :-1]

    @staticmethod
    def _gather(layer: Any, groups: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        groups, slots = groups.to(layer.keys.device), slots.to(layer.keys.device)
        keys, values = (stored[groups, :, slots].transpose(1, 2).contiguous() for stored in (layer.keys, layer.values))
        return keys, values

    def entries(self, places: torch.Tensor) -> Entries:
        order = self._in_order(places)
        return [self._gather(layer, *order) for layer in filled_layers(self.cache)]

    def unshare(self) -> RowStore:
        order = self._in_order(torch.arange(len(self.groups), device=self.device))
        for place, layer in enumerate(self.cache.layers):
            if isinstance(layer, _SlotLayer):
                layer.stock.keys, layer.stock.values = self._gather(layer, *order)
                if layer.stock.is_sliding:
                    layer.stock.cumulative_length = self.length
                self.cache.layers[place] = layer.stock
        return RowStore(self.cache, list(range(len(self.groups))), self.device)


@dataclass
class CacheSlice:
    """The entries of some rows. In the cache that is returned, they end before position `end`."""

    rows: torch.Tensor
    entries: Entries
    end: int


def assemble(cache: Any, pieces: list[CacheSlice], batch_size: int, length: int) -> None:
    """Give `cache`, in stock's layout, `length` positions of the whole batch. What no piece holds is 0."""
    for layer in reversed(filled_layers(cache)):
        held = min(length, layer.sliding_window - 1) if layer.is_sliding else length
        parts = [(piece, piece.entries.pop()) for piece in pieces]  # popped, so that memory is freed layer by layer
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
