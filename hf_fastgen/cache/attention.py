"""Attention for rows that share keys and values: a group's rows become the queries of one sequence."""

from dataclasses import dataclass, field
from typing import Any

import torch

from hf_fastgen.utils.rows import index_of, members_of, take

# Shared keys carry their `GroupLayout` in this attribute. So the attention function needs no state, and all other calls
# in the process pass through it untouched.
LAYOUT = "_hf_fastgen_seating"


@dataclass
class GroupLayout:
    """Lays rows out as [groups, seats]. A spare seat repeats a row of its group, and its result is dropped."""

    groups: int
    seats: int
    group_of_row: torch.Tensor  # [rows]
    occupants: torch.Tensor | None  # [groups * seats], or None where that is every row in order
    seat_of_row: torch.Tensor | None  # [rows]
    # For self-attention: [rows, slots] what each row attends to, and [groups, slots] each slot's position in the text.
    attended: torch.Tensor | None = None
    positions: torch.Tensor | None = None
    # The layers of one step ask for the same mask. Holds what it was made from, so that those ids stay theirs.
    masks: dict[tuple, tuple] = field(default_factory=dict)

    @classmethod
    def of(cls, groups: list[int], device: torch.device) -> "GroupLayout":
        members = members_of(groups)
        seats = max(map(len, members))
        occupants = [row for rows in members for row in rows + rows[:1] * (seats - len(rows))]
        if occupants == list(range(len(groups))):
            return cls(len(members), seats, index_of(groups, device), None, None)
        seat_of = {row: group * seats + seat for group, rows in enumerate(members) for seat, row in enumerate(rows)}
        indices = groups, occupants, [seat_of[row] for row in range(len(groups))]
        return cls(len(members), seats, *(index_of(index, device) for index in indices))  # type: ignore[arg-type]

    def fold(self, by_row: torch.Tensor) -> torch.Tensor:
        seated = by_row if self.occupants is None else take(by_row, self.occupants)
        return seated.unflatten(0, (self.groups, self.seats))

    def unfold(self, by_seat: torch.Tensor) -> torch.Tensor:
        seated = by_seat.flatten(0, 1)
        return seated if self.seat_of_row is None else take(seated, self.seat_of_row)

    def mask(self, given: Any, bias: Any, query: torch.Tensor, repeats: int) -> torch.Tensor | None:
        """What to add to the scores: [groups, 1 or heads, 1 or repeats * seats, slots]."""
        key = (id(given), id(bias), query.dtype, query.device, repeats)
        if key not in self.masks:
            self.masks = {key: (self._build_mask(given, bias, query, repeats), given, bias)}
        return self.masks[key][0]

    def _build_mask(self, given: Any, bias: Any, query: torch.Tensor, repeats: int) -> torch.Tensor | None:
        if self.attended is None or self.positions is None:  # cross-attention: a group's rows have the same mask
            mask = given if given is None or len(given) == 1 else self.fold(given)[:, 0]
        else:  # the model's own mask holds only padding, which `attended` has too
            mask = self.fold(self.attended).to(query.device).repeat(1, repeats, 1)[:, None]
            if bias is not None:
                bias = bias[0, :, 0][:, self.positions.to(bias.device)].transpose(0, 1)[:, :, None]
        if bias is None or mask is None:
            return mask if bias is None else bias
        return torch.where(mask, bias, torch.finfo(query.dtype).min) if mask.dtype == torch.bool else mask + bias


def attend(
    layout: GroupLayout,
    query: torch.Tensor,  # [rows, heads, 1, features]
    key: torch.Tensor,  # [groups, key heads, slots, features]
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: torch.Tensor | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Takes and returns what transformers' `sdpa` function does."""
    key_heads = key.shape[1]
    repeats = query.shape[1] // key_heads
    # Query heads that share a key head join the seats, so keys are never repeated.
    queries = layout.fold(query[:, :, 0]).transpose(1, 2).reshape(layout.groups, key_heads, repeats * layout.seats, -1)
    mask = layout.mask(attention_mask, position_bias, query, repeats)
    output = torch.nn.functional.scaled_dot_product_attention(queries, key, value, mask, scale=scaling)
    by_seat = output.unflatten(2, (repeats, layout.seats)).permute(0, 3, 1, 2, 4).flatten(2, 3)
    return layout.unfold(by_seat)[:, None].contiguous(), None
