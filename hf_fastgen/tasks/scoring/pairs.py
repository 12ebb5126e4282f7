"""Turns texts, token ids and chats into checked pairs of token ids."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.tasks.scoring.tokens import PairEncoder
from hf_fastgen.utils.failures import name_in
from hf_fastgen.utils.iterables import entries_of

_POSITIONS_SHOWN = 10


@dataclass(frozen=True, eq=False)
class Pair:
    context: np.ndarray
    continuation: np.ndarray
    index: int  # in the caller's lists

    def fed(self) -> np.ndarray:
        """To a causal model. Nothing is predicted from the last token."""
        return np.concatenate([self.context, self.continuation[:-1]])


def read_pairs(model: Any, contexts: Any, continuations: Any, tokenizer: Any) -> list[Pair]:
    """Every pair is checked before any is scored, so an error loses no work."""
    contexts, continuations = _listed(contexts, "contexts"), _listed(continuations, "continuations")
    if len(contexts) != len(continuations):
        raise ValueError(
            f"`contexts` has {len(contexts)} entries and `continuations` has {len(continuations)}. "
            "Repeat a context for each of its continuations."
        )
    encoder, limits = PairEncoder(model, tokenizer), _Limits(model)
    pairs, errors = [], {}
    for index, given in enumerate(zip(contexts, continuations, strict=True)):
        try:
            pairs.append(limits.checked(Pair(*encoder.ids_of(*given), index)))
        except Exception as error:  # a tokenizer or a chat template may raise any kind
            errors[index] = error
    if errors:
        first, *others = errors
        shown = ", ".join(map(str, others[:_POSITIONS_SHOWN])) + ", ..." * (len(others) > _POSITIONS_SHOWN)
        raise name_in(errors[first], "pair", first, f" (and {len(others)} more, at {shown})" if others else "")
    return pairs


def _listed(entries: Any, name: str) -> list:
    if isinstance(entries, str | bytes | Mapping) or not isinstance(entries, Iterable):
        raise TypeError(f"`{name}` has to be a list with an entry for each pair, but is {reprlib.repr(entries)}.")
    return entries.tolist() if hasattr(entries, "tolist") else list(entries_of(entries))


class _Limits:
    """Beyond these, a model fails without naming the pair, and on a GPU takes the process with it."""

    def __init__(self, model: Any) -> None:
        self._is_seq2seq = model.config.is_encoder_decoder
        facts = ModelFacts(model)
        self._decoder_positions, self._encoder_positions = facts.positions, facts.encoder_positions
        self._inputs = getattr(model.get_input_embeddings(), "num_embeddings", np.inf)
        self._outputs = getattr(model.get_output_embeddings(), "out_features", self._inputs)

    def checked(self, pair: Pair) -> Pair:
        before, after = len(pair.context), len(pair.continuation)
        if not after:
            raise ValueError("its continuation has no tokens: it is empty, or the tokenizer drops it.")
        _check_ids("context", pair.context, self._inputs)
        _check_ids("continuation", pair.continuation, self._outputs)
        if self._is_seq2seq:
            _check_length("its context has", before, self._encoder_positions)
            _check_length("its continuation has", after, self._decoder_positions)
        else:
            _check_length("it has", before + after, self._decoder_positions + 1)
        return pair


def _check_ids(name: str, ids: np.ndarray, count: float) -> None:
    if len(outside := ids[(ids < 0) | (ids >= count)]):
        raise ValueError(f"its {name} has the token id {outside[0]}, but the model has {count} tokens.")


def _check_length(subject: str, length: int, limit: float) -> None:
    if length > limit:
        raise ValueError(f"{subject} {length} tokens, but the model can score at most {limit:.0f}. Shorten it.")
