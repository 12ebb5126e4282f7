"""A call's target words, and their token ids by stock's rule."""

import reprlib
from collections.abc import Hashable, Iterable
from itertools import accumulate, chain
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.utils import logging

from hf_fastgen.text.entries import check_size, cleaned, listed
from hf_fastgen.text.token_text import fingerprint
from hf_fastgen.utils.bounded_cache import BoundedCache

# A child of transformers' logger, so that its verbosity setting applies as it does to stock's warning.
logger = logging.get_logger("transformers.pipelines.fill_mask.hf_fastgen")

_DROPPED = -1  # stands for the id of a word that gives no token
RESOLVED: BoundedCache[tuple[np.ndarray, np.ndarray]] = BoundedCache(16)


class _NotAString(ValueError, TypeError):
    """Stock raises one or the other, depending on the value."""


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _entries(targets: Any, name: str) -> tuple[Any, ...]:
    if not isinstance(targets, str) and not _is_list(targets):
        raise _NotAString(f"{name} has to be a string or a list of strings, but is {reprlib.repr(targets)}.")
    entries = (targets,) if isinstance(targets, str) else tuple(listed(name.strip("`"), targets))
    if not entries:
        raise ValueError(f"At least one target must be provided when passed, but {name} is empty.")
    return entries


def _are_strings(entries: tuple[Any, ...]) -> bool:
    return all(issubclass(kind, str) for kind in set(map(type, entries)))


class TargetLists:
    """One list of words for all texts, or one for each. `words` holds them all, in the order given."""

    def __init__(self, targets: Any) -> None:
        self.words = _entries(targets, "`targets`")
        are_strings = _are_strings(self.words)
        self.is_per_text = not are_strings and any(map(_is_list, self.words))
        lists = [self.words]
        if self.is_per_text:
            lists = [_entries(words, f"`targets[{position}]`") for position, words in enumerate(self.words)]
            self.words = tuple(chain(*lists))
        self.count = len(lists)
        self._starts = [0, *accumulate(map(len, lists))]
        check_size("targets", self.words)
        if not are_strings and not _are_strings(self.words):
            index = next(index for index, word in enumerate(self.words) if not isinstance(word, str))
            word = reprlib.repr(self.words[index])
            raise _NotAString(f"Each entry of `targets` has to be a string, but {self._entry(index)} is {word}.")

    def __getitem__(self, position: int) -> np.ndarray:
        """The indices into `words` for the text at that position."""
        index = position if self.is_per_text else 0
        return np.arange(self._starts[index], self._starts[index + 1])

    def distinct(self, position: int) -> np.ndarray:
        """The same, with only the first index of a word that is repeated."""
        first = {cleaned("targets", self.words[index]): index for index in self[position][::-1].tolist()}
        return np.array(sorted(first.values()))

    def name(self, index: int) -> str:
        return f"The target {reprlib.repr(self.words[index])} ({self._entry(index)})"

    def _entry(self, index: int) -> str:
        position = int(np.searchsorted(self._starts, index, "right")) - 1
        entry = f"entry {index - self._starts[position]}"
        return f"{entry} for the text at position {position}" if self.is_per_text else entry

    def require_texts(self, count: int) -> None:
        if self.is_per_text and count != self.count:
            raise ValueError(f"`targets` needs a list for each text, but has {self.count} for {count} texts.")


def tokenizer_key(tokenizer: PreTrainedTokenizerBase) -> Hashable:
    return fingerprint(tokenizer), tokenizer.truncation_side, getattr(tokenizer, "split_special_tokens", False)


def target_ids(tokenizer: PreTrainedTokenizerBase, targets: str | Iterable[str]) -> np.ndarray:
    """The distinct ids that stand for `targets`: a vocabulary entry's own, or else its first token's."""
    _, distinct = _resolved(tokenizer, TargetLists(targets).words)
    if not len(distinct):
        raise ValueError("At least one target must be provided when passed: no entry of `targets` gives a token.")
    return distinct.copy()


def first_tokens(tokenizer: PreTrainedTokenizerBase, lists: TargetLists) -> np.ndarray:
    """An id for each of `lists.words`, by the rule of `target_ids`. A word that is dropped or unknown raises."""
    ids, _ = _resolved(tokenizer, lists.words)
    for index in np.flatnonzero((ids == _DROPPED) | (ids == tokenizer.unk_token_id)).tolist():
        fault = "empty" if ids[index] == _DROPPED else "unknown to the tokenizer"
        raise ValueError(f"{lists.name(index)} is {fault}.")
    return ids


def _resolved(tokenizer: PreTrainedTokenizerBase, words: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    return RESOLVED.get((tokenizer_key(tokenizer), words), lambda: _resolve(tokenizer, words))


def _resolve(tokenizer: PreTrainedTokenizerBase, words: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each word's id, and the distinct ones."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    look_up = tokenizer.get_vocab().get if backend is None else backend.token_to_id
    ids = {word: look_up(word) for word in words}
    if absent := [word for word, index in ids.items() if index is None]:
        encoded = tokenizer(absent, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        kept_piece = 0 if tokenizer.truncation_side == "right" else -1
        unknown = [tokenizer.unk_token_id]
        inexact = []
        for word, pieces in zip(absent, encoded, strict=True):
            ids[word] = pieces[kept_piece] if pieces else _DROPPED
            if len(pieces) != 1 or pieces == unknown:
                inexact.append(word)
        if inexact:
            examples = ", ".join(f"{word!r} is {_shown(tokenizer, ids[word])}" for word in inexact[:5])
            logger.warning(
                f"{len(inexact)} of the {len(ids)} targets are not single tokens of the model's vocabulary, and are "
                f"scored by one token alone: {examples}{', ...' if len(inexact) > 5 else '.'} "
                "Pass `whole_targets=True` to score them in full."
            )
    distinct = {index for index in ids.values() if index != _DROPPED}
    return np.array([ids[word] for word in words]), np.array(list(distinct))


def _shown(tokenizer: PreTrainedTokenizerBase, token: int) -> str:
    return "dropped" if token == _DROPPED else repr(tokenizer.convert_ids_to_tokens(token))
