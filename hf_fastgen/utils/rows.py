"""Index arithmetic on the rows of a batch."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from transformers.utils import ModelOutput

from hf_fastgen.utils.device import is_host

_SAME_FOR_ALL_ROWS = ("cache_position",)


def index_of(rows: list[int] | np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.tensor(rows, dtype=torch.long).to(device)


def take(value: Any, index: torch.Tensor) -> Any:
    """Those rows of a tensor, or of the tensors in model kwargs or encoder outputs."""
    if isinstance(value, torch.Tensor):
        return value.index_select(0, index.to(value.device))
    if isinstance(value, ModelOutput):
        return type(value)(**take(dict(value), index))
    if isinstance(value, dict):
        return {name: _take_input(name, entry, index) for name, entry in value.items()}
    return value


def _has_axes_first(name: str, value: Any) -> bool:
    """Some models have several axes of positions: [axes, rows, length]."""
    return name == "position_ids" and value is not None and value.dim() == 3


def _take_input(name: str, value: Any, index: torch.Tensor) -> Any:
    if _has_axes_first(name, value):
        return value.index_select(1, index.to(value.device))
    return value if name in _SAME_FOR_ALL_ROWS else take(value, index)


def is_empty(value: Any) -> bool:
    """Whether a model's keyword holds nothing."""
    return value is None or (type(value) is dict and all(entry is None for entry in value.values()))


def tensors_in(model_kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors that `take` selects from, each with its rows first."""
    flat = {
        name: value.movedim(0, 2) if _has_axes_first(name, value) else value for name, value in model_kwargs.items()
    }
    if isinstance(flat.get("encoder_outputs"), dict):
        flat.update(flat["encoder_outputs"])
    return {k: v for k, v in flat.items() if isinstance(v, torch.Tensor) and k not in _SAME_FOR_ALL_ROWS}


def spread(values: torch.Tensor, rows: torch.Tensor, batch_size: int) -> torch.Tensor:
    """The whole batch, given the `values` of its `rows` in order. The other rows are 0."""
    if len(rows) == batch_size:
        return values
    return values.new_zeros(batch_size, *values.shape[1:]).index_put_((rows,), values)


def groups_of(tensors: list[torch.Tensor], repeats: int) -> list[int]:
    """For each row, the number of its group of rows that are equal in every tensor, counted by first appearance.

    Each run of `repeats` rows is known to be equal.
    """
    inputs = [tensor[::repeats] for tensor in tensors if tensor.numel()]
    count = len(tensors[0]) // repeats
    groups = list(range(count))
    if count > 1 and inputs:
        # Of embeddings, one feature per position tells nearly all rows apart. The rest is compared below.
        keys = [(tensor.flatten(2)[:, :, 0] if tensor.dim() > 2 else tensor).tolist() for tensor in inputs]
        first_of: dict[tuple, int] = {}
        firsts = [first_of.setdefault(tuple(map(tuple, key)), row) for row, key in enumerate(zip(*keys, strict=True))]
        if len(first_of) < count:
            index = index_of(firsts, inputs[0].device)
            if all(torch.equal(tensor, take(tensor, index)) for tensor in inputs):
                groups = renumbered(firsts)
    return [group for group in groups for _ in range(repeats)]


def renumbered(groups: Sequence[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(group, len(numbers)) for group in groups]


def members_of(groups: list[int]) -> list[list[int]]:
    members: dict[int, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    return list(members.values())


def worth_keeping(is_live: list[bool], device: torch.device) -> list[int] | None:
    """The places to keep in a batch, or None while too few have ended to pay for copying the cache."""
    size, live = len(is_live), sum(is_live)
    # An accelerator gets few sizes, so that kernels and graphs made for a shape are used again.
    kept = live if is_host(device) else 1 << (live - 1).bit_length()
    if 8 * (size - kept) < size:
        return None
    return sorted(sorted(range(size), key=lambda place: not is_live[place])[:kept])
