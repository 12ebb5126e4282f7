"""Turns texts, token ids and chats into checked pairs of token ids."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PretrainedConfig

from hf_fastgen.scoring.tokens import PairEncoder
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


def _config_of(model: Any, side: str) -> Any:
    part = getattr(model.config, side, None)
    return (part if isinstance(part, PretrainedConfig) else model.config).get_text_config()


def _most_positions(model: Any, side: str) -> float:
    config = _config_of(model, side)
    names = f"max_{side}_position_embeddings", "max_position_embeddings", "max_seq_len"
    limit = next((value for name in names if (value := getattr(config, name, None) or 0) > 0), np.inf)
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):  # the config may give the length before scaling
        unscaled = rope.get("original_max_position_embeddings") or limit
        limit = max(limit, unscaled * (rope.get("factor") or 1))
    stack = getattr(model, f"get_{side}")() if model.config.is_encoder_decoder else model
    return limit - first_position(stack)


def first_position(model: torch.nn.Module) -> int:
    """RoBERTa and its kin count positions from after the pad id."""
    tables = (module for path, module in model.named_modules() if path.endswith("embeddings.position_embeddings"))
    return max(
        (table.padding_idx + 1 for table in tables if getattr(table, "padding_idx", None) is not None), default=0
    )


class _Limits:
    """Beyond these, a model fails without naming the pair, and on a GPU takes the process with it."""

    def __init__(self, model: Any) -> None:
        self._is_seq2seq = model.config.is_encoder_decoder
        self._decoder_positions = _most_positions(model, "decoder")
        self._encoder_positions = _most_positions(model, "encoder") if self._is_seq2seq else np.inf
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
