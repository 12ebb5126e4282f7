"""Bans and biases on token sequences."""

import reprlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from transformers import NoBadWordsLogitsProcessor, SequenceBiasLogitsProcessor

from hf_fastgen.controls.processors.bias_tables import BiasTable
from hf_fastgen.controls.processors.rows import RowProcessor
from hf_fastgen.text.entries import check_size, flatten, require_each, snapshot
from hf_fastgen.utils import compat
from hf_fastgen.utils.bounded_cache import BoundedCache

TABLES: BoundedCache[BiasTable] = BoundedCache(8)


def _compiled(name: str, entries: Any, kinds: tuple[type, ...], extra: Hashable, build: Callable) -> BiasTable:
    """The cached result of `build`, by the content of `entries` and by whatever `extra` it depends on."""
    if not isinstance(entries, kinds) or not entries:
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"`{name}` has to be a non-empty {expected}, but is {reprlib.repr(entries)}.")
    check_size(name, entries)  # type: ignore[arg-type]
    content = snapshot(entries)
    return build() if content is None else TABLES.get((name, content, extra), build)


def _compile_bans(bad_words_ids: list[list[int]], eos_ids: tuple[int, ...]) -> BiasTable:
    tokens, lengths = flatten("bad_words_ids", bad_words_ids, list)
    # As in stock, a ban on EOS alone is dropped.
    singles = np.flatnonzero(lengths == 1)
    places = np.cumsum(lengths)[singles] - 1
    dropped = np.isin(tokens[places], eos_ids)
    lengths[singles[dropped]] = 0
    return BiasTable("bad_words_ids", np.delete(tokens, places[dropped]), lengths, np.full(len(lengths), -np.inf))


def _compile_biases(sequence_bias: Any) -> BiasTable:
    name = "sequence_bias"
    if isinstance(sequence_bias, dict):
        pairs = list(sequence_bias.items())
        expected = "a non-empty tuple of token ids with a float"
        require_each(name, pairs, lambda pair: pair[0] != () and isinstance(pair[1], float), expected)
        container: type = tuple
    else:
        pairs, container = sequence_bias, list
        require_each(name, pairs, _is_pair, "a list of token ids followed by a float")
    tokens, lengths = flatten(name, [pair[0] for pair in pairs], container)
    return BiasTable(name, tokens, lengths, np.array([pair[1] for pair in pairs]))


class _MalformedPair(ValueError, TypeError, IndexError):
    """Stock raises one of these three, depending on how the entry is malformed."""


def _is_pair(entry: Any) -> bool:
    if not isinstance(entry, list | tuple) or len(entry) < 2:
        raise _MalformedPair(
            f"Each entry of `sequence_bias` has to pair token ids with a float, but one is {reprlib.repr(entry)}."
        )
    return isinstance(entry[1], float)


def _matches(table: BiasTable, input_ids: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, list]:
    biases = table.on(scores.device, scores.shape[-1])
    context = input_ids if compat.BIAS_MATCHES_WHOLE_INPUT else input_ids[:, 1:]
    return biases.always.to(scores.dtype), biases.matches(context)


class FastSequenceBiasLogitsProcessor(SequenceBiasLogitsProcessor, RowProcessor):
    """`SequenceBiasLogitsProcessor` on a trie that is compiled once per list."""

    def __init__(self, sequence_bias: list | dict[tuple[int, ...], float]) -> None:
        self.sequence_bias = sequence_bias
        self._table = _compiled(
            "sequence_bias", sequence_bias, (list, dict), None, lambda: _compile_biases(sequence_bias)
        )

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        always, matches = _matches(self._table, input_ids, scores)
        if not matches:
            return scores + always
        # Biases are summed before they meet the scores, which rounds as stock does.
        total = always.repeat(len(scores), 1)
        for tokens, values in matches:
            total.scatter_add_(1, tokens, values.to(scores.dtype))
        return total.add_(scores)


class FastNoBadWordsLogitsProcessor(NoBadWordsLogitsProcessor, RowProcessor):
    """`NoBadWordsLogitsProcessor` on a trie that is compiled once per list."""

    def __init__(self, bad_words_ids: list[list[int]], eos_token_id: int | list[int] | torch.Tensor | None = None):
        self.bad_word_ids = bad_words_ids
        eos_ids = () if eos_token_id is None else tuple(torch.as_tensor(eos_token_id).reshape(-1).tolist())
        self._table = _compiled(
            "bad_words_ids", bad_words_ids, (list,), eos_ids, lambda: _compile_bans(bad_words_ids, eos_ids)
        )

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        always, matches = _matches(self._table, input_ids, scores)
        scores = scores + always
        for tokens, values in matches:
            scores.scatter_add_(1, tokens, values.to(scores.dtype))
        return scores
