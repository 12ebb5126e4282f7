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

    def input_ids(self) -> np.ndarray:
        """What a causal model is fed. The last token is left out, since nothing is predicted from it."""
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
        shown = ", ".join(map(str, others[:_POSITIONS_SHOWN])) + (", ..." if len(others) > _POSITIONS_SHOWN else "")
        raise name_in(errors[first], "pair", first, f" (and {len(others)} more, at {shown})" if others else "")
    return pairs


def _listed(entries: Any, name: str) -> list:
    if isinstance(entries, str | bytes | Mapping) or not isinstance(entries, Iterable):
        raise TypeError(f"`{name}` has to be a list with an entry for each pair, but is {reprlib.repr(entries)}.")
    return entries.tolist() if hasattr(entries, "tolist") else list(entries_of(entries))


class _Limits:
    """Checks a pair's ids and lengths. The model's own error would not name the pair, and may end a GPU's process."""

    def __init__(self, model: Any) -> None:
        self._is_seq2seq = model.config.is_encoder_decoder
        facts = ModelFacts(model)
        self._decoder_positions, self._encoder_positions = facts.positions, facts.encoder_positions
        # The layers' own sizes count here, since they may differ from each other and from the config's.
        self._input_vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", np.inf)
        self._output_vocabulary = getattr(model.get_output_embeddings(), "out_features", self._input_vocabulary)

    def checked(self, pair: Pair) -> Pair:
        if not len(pair.continuation):
            raise ValueError("its continuation has no tokens: it is empty, or the tokenizer drops it.")
        _check_ids("context", pair.context, self._input_vocabulary)
        _check_ids("continuation", pair.continuation, self._output_vocabulary)
        if self._is_seq2seq:
            _check_length("its context has", len(pair.context), self._encoder_positions)
            _check_length("its continuation has", len(pair.continuation), self._decoder_positions)
        else:
            _check_length("it has", len(pair.context) + len(pair.continuation), self._decoder_positions + 1)
        return pair


def _check_ids(name: str, ids: np.ndarray, count: float) -> None:
    if len(outside := ids[(ids < 0) | (ids >= count)]):
        raise ValueError(f"its {name} has the token id {outside[0]}, but the model has {count} tokens.")


def _check_length(subject: str, length: int, limit: float) -> None:
    if length > limit:
        raise ValueError(f"{subject} {length} tokens, but the model can score at most {limit:.0f}. Shorten it.")
