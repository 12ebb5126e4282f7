"""`SlotTable`: where each row's tokens are kept. It lives on the host, so it costs an accelerator no launch."""

import numpy as np

PADDING, FORGOTTEN = -1, -2  # in place of a slot: a column of padding, and one that has left the sliding window
_ROUND_SIZE = 256
ROWS_PER_READ = 24  # so many rows attending over a slot cost as much as holding it and reading it once


class SlotTable:
    """Storage is `count` pools of `size` slots. Each row belongs to one pool, and rows share the slots that they can.

    The layers that have one `window`, or none, use one table.
    """

    def __init__(self, window: int | None, rows: int, size: int, has_own_pools: bool, has_any_size: bool) -> None:
        self.window, self._has_any_size = window, has_any_size
        self.size = self._rounded(size)
        self.slots = np.full((rows, 0), PADDING)  # [rows, columns], counted through all pools
        self.pools = np.arange(rows) * has_own_pools  # each row's pool
        self.count = rows if has_own_pools else 1
        # The slot of each row's column 0, as long as row i has pool i to itself and fills it in order.
        self.base: np.ndarray | None = self.pools * self.size if has_own_pools else None

    @property
    def trash(self) -> int:
        """One more slot, which takes what is written for padding."""
        return self.count * self.size

    def _rounded(self, size: int) -> int:
        """An accelerator's attention keeps a plan for each shape and stride, so its pools come in few sizes."""
        step = 1 if self._has_any_size else max(_ROUND_SIZE, 2 ** int(size).bit_length() // 8)
        return -(-size // step) * step

    def select(self, index: list[int]) -> None:
        self.slots, self.pools, self.base = self.slots[index], self.pools[index], None

    def widen(self, columns: int) -> None:
        if columns > self.slots.shape[1]:
            extra = columns + columns // 8 + 32 - self.slots.shape[1]
            self.slots = np.pad(self.slots, ((0, 0), (0, extra)), constant_values=PADDING)

    def allocate(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
        """A slot for each of these tokens, or None if a pool is full. A slot that no row has any more is free."""
        pools = self.pools[rows]
        if self.base is not None:
            slots = self.base[rows] + columns
            if (slots >= (pools + 1) * self.size).any():
                return None
        else:
            is_unused = np.ones(self.trash + 2, bool)  # `PADDING` and `FORGOTTEN` index the last two
            is_unused[self.slots] = False
            is_free = is_unused[:-2].reshape(self.count, self.size)
            needed = np.bincount(pools, minlength=self.count)[:, None]
            chosen = np.flatnonzero(is_free & (is_free.cumsum(1) <= needed))
            if len(chosen) < len(rows):
                return None
            slots = np.empty_like(chosen)
            slots[pools.argsort(kind="stable")] = chosen
        self.slots[rows, columns] = slots
        return slots

    def last_columns(self, rows: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
        """The slots [rows, count] of the columns before `ends`, padded at the left as in stock."""
        columns = ends[:, None] + np.arange(-count, 0)
        return np.where(columns >= 0, self.slots[rows[:, None], columns.clip(0)], PADDING)

    def common_edge(self, rows: np.ndarray, ends: np.ndarray) -> int | None:
        """The slot at which each row ends in a pool of its own, if that is the same for all."""
        if self.base is None or len(rows) < self.count:
            return None
        edges = self.base + ends - self.pools * self.size
        return int(edges[0]) if (edges == edges[0]).all() else None

    def rearrange(self, ends: np.ndarray, beams: int, reserve: int, margin: int, attends_pools: bool) -> np.ndarray:
        """Lays the rows out anew, with room for `reserve` more tokens each. Returns the old slot of each new one.

        A window keeps `margin` tokens more than the next pass needs.
        """
        old, trash, held = self.slots, self.trash, int(ends.max())
        columns = np.arange(old.shape[1])
        if self.window is not None:
            held = min(held, self.window - 1 + margin)
            old = np.where((old >= 0) & (columns < (ends - held)[:, None]), FORGOTTEN, old)
        is_held = old >= 0
        pools = _best_pools(old, held, beams, reserve, attends_pools)
        if pools is None:
            self.pools, self.count = np.arange(len(old)), len(old)
            self.size = self._rounded(held + reserve)
            self.base = self.pools * self.size + held - ends
            new = (self.base[:, None] + columns)[is_held]
        else:
            # A pool gets one copy of each old slot that any of its rows has.
            distinct, inverse = np.unique((pools[:, None] * trash + old)[is_held], return_inverse=True)
            owners = distinct // trash
            ranks = np.arange(len(distinct)) - np.searchsorted(owners, owners)
            pool_rows = np.bincount(pools)
            room = max(pool_rows.max() * reserve // min(beams, 2), pool_rows.max())  # beams give most slots back
            self.pools, self.count, self.base = pools, len(pool_rows), None
            self.size = self._rounded(int(ranks.max() + 1 + room))
            new = (owners * self.size + ranks)[inverse]
        sources = np.full(self.trash + 1, trash)
        sources[new] = old[is_held]
        self.slots = old.copy()
        self.slots[is_held] = new
        return sources


def _best_pools(slots: np.ndarray, held: int, beams: int, reserve: int, attends_pools: bool) -> np.ndarray | None:
    """Each row's pool, or None for a pool each. A row attends over its whole pool, so a large batch has several."""
    rows = len(slots)
    if rows == 1:
        return None
    lengths, natural = (slots >= 0).sum(1), np.arange(rows)
    # Sorting brings together the rows that share a prefix. The beams of an input stay together.
    first_beams = sorted(range(0, rows, beams), key=lambda row: slots[row].tobytes())
    by_prefix = (np.array(first_beams)[:, None] + np.arange(beams)).ravel()
    divisors = [count for count in range(2, min(rows, 64)) if rows % count == 0]
    counts = sorted({rows, *divisors, *(beams << shift for shift in range(8))}) if attends_pools else [rows]
    choices = [count for count in counts if 1 < count <= rows and count % beams == 0]  # for the rows of a pool

    # Beams always share. Other rows have to save a fifth of what a pool for each would cost.
    least = np.inf if beams > 1 else rows * (held + reserve) * (1 + attends_pools / ROWS_PER_READ) * 0.8
    best = None
    for order in natural, by_prefix:
        ordered = slots[order]
        shared = ((ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)).sum(1)  # with the row before
        unshared = lengths[order] - np.append(0, shared)
        for pool_rows in choices:
            firsts = natural[::pool_rows]
            used = np.add.reduceat(unshared, firsts) - unshared[firsts] + lengths[order[firsts]]
            size = used.max() + pool_rows * reserve
            cost = len(firsts) * size * (1 + attends_pools * pool_rows / ROWS_PER_READ)
            if order is not natural or rows % pool_rows:  # queries and results have to be moved
                cost *= 1.2
            if cost < least:
                best, least = np.empty_like(natural), cost
                best[order] = natural // pool_rows
    return best
