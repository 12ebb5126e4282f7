"""Runs a model's inner code with some of its modules replaced. Other threads may be using it, so it is not changed."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

Replace = Callable[[Any], torch.nn.Module]


def replaced(module: Any, replacements: Mapping[str, Replace]) -> Any:
    """A shallow copy with a stand-in for the module at each path that exists. In a path, -1 is a list's last entry."""
    if "" in replacements:
        return replacements[""](module)
    view = object.__new__(type(module))
    vars(view).update(vars(module), _modules=dict(module._modules))
    by_child: dict[str, dict[str, Replace]] = {}
    for path, replace in replacements.items():
        child, _, rest = path.partition(".")
        if child == "-1":
            child = str(len(module._modules) - 1)
        by_child.setdefault(child, {})[rest] = replace
    for child, inner in by_child.items():
        if module._modules.get(child) is not None:
            view._modules[child] = replaced(module._modules[child], inner)
    return view


class AtPlaces(torch.nn.Module):
    """Runs a linear layer only at `places`, which index the flattened batch. Its other outputs are 0."""

    def __init__(self, layer: torch.nn.Module, shape: torch.Size, places: torch.Tensor) -> None:
        super().__init__()
        self.layer, self._shape, self._places = layer, shape, places

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        if states.shape[:-1] != self._shape:  # the model has padded the batch, or cut it into chunks
            return self.layer(states)
        found = self.layer(states.flatten(0, 1)[self._places])
        whole = found.new_zeros(self._shape.numel(), found.shape[1]).index_put_((self._places,), found)
        return whole.unflatten(0, self._shape)


class SomeOutputs(torch.nn.Module):
    """Computes only some of a linear layer's output features."""

    def __init__(self, layer: torch.nn.Linear, outputs: torch.Tensor) -> None:
        super().__init__()
        self.layer, self._outputs = layer, outputs.to(layer.weight.device)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        return torch.nn.functional.linear(states, weight[self._outputs], None if bias is None else bias[self._outputs])


class _Output(tuple):
    """Reads like any base model's output that holds only the last hidden state."""

    def __getattr__(self, name: str) -> torch.Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class Computed(torch.nn.Module):
    """Stands in for a base model whose output is already computed."""

    def __init__(self, base: torch.nn.Module, states: torch.Tensor) -> None:
        super().__init__()
        self._modules = base._modules  # a head may use the embeddings
        self._output = _Output([states])

    def forward(self, *args: Any, **kwargs: Any) -> _Output:
        return self._output
