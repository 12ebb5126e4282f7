"""Reads a pipeline's inputs, whatever holds them."""

from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any, TypeVar

from torch.utils.data import IterableDataset
from transformers.utils import logging

T = TypeVar("T")
_LONG_LIST = 100


def windows(texts: Iterator[T], size: int) -> Iterator[list[T]]:
    """Lists of up to `size` texts."""
    while window := list(islice(texts, size)):
        yield window


def is_indexed(inputs: Any) -> bool:
    can_index = hasattr(inputs, "__getitem__") and not isinstance(inputs, Mapping | IterableDataset)
    return can_index and isinstance(inputs, Sized)


def entries_of(inputs: Any) -> Iterator[Any]:
    """Reads by index where it can: a dataset need not end an iteration, and may fail on one entry alone."""
    return map(inputs.__getitem__, range(len(inputs))) if is_indexed(inputs) else iter(inputs)


def progress_bar(inputs: Any, description: str, unit: str) -> Any:
    if isinstance(inputs, list) and len(inputs) >= _LONG_LIST:
        return logging.tqdm(total=len(inputs), desc=description, unit=unit, leave=False, disable=None)
    return logging.EmptyTqdm()
