"""Attention for rows that share a pool of keys and values: a group's rows become the queries of one sequence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from hf_fastgen.utils.device import needs_contiguous_attention
from hf_fastgen.utils.rows import index_of, members_of, take


@dataclass
class GroupLayout:
    """Lays rows out as [groups, seats]. A spare seat repeats a row of its group, and its result is dropped."""

    groups: int
    seats: int
    occupants: list[int]  # [groups * seats]
    # The same on the device, and each row's seat. None where that is every row in order.
    indices: tuple[torch.Tensor, torch.Tensor] | None
    # For self-attention: [groups, seats, tokens, slots] what each query sees, and [groups, slots] their columns.
    sees: torch.Tensor | None = None
    columns: Any = None
    # The layers of one pass ask for the same mask. Holds what it was made from, so that those ids stay theirs.
    masks: dict[tuple, tuple] = field(default_factory=dict)

    @classmethod
    def of(cls, groups: list[int], device: torch.device) -> "GroupLayout":
        """`groups` are numbered from 0, with no gap."""
        members = sorted(members_of(groups), key=lambda rows: groups[rows[0]])
        seats = max(map(len, members))
        occupants = [row for rows in members for row in rows + rows[:1] * (seats - len(rows))]
        if occupants == list(range(len(groups))):
            return cls(len(members), seats, occupants, None)
        seat_of = {row: group * seats + seat for group, rows in enumerate(members) for seat, row in enumerate(rows)}
        seat_of_row = index_of([seat_of[row] for row in range(len(groups))], device)
        return cls(len(members), seats, occupants, (index_of(occupants, device), seat_of_row))

    def fold(self, by_row: torch.Tensor) -> torch.Tensor:
        return by_row if self.indices is None else take(by_row, self.indices[0])

    def unfold(self, by_seat: torch.Tensor) -> torch.Tensor:
        return by_seat if self.indices is None else take(by_seat, self.indices[1])

    def mask(self, given: Any, bias: Any, query: torch.Tensor, repeats: int) -> torch.Tensor | None:
        """[groups, 1 or heads, 1 or repeats * seats * tokens, slots]."""
        key = (id(given), id(bias), query.shape[2], query.dtype, query.device, repeats)
        if key not in self.masks:
            self.masks = {key: (self._build_mask(given, bias, query, repeats), given, bias)}
        return self.masks[key][0]

    def _build_mask(self, given: Any, bias: Any, query: torch.Tensor, repeats: int) -> torch.Tensor | None:
        if self.sees is None:  # cross-attention: all queries of a group have the same mask
            mask = given if given is None or len(given) == 1 else self.fold(given)[:: self.seats]
            mask, bias = (None if part is None else part[:, :, :1] for part in (mask, bias))
        else:  # the model's own mask holds nothing that `sees` lacks
            # A layer that reads another's entries may run the last tokens alone.
            mask = self.sees[:, :, -query.shape[2] :].flatten(1, 2)[:, None].to(query.device)
            mask = mask.repeat(1, 1, repeats, 1) if repeats > 1 and mask.shape[2] > 1 else mask
            if bias is not None:  # [1, heads, tokens, columns]
                columns = torch.from_numpy(self.columns()).to(bias.device)
                bias = bias[0][:, :, columns].permute(2, 0, 1, 3).repeat(1, 1, self.seats, 1)
        if mask is None or mask.dtype != torch.bool:
            return mask if bias is None else bias if mask is None else mask + bias
        if bias is None:  # mps's fused kernel wants a boolean mask. The others would convert it in each layer
            return mask if query.is_mps else torch.where(mask, 0.0, -torch.inf).to(query.dtype)
        return torch.where(mask, bias, torch.finfo(query.dtype).min)


class SharedKeys(torch.Tensor):
    """Keys that carry their layout. So the attention function needs no state, and all other calls pass through it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    layout_of_rows: GroupLayout

    @classmethod
    def of(cls, keys: torch.Tensor, layout: GroupLayout) -> "SharedKeys":
        shared = keys.as_subclass(cls)
        shared.layout_of_rows = layout
        return shared

    def to(self, *args: Any, **kwargs: Any) -> "SharedKeys":  # type: ignore[override]
        """A layer may read the keys of one on another device."""
        moved = super().to(*args, **kwargs)
        return self if moved is self else self.of(moved, self.layout_of_rows)


def attention(stock: Callable, module: Any, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `stock`, which is transformers' `sdpa` function."""
    if isinstance(key, SharedKeys):
        return attend(query, key, *args, **kwargs)
    return stock(module, query, key, *args, **kwargs)


def attend(
    query: torch.Tensor,  # [rows, heads, tokens, features]
    key: SharedKeys,  # [groups, key heads, slots, features]
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: torch.Tensor | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Takes and returns what transformers' `sdpa` function does. Keys are never repeated for their query heads."""
    (_, heads, tokens, features), (groups, key_heads) = query.shape, key.shape[:2]
    layout, repeats = key.layout_of_rows, heads // key_heads
    queries = layout.fold(query.transpose(1, 2)).reshape(groups, -1, key_heads, repeats, features)
    operands = [queries.permute(0, 2, 3, 1, 4).flatten(2, 3), key, value]
    if needs_contiguous_attention(query.device):
        operands = [operand.contiguous() for operand in operands]
    mask = layout.mask(attention_mask, position_bias, query, repeats)
    output = functional.scaled_dot_product_attention(*operands, mask, scale=scaling).unflatten(2, (repeats, -1))
    by_seat = output.permute(0, 3, 1, 2, 4).reshape(groups * layout.seats, tokens, heads, -1)
    return layout.unfold(by_seat).contiguous(), None
