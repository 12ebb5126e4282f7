"""The states of recurrent layers, which can be copied but not trimmed."""

import copy
from collections.abc import Callable
from typing import Any

import torch

State = list[Any]  # a cache's recurrent layers


def _combined(values: list[Any], combine: Callable[[list[torch.Tensor]], torch.Tensor]) -> Any:
    first = values[0]
    if isinstance(first, torch.Tensor):
        return combine(values) if first.dim() else first.clone()
    if isinstance(first, dict):
        return {key: _combined([value[key] for value in values], combine) for key in first}
    return first


def _state_of(states: list[State], combine: Callable[[list[torch.Tensor]], torch.Tensor]) -> State:
    layers = [copy.copy(layer) for layer in states[0]]
    for layer, versions in zip(layers, zip(*states, strict=True), strict=True):
        vars(layer).update(_combined(list(map(vars, versions)), combine))
    return layers


def row_of(state: State, row: int) -> State:
    return _state_of([state], lambda tensors: tensors[0][row : row + 1].clone())


def joined(states: list[State]) -> State:
    """Concatenates the states' rows. The result is a copy, so a model may update it in place."""
    return _state_of(states, torch.cat)


def tensors_of(state: State) -> list[torch.Tensor]:
    values = [value for layer in state for value in vars(layer).values()]
    values += [entry for value in values if isinstance(value, dict) for entry in value.values()]
    return [value for value in values if isinstance(value, torch.Tensor)]


def state_bytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(state))
