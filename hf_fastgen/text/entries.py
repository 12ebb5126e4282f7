"""Checks and cleans a user's list of words or token sequences."""

import marshal
import re
import reprlib
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_fastgen.text.trie import MAX_TOKENS

MAX_ENTRIES = 4_000_000
_MAX_TOKEN_ID = 2**23
_INTEGERS = (int, np.integer)
# What copying from a page leaves behind. The joiners are not here, because they change how a word is written.
INVISIBLE = "\u00ad\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\u2066\u2067\u2068\u2069\ufeff"
_MARGINS = re.compile(f"^[\\s{INVISIBLE}]+|[\\s{INVISIBLE}]+$")
_SURROGATE = re.compile("[\ud800-\udfff]")


def check_size(name: str, entries: Collection[Any]) -> None:
    if len(entries) > MAX_ENTRIES:
        raise ValueError(f"`{name}` has {len(entries):,} entries, but the limit is {MAX_ENTRIES:,}.")


def can_spell(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether it can say what a single token reads as. The tokenizers of mistral-common cannot."""
    method = getattr(tokenizer, "convert_tokens_to_string", None)
    is_missing = method is None or getattr(method, "__func__", None) is PreTrainedTokenizerBase.convert_tokens_to_string
    return not is_missing


def require_tokenizer(tokenizer: PreTrainedTokenizerBase, user: str = "An option or output") -> None:
    if can_spell(tokenizer):
        return
    if hasattr(tokenizer, "convert_ids_to_tokens"):
        raise ValueError(
            f"{user} works on text, but a {type(tokenizer).__name__} cannot give the text of single tokens. "
            "Pass `tokenizer=PreTrainedTokenizerFast.from_pretrained(...)`, which reads the model's tokenizer.json."
        )
    given = "" if tokenizer is None else f" A {type(tokenizer).__name__} is none."
    raise ValueError(f"{user} works on text, and needs the model's tokenizer. Pass `tokenizer=`.{given}")


def plain(value: Any) -> Any:
    """An array, a tensor or a tuple as Python's own list or number."""
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def listed(name: str, entries: Any) -> Any:
    """Like `plain`, but a table gives its only column. Iterating over a DataFrame would give the columns' names."""
    columns = getattr(entries, "column_names", None) or getattr(entries, "columns", None)
    if columns is not None and hasattr(entries, "shape") and len(entries.shape) == 2:
        if len(columns) != 1:
            raise ValueError(
                f"`{name}` is a table with the {len(columns)} columns {reprlib.repr(list(columns))}. Pass one of them."
            )
        entries = entries[columns[0]]
    return entries.to_pylist() if hasattr(entries, "to_pylist") else plain(entries)


def as_entries(name: str, entries: str | Collection[Any]) -> tuple[Any, ...]:
    """The entries as a tuple. A bare string has an entry on each line, unless it is all white space."""
    if isinstance(entries, str):
        entries = [line for line in entries.splitlines() if line.strip()] or [entries]
    check_size(name, entries)
    return tuple(entries if isinstance(entries, tuple) else listed(name, entries))


def snapshot(entries: Any) -> bytes | None:
    """A cache key for nested lists that tells 1 from 1.0 and a list from a tuple. None if a type is not built in."""
    try:
        return marshal.dumps(entries, 2)  # the quickest exact way. It is never read back
    except ValueError:
        return None


def cleaned(name: str, entry: str) -> str:
    """A line of a file, without the white space and invisible characters around it."""
    if entry.isascii():
        return entry.strip()
    if _SURROGATE.search(entry):
        raise ValueError(f"The entry {reprlib.repr(entry)} of `{name}` is not valid text. Check its file's encoding.")
    return _MARGINS.sub("", entry) or entry.lstrip("\ufeff").strip()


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
