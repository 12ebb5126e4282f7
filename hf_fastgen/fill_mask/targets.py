"""Turns target words into token ids, by stock's rule."""

import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from transformers.utils import logging

from hf_fastgen.tables.cache import BoundedCache
from hf_fastgen.tables.entries import check_size
from hf_fastgen.tables.token_text import fingerprint

# A child of transformers' logger, so that its verbosity setting applies as it does to stock's warning.
logger = logging.get_logger("transformers.pipelines.fill_mask.hf_fastgen")

RESOLVED: BoundedCache[np.ndarray] = BoundedCache(16)


class _NotAString(ValueError, TypeError):
    """Stock raises one or the other, depending on the value."""


def target_ids(tokenizer: Any, targets: str | Iterable[str]) -> np.ndarray:
    """The distinct ids that stand for `targets`: a vocabulary entry's own, or else its first token's."""
    if not isinstance(targets, Iterable):
        raise _NotAString(f"`targets` has to be a string or a list of strings, but is {reprlib.repr(targets)}.")
    words = (targets,) if isinstance(targets, str) else tuple(targets)
    check_size("targets", words)
    if not all(issubclass(kind, str) for kind in set(map(type, words))):
        index, word = next(entry for entry in enumerate(words) if not isinstance(entry[1], str))
        raise _NotAString(f"Each entry of `targets` has to be a string, but entry {index} is {reprlib.repr(word)}.")
    settings = tokenizer.truncation_side, getattr(tokenizer, "split_special_tokens", False)
    return RESOLVED.get((fingerprint(tokenizer), settings, words), lambda: _resolve(tokenizer, words)).copy()


def _resolve(tokenizer: Any, words: tuple[str, ...]) -> np.ndarray:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    look_up = tokenizer.get_vocab().get if backend is None else backend.token_to_id
    ids = {word: look_up(word) for word in words}
    if absent := [word for word, index in ids.items() if index is None]:
        encoded = tokenizer(absent, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        kept_piece = 0 if tokenizer.truncation_side == "right" else -1
        unknown = [tokenizer.unk_token_id]
        inexact = []
        for word, pieces in zip(absent, encoded, strict=True):
            ids[word] = pieces[kept_piece] if pieces else None
            if len(pieces) != 1 or pieces == unknown:
                inexact.append(word)
        if inexact:
            examples = ", ".join(
                f"{word!r} is " + ("dropped" if ids[word] is None else repr(tokenizer.convert_ids_to_tokens(ids[word])))
                for word in inexact[:5]
            )
            logger.warning(
                f"{len(inexact)} of the {len(ids)} targets are not single tokens of the model's vocabulary, and are "
                f"scored by one token alone: {examples}{', ...' if len(inexact) > 5 else ''}"
            )
    distinct = {index for index in ids.values() if index is not None}
    if not distinct:
        raise ValueError("At least one target must be provided when passed: no entry of `targets` gives a token.")
    return np.array(list(distinct))
