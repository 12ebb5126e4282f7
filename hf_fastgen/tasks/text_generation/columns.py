"""Lets a text-generation pipeline read the collections that stock would take for one prompt."""

from collections.abc import Iterable, Mapping
from types import GeneratorType
from typing import Any

from torch.utils.data import Dataset
from transformers.pipelines.text_generation import Chat

from hf_fastgen.text.entries import plain
from hf_fastgen.utils.iterables import is_indexed


class _Column(Dataset):
    def __init__(self, entries: Any) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Any:
        entry = self._entries[index]
        return Chat(entry) if isinstance(entry, list | tuple) else entry


def as_prompts(inputs: Any) -> Any:
    """A tuple or an array as a list, a `datasets` column as a dataset, and any other iterable as a generator."""
    inputs = plain(inputs)
    if not isinstance(inputs, Iterable) or isinstance(inputs, str | bytes | list | Mapping | Dataset | GeneratorType):
        return inputs
    return _Column(inputs) if is_indexed(inputs) else (entry for entry in inputs)
