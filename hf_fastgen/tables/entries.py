"""Checks and cleans a user's list of words or token sequences."""

import re
import reprlib
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any

import numpy as np

from hf_fastgen.tables.trie import MAX_TOKENS

MAX_ENTRIES = 4_000_000
_MAX_TOKEN_ID = 2**23
_INTEGERS = (int, np.integer)
_SURROGATE = re.compile("[\ud800-\udfff]")


def check_size(name: str, entries: Collection[Any]) -> None:
    if len(entries) > MAX_ENTRIES:
        raise ValueError(f"`{name}` has {len(entries):,} entries, but the limit is {MAX_ENTRIES:,}.")


def require_tokenizer(name: str, tokenizer: Any) -> None:
    if not hasattr(tokenizer, "convert_tokens_to_string"):
        given = "" if tokenizer is None else f" A {type(tokenizer).__name__} is none."
        raise ValueError(f"`{name}` works on text, and needs the model's tokenizer. Pass `tokenizer=`.{given}")


def plain(value: Any) -> Any:
    """An array, a tensor or a tuple as Python's own list or number."""
    return list(value) if isinstance(value, tuple) else value.tolist() if hasattr(value, "tolist") else value


def as_entries(name: str, entries: str | Collection[Any]) -> tuple[Any, ...]:
    """A bare string is one entry."""
    if isinstance(entries, str):
        return (entries,)
    check_size(name, entries)
    return tuple(entries if isinstance(entries, tuple) else plain(entries))


def cleaned(name: str, entry: str) -> str:
    """A line of a file, without the white space around it or a byte order mark."""
    if not entry.isascii() and _SURROGATE.search(entry):
        raise ValueError(f"The entry {reprlib.repr(entry)} of `{name}` is not valid text. Check its file's encoding.")
    return entry.lstrip("\ufeff").strip()


def require_each(name: str, entries: Sequence[Any], is_valid: Callable[[Any], bool], expected: str) -> None:
    """Raise an error that names the first entry that is not valid."""
    for index, entry in enumerate(entries):
        if not is_valid(entry):
            raise ValueError(
                f"Each entry of `{name}` has to be {expected}, but entry {index} is {reprlib.repr(entry)}."
            )


def flatten(name: str, sequences: Sequence[Any], container: type) -> tuple[np.ndarray, np.ndarray]:
    """All token ids in one array, and each sequence's length.

    The checks run in C over the whole list. Python looks at single entries only to name one that is at fault.
    """
    expected = f"a {container.__name__} of token ids (integers from 0 to the vocabulary's size)"

    def is_valid(entry: Any) -> bool:
        return isinstance(entry, container) and all(
            isinstance(token, _INTEGERS) and 0 <= token < _MAX_TOKEN_ID
            for token in entry  # type: ignore[attr-defined]
        )

    if not all(issubclass(kind, container) for kind in set(map(type, sequences))):
        require_each(name, sequences, is_valid, expected)
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    if lengths.sum() > MAX_TOKENS:
        raise ValueError(f"`{name}` holds {lengths.sum():,} tokens, but the limit is {MAX_TOKENS:,}.")
    tokens = list(chain.from_iterable(sequences))
    are_integers = all(issubclass(kind, _INTEGERS) for kind in set(map(type, tokens)))
    if not are_integers or min(tokens, default=0) < 0 or max(tokens, default=0) >= _MAX_TOKEN_ID:
        require_each(name, sequences, is_valid, expected)
    return np.array(tokens, np.int64), lengths
