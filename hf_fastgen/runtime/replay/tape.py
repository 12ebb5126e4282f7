"""`Tape`: the ops of one decode step. It holds no weight and no activation.

Most ops have the same shapes at every step, and work on `View`s of fixed buffers. The others are eager: they make new
tensors and numbers, which are the tape's `Value`s. A guard is an eager op that checks a branch which the model took.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class GuardFailed(Exception):
    """The model would run other ops in this step than those on the tape."""

    lane = 0


@dataclass(frozen=True)
class Weight:
    """Stands for one of the model's tensors. A weak reference would make `torch.utils.swap_tensors` refuse it."""

    position: int  # in `Snapshot.tensors`


@dataclass(eq=False)
class Buffer:
    """The storage of an activation or of a weight."""

    nbytes: int
    device: torch.device
    weight: Weight | None = None
    escapes: bool = False  # an eager value may be a view of it


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, base: torch.Tensor) -> torch.Tensor:
        """Makes the tensor, with the one-dimensional `base` as its buffer."""
        base = base.view(self.dtype)
        return base.as_strided(self.size, self.stride, base.storage_offset() + self.offset)

    def of_weights(self, weights: list[torch.Tensor]) -> torch.Tensor:
        """Makes the tensor, for a view of one of the model's."""
        assert self.buffer.weight is not None
        weight = weights[self.buffer.weight.position]
        layout = self.dtype, self.size, self.stride, self.offset
        if (weight.dtype, weight.shape, weight.stride(), weight.storage_offset()) == layout:
            return weight
        typed = weight if weight.dtype == self.dtype else weight.view(self.dtype)
        return typed.as_strided(self.size, self.stride, self.offset)


@dataclass(frozen=True, eq=False)
class Value:
    index: int


@dataclass(eq=False)
class Op:
    function: Callable
    args: tuple
    kwargs: dict[str, Any]
    reads: list[Buffer | Value]
    writes: list[Buffer | Value]
    results: list[View | None] = field(default_factory=list)  # where an op of fixed shape writes its results
    value: Value | None = None  # an eager op's result
    is_eager: bool = False
    has_effect: bool = False  # it runs even if nothing reads what it writes
    writes_in_place: bool = False  # it is a cache write, whose results are views of the pools


@dataclass
class Tape:
    ops: list[Op]
    values: int  # the number of values. The length of the cache and the step's inputs come first
    result: Any  # a view or a value


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """The same arguments, with `function` applied to each leaf."""
    kind = type(tree)
    if kind is tuple or kind is torch.Size:
        return tuple([mapped(branch, function) for branch in tree])
    if kind is list:
        return [mapped(branch, function) for branch in tree]
    if kind is dict:
        return {name: mapped(branch, function) for name, branch in tree.items()}
    if kind is slice:
        return slice(*mapped((tree.start, tree.stop, tree.step), function))
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(tree, found.append)
    return found


def expect(found: Any, recorded: Any) -> None:
    if found != recorded:
        raise GuardFailed


def expect_sizes(shape: torch.Size, recorded: tuple[int | None, ...]) -> None:
    """None stands for any size."""
    if len(shape) != len(recorded) or any(old not in (None, new) for new, old in zip(shape, recorded, strict=True)):
        raise GuardFailed


def pin(buffer: torch.Tensor, tensor: torch.Tensor) -> None:
    """Hands an eager result to the ops that follow. Other strides could have led them to other kernels."""
    has_same_strides = tensor.stride() == buffer.stride() or (tensor.is_contiguous() and buffer.is_contiguous())
    if tensor.shape != buffer.shape or not has_same_strides:
        raise GuardFailed
    buffer.copy_(tensor)


def is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether all values are exactly equal, where any NaN equals any other."""
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
