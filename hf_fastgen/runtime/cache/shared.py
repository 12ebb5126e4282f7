"""`SharedCache`: rows of their own length, which share the keys and values of the tokens that they have in common."""

from dataclasses import replace

import numpy as np
import torch
from transformers import Cache

from hf_fastgen.runtime.cache.attention import PoolLayout
from hf_fastgen.runtime.cache.kv_cache import Entries, KVCache
from hf_fastgen.runtime.cache.layers import POOLED_KINDS, Access, CacheAccess, PooledLayer
from hf_fastgen.runtime.cache.prefix_tree import Path, Run, Segment
from hf_fastgen.runtime.cache.slots import PADDING, ROWS_PER_READ, SlotTable
from hf_fastgen.runtime.cache.states import State
from hf_fastgen.utils.device import is_host
from hf_fastgen.utils.rows import index_of

_RESERVE = 32  # free slots for each row. Making more room copies the cache, which stock does at every step
_ROUND_SLOTS = 128  # an accelerator reads a multiple of so many slots, since it wants few shapes
_FEW_TOKENS = 16  # a pass with more tokens in a row is treated as a prompt


class SharedCache(KVCache):
    """Forks, reorders and trims rows by editing a `SlotTable`. Recurrent layers stay stock's, with a state per row."""

    def __init__(
        self,
        cache: Cache,
        device: torch.device,
        pads: np.ndarray,
        length: int,
        new_tokens: int,
        beams: int,
        attends_pools: bool,
        prompt_slots: int | None = None,
        keeps_windows: bool = False,
    ) -> None:
        """`pads` [rows] counts the columns at the left of stock's padded layout that the tables leave out.

        With `prompt_slots`, the prompts start in one pool of that size. Otherwise each has a pool of its own.
        """
        super().__init__(cache, device)
        self.pads, self.ends = pads, np.zeros_like(pads)  # `ends` counts each row's columns
        self.margin = 1  # the most tokens that `trim` may take back
        self._last_length, self._beams = length + new_tokens, beams
        self._attends_pools, self._keeps_windows = attends_pools, keeps_windows
        self._has_forked = False
        cache.layers = [
            POOLED_KINDS[type(layer)](layer) if type(layer) in POOLED_KINDS else layer for layer in cache.layers
        ]
        self._layers = [layer for layer in cache.layers if isinstance(layer, PooledLayer)]
        size = length + min(_RESERVE, new_tokens) if prompt_slots is None else prompt_slots
        windows = dict.fromkeys(layer.window for layer in self._layers) or [None]
        self._tables = {
            window: SlotTable(window, len(pads), size, prompt_slots is None, is_host(device)) for window in windows
        }
        self._layouts: dict[tuple, PoolLayout] = {}  # the last four, by each row's pool
        self._uploads: list[torch.Tensor] = []
        self._old_uploads = 0

    @property
    def state(self) -> State:
        return [layer for layer in self.cache.layers if hasattr(layer, "conv_states")]

    @state.setter
    def state(self, state: State) -> None:
        new = iter(state)
        self.cache.layers = [next(new) if hasattr(layer, "conv_states") else layer for layer in self.cache.layers]

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Copies without waiting for the device. It reads the host's tensor later, so that is kept for a while."""
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if not is_host(self.device):
            self._uploads.append(tensor)
        return tensor.to(self.device, non_blocking=True)

    def forget_uploads(self) -> None:
        """As a step begins, frees the uploads of the step before last. The loop has read from the device since."""
        del self._uploads[: self._old_uploads]
        self._old_uploads = len(self._uploads)

    def prepare(
        self, ends: np.ndarray, width: int, rows: np.ndarray | None = None, mask: np.ndarray | None = None
    ) -> CacheAccess:
        """Finds slots for a pass of the `width` columns before `ends`.

        Columns that a row has already are fed only to fill the rectangle. `mask` [rows, width] is false for padding.
        """
        rows = np.arange(len(ends)) if rows is None else rows
        columns, span = ends[:, None] + np.arange(-width, 0), int(ends.max())
        is_new = columns >= self.ends[rows, None]
        # Padding may be written like any token, where that saves an index.
        is_block = len(rows) == len(self.ends) and bool(is_new.all())
        if mask is not None:
            is_new &= mask
        new_rows, new_columns = rows[np.nonzero(is_new)[0]], columns[is_new]
        accesses, needs_mask = {}, False
        for window, table in self._tables.items():
            table.widen(span)
            if (slots := table.allocate(new_rows, new_columns)) is None:
                self._rearrange(table, 2 * width)
                slots = table.allocate(new_rows, new_columns)
            edge = table.common_edge(rows, ends)
            if is_block and edge is not None:
                write: slice | torch.Tensor = slice(edge - width, edge)
            else:
                writes = np.full(columns.shape, table.trash)
                writes[is_new] = slots
                write = self.upload(writes)
            read, layout = None, None
            if span > width or self.ends[rows].any():
                seen = span if window is None else min(span - width, window - 1) + width
                read, layout = self._reading(table, rows, table.last_columns(rows, ends, seen), width, edge)
            accesses[window] = Access(table.count, table.size, write, read, layout)
            needs_mask |= layout is None
        self.ends[rows] = ends
        is_real = table.last_columns(rows, ends, span) != PADDING if needs_mask else None  # any table would tell
        mask = None if is_real is None or is_real.all() else is_real
        return CacheAccess(self._layers, accesses, self.state, span - width, mask)

    def reserve(self, tokens: int) -> None:
        """Makes room in a cache of one row, so that passes of so many tokens can be prepared before any runs."""
        for table in self._tables.values():
            if table.base is None or (table.base + self.ends).max() + tokens > table.size:
                self._rearrange(table, tokens + 1)

    def _reading(
        self, table: SlotTable, rows: np.ndarray, slots: np.ndarray, width: int, edge: int | None
    ) -> tuple[slice | torch.Tensor, PoolLayout | None]:
        """How a pass reads `slots` [rows, seen]: as a view of each row's pool, as masked pools, or as a copy."""
        seen = slots.shape[1]
        view = slice(edge - seen, edge) if edge is not None and edge >= seen else None
        is_plain_step = view is not None and width == 1 and (slots >= 0).all()
        if not is_plain_step and self._attends_pools and self._layers:
            local = slots - table.pools[rows, None] * table.size
            extent = int(local.max()) + 1
            if not is_host(self.device):
                extent = min(-(-extent // _ROUND_SLOTS) * _ROUND_SLOTS, table.size)
            # A step's pools were laid out for it. For a prompt, the masked work must not outweigh a copy.
            is_narrow = width <= _FEW_TOKENS and (self._has_forked or width * extent <= (ROWS_PER_READ + width) * seen)
            if is_narrow or (len(rows) > 1 and extent <= 2 * seen):
                return slice(extent), self._layout(table, rows, np.where(slots >= 0, local, extent), extent, width)
        if view is not None:
            return view, None
        return self.upload(np.where(slots >= 0, slots, slots[:, -1:])), None

    def _layout(self, table: SlotTable, rows: np.ndarray, local: np.ndarray, extent: int, width: int) -> PoolLayout:
        """`local` [rows, seen] has each column's slot within its row's pool, or `extent` if it has none."""
        pools = tuple(table.pools[rows].tolist())
        if pools not in self._layouts:
            self._layouts = dict(list(self._layouts.items())[-3:])
            self._layouts[pools] = PoolLayout.of(list(pools), self.device)
        layout, seen = self._layouts[pools], local.shape[1]
        columns = np.full((len(rows), extent + 1), seen, np.int32)  # for each row, the column that each slot holds
        np.put_along_axis(columns, local, np.arange(seen), 1)
        columns = columns[layout.row_order, None, :-1]
        queries = np.arange(seen - width, seen, dtype=np.int32)[:, None]
        sees = columns <= queries
        if table.window is not None:
            sees &= columns > queries - table.window
        return replace(
            layout,
            sees=self.upload(sees.reshape(layout.pools, layout.pool_rows, width, extent)),
            columns=lambda: columns.reshape(layout.pools, -1, extent).min(1).clip(max=seen - 1).astype(np.int64),
        )

    def _rearrange(self, table: SlotTable, least_reserve: int = 2) -> None:
        tokens_left = self._last_length - int((self.ends + self.pads).min())
        wanted = _RESERVE if table.window else max(_RESERVE, int(self.ends.max()) // 16)
        reserve = max(min(wanted, tokens_left), least_reserve)
        margin = 2**31 if self._keeps_windows else self.margin
        beams = self._beams if self._has_forked else 1
        sources = self.upload(table.rearrange(self.ends, beams, reserve, margin, self._attends_pools))
        for layer in self._layers:
            if layer.stores and layer.window == table.window:
                layer.set_stores(table.count, table.size, layer.gather(sources))

    def share(self, source: int, rows: list[int]) -> None:
        """Lets these rows begin with all that row `source` has."""
        self.ends[rows] = self.ends[source]
        for table in self._tables.values():
            table.slots[rows] = table.slots[source]

    def load(self, hits: list[Path]) -> None:
        """Begins each row with its hit in a `PrefixCache`, before the first pass. Rows share common segments."""
        counts: dict[Segment, int] = {}
        for segment, count in (pair for segments in hits for pair in segments):
            counts[segment] = max(count, counts.get(segment, 0))
        starts = dict(zip(counts, np.cumsum([0, *counts.values()]).tolist(), strict=False))
        for row, segments in enumerate(hits):
            slots = [slot for segment, count in segments for slot in range(starts[segment], starts[segment] + count)]
            self.ends[row] = len(slots)
            for table in self._tables.values():
                table.widen(len(slots))
                table.slots[row, : len(slots)] = slots
        for segment, count in counts.items():
            for layer, *pair in zip(self._layers, segment.run[::2], segment.run[1::2], strict=True):
                if not layer.stores and len(pair[0]):  # a layer that reads another's entries has no heads
                    layer.make_stores(1, table.size, pair)
                for store, part in zip(layer.stores, pair, strict=False):
                    store[:, starts[segment] : starts[segment] + count] = part[:, :count]

    def take_over(self, length: int) -> None:
        """Begins the only row with the `length` columns that stock's layers hold."""
        access = self.prepare(np.array([length]), length)
        for layer in self._layers:
            layer.take_over(access.by_window[layer.window], length)

    def run(self, row: int, start: int, end: int) -> Run:
        """A copy of some of a row's tokens, for a `PrefixCache`."""
        # These copies block, since the call may end before the device is read again.
        slots = {window: index_of(table.slots[row, start:end], self.device) for window, table in self._tables.items()}
        nothing = [torch.empty(0, 0, 0, device=self.device)] * 2  # for a layer that reads another's entries
        return [part for layer in self._layers for part in layer.gather(slots[layer.window]) or nothing]

    def fork(self, prompt_of_row: list[int]) -> None:
        self._has_forked = True
        if prompt_of_row != list(range(len(self.ends))):
            self.reorder(prompt_of_row)
        for table in self._tables.values():
            has_outgrown_window = table.window and table.window < self.ends.max()
            if table.base is None or has_outgrown_window:
                self._rearrange(table)

    def filter(self, indices: list[int]) -> None:
        self.reorder(indices)
        for table in self._tables.values():
            self._rearrange(table)

    def reorder(self, parents: list[int]) -> None:
        self.pads, self.ends = self.pads[parents], self.ends[parents]
        for table in self._tables.values():
            table.select(parents)
        if state := self.state:
            index = index_of(parents, self.device)
            for layer in state:
                layer.reorder_cache(index)

    def trim(self, length: int | np.ndarray) -> None:
        """`length` may differ by row."""
        ends = np.minimum(self.ends, length - self.pads)
        for row in np.flatnonzero(ends < self.ends):
            for table in self._tables.values():
                table.slots[row, ends[row] : self.ends[row]] = PADDING
        self.ends = ends

    def _stock_entries(self, layer: PooledLayer, rows: np.ndarray, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        table = self._tables[layer.window]
        table.widen(length)
        held = min(length, table.window - 1) if table.window else length
        slots = table.last_columns(rows, length - self.pads[rows], held)
        parts = layer.gather(torch.from_numpy(np.where(slots >= 0, slots, table.trash).ravel()))
        keys, values = (part.unflatten(1, slots.shape).transpose(0, 1).contiguous() for part in parts)
        return keys, values

    def entries(self, indices: list[int], length: int) -> Entries:
        return [self._stock_entries(layer, np.array(indices), length) for layer in self._layers if layer.stores]

    def to_stock(self, length: int) -> Cache:
        for i, layer in enumerate(self.cache.layers):
            if isinstance(layer, PooledLayer):
                stock = self.cache.layers[i] = layer.stock
                if layer.stores:
                    keys, values = self._stock_entries(layer, np.arange(len(self.ends)), length)
                    stock.update(keys[:, :, :0], values[:, :, :0])  # it notes their type and device
                    stock.keys, stock.values = keys, values
                    layer.set_stores(0, 0, [])
                    if stock.is_sliding:
                        stock.cumulative_length = length
        self.count_state(length)
        return self.cache

    def count_state(self, length: int) -> None:
        """Some versions count a recurrent layer's tokens, and give that as the cache's length."""
        for layer in self.state:
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(length)
