"""Attention for rows that share a pool of keys and values: a pool's rows become the queries of one sequence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from hf_fastgen.utils.device import needs_contiguous_attention
from hf_fastgen.utils.rows import index_of, members_of, take


class _CachedMask(NamedTuple):
    key: tuple
    mask: torch.Tensor | None
    sources: tuple  # the key has their ids, which must not pass to other objects


@dataclass
class PoolLayout:
    """Lays rows out as lines [pools, pool_rows]. A spare line repeats a row of its pool, and its result is dropped."""

    pools: int
    pool_rows: int
    row_order: list[int]  # each line's row
    # Indices on the device, or None if the lines are just the rows in order.
    row_of_line: torch.Tensor | None = None
    line_of_row: torch.Tensor | None = None
    # These two are for self-attention.
    sees: torch.Tensor | None = None  # [pools, pool_rows, tokens, slots] whether a query attends to a slot
    columns: Any = None  # a function that gives each slot's column [pools, slots] in stock's layout
    _last_mask: _CachedMask | None = field(default=None, init=False)  # the layers of a pass ask for the same one

    @classmethod
    def of(cls, pools: list[int], device: torch.device) -> "PoolLayout":
        """`pools` has each row's pool. They are numbered from 0, with no gap."""
        members = sorted(members_of(pools), key=lambda rows: pools[rows[0]])
        pool_rows = max(map(len, members))
        row_order = [row for rows in members for row in rows + rows[:1] * (pool_rows - len(rows))]
        if row_order == list(range(len(pools))):
            return cls(len(members), pool_rows, row_order)
        line_of = {row: pool * pool_rows + line for pool, rows in enumerate(members) for line, row in enumerate(rows)}
        line_of_row = index_of([line_of[row] for row in range(len(pools))], device)
        return cls(len(members), pool_rows, row_order, index_of(row_order, device), line_of_row)

    def to_pools(self, by_row: torch.Tensor) -> torch.Tensor:
        return by_row if self.row_of_line is None else take(by_row, self.row_of_line)

    def to_rows(self, by_pool: torch.Tensor) -> torch.Tensor:
        return by_pool if self.line_of_row is None else take(by_pool, self.line_of_row)

    def mask(self, given: Any, bias: Any, query: torch.Tensor, repeats: int) -> torch.Tensor | None:
        """The mask [pools, 1 or heads, 1 or repeats * pool_rows * tokens, slots], from the model's mask and bias."""
        key = (id(given), id(bias), query.shape[2], query.dtype, query.device, repeats)
        if self._last_mask is None or self._last_mask.key != key:
            self._last_mask = _CachedMask(key, self._build_mask(given, bias, query, repeats), (given, bias))
        return self._last_mask.mask

    def _build_mask(self, given: Any, bias: Any, query: torch.Tensor, repeats: int) -> torch.Tensor | None:
        if self.sees is None:  # cross-attention: all queries of a pool have the same mask
            mask = given if given is None or len(given) == 1 else self.to_pools(given)[:: self.pool_rows]
            mask, bias = (None if part is None else part[:, :, :1] for part in (mask, bias))
        else:  # the model's own mask holds nothing that `sees` lacks
            # A layer that reads another's entries may run the last tokens alone.
            mask = self.sees[:, :, -query.shape[2] :].flatten(1, 2)[:, None].to(query.device)
            if repeats > 1 and mask.shape[2] > 1:
                mask = mask.repeat(1, 1, repeats, 1)
            if bias is not None:  # [1, heads, tokens, columns]
                columns = torch.from_numpy(self.columns()).to(bias.device)
                bias = bias[0][:, :, columns].permute(2, 0, 1, 3).repeat(1, 1, self.pool_rows, 1)
        mask = with_bias(mask, bias, query.dtype)
        # mps's fused kernel wants a boolean mask. The others would convert it in each layer.
        if mask is None or mask.dtype != torch.bool or query.is_mps:
            return mask
        return torch.where(mask, 0.0, -torch.inf).to(query.dtype)


def with_bias(mask: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor | None:
    """One mask that also adds a position bias to the scores."""
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, torch.finfo(dtype).min) if mask.dtype == torch.bool else mask + bias


def padding_of(padding: torch.Tensor | None, layout: PoolLayout | None, slots: int) -> torch.Tensor | None:
    """The mask of one call among joined ones. A layout hides the padding by itself."""
    return None if padding is None or layout is not None else padding[..., -slots:]


class SharedKeys(torch.Tensor):
    """Keys that carry their layout. So the attention function needs no state, and all other calls pass through it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    pool_layout: Any

    @classmethod
    def of(cls, keys: torch.Tensor, layout: Any) -> "SharedKeys":
        shared = keys.as_subclass(cls)
        shared.pool_layout = layout
        return shared

    def to(self, *args: Any, **kwargs: Any) -> "SharedKeys":  # type: ignore[override]
        """A layer may read the keys of one on another device."""
        moved = super().to(*args, **kwargs)
        return self if moved is self else self.of(moved, self.pool_layout)


class JoinedKeys(SharedKeys):
    """Stands for the keys of several calls. Its `pool_layout` lists each call's rows, keys, values and mask."""


def attention(stock: Callable, module: Any, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Attends with torch's kernels. `stock` is transformers' `sdpa` function."""
    if isinstance(key, JoinedKeys):
        return _attend_each(stock, module, query, key, *args, **kwargs)
    if isinstance(key, SharedKeys):
        return attend(query, key, *args, **kwargs)
    return stock(module, query, key, *args, **kwargs)


def _attend_each(
    stock: Callable,
    module: Any,
    query: torch.Tensor,
    key: JoinedKeys,
    value: torch.Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Attends call by call, with one token a row. The model's own mask knows nothing of the calls' lengths."""
    outputs, device = [], query.device
    for rows, keys, values, padding in key.pool_layout:
        mask = padding_of(padding, getattr(keys, "pool_layout", None), keys.shape[2])
        mask = None if mask is None else mask.to(device)
        output, _ = attention(stock, module, query[rows], keys.to(device), values.to(device), mask, *args, **kwargs)
        outputs.append(output)
    return torch.cat(outputs), None


def attend(
    query: torch.Tensor,  # [rows, heads, tokens, features]
    key: SharedKeys,  # [pools, key heads, slots, features]
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: torch.Tensor | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Takes and returns what transformers' `sdpa` function does. Keys are never repeated for their query heads."""
    _, heads, tokens, features = query.shape
    pools, key_heads = key.shape[:2]
    layout, repeats = key.pool_layout, heads // key_heads
    queries = layout.to_pools(query.transpose(1, 2)).reshape(pools, -1, key_heads, repeats, features)
    queries = queries.permute(0, 2, 3, 1, 4).flatten(2, 3)
    if needs_contiguous_attention(query.device):  # as the cache gives its keys and values there
        queries = queries.contiguous()
    mask = layout.mask(attention_mask, position_bias, query, repeats)
    output = functional.scaled_dot_product_attention(queries, key, value, mask, scale=scaling)
    by_pool = output.unflatten(2, (repeats, -1)).permute(0, 3, 1, 2, 4)
    by_line = by_pool.reshape(pools * layout.pool_rows, tokens, heads, -1)
    return layout.to_rows(by_line).contiguous(), None
