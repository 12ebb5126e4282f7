"""Gives a context and its continuation their token ids."""

import functools
import reprlib
import string
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hf_fastgen.runtime.cache.prefix_tree import common_length

Split = tuple[np.ndarray, np.ndarray]  # the ids of a context, and those that are scored after it

_LAST_TOKENS = 16  # of a context of ids, which show how a text after it is tokenized


def _as_ids(value: Any, name: str) -> np.ndarray:
    ids = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise TypeError(f"its {name} has to be a text or a list of token ids, but is {reprlib.repr(value)}.")
    return ids.astype(np.int64, copy=False)


def _is_chat(context: Any) -> bool:
    return isinstance(context, list | tuple) and len(context) > 0 and isinstance(context[0], Mapping)


class PairEncoder:
    """The scored tokens always spell the whole continuation, and none of them is added by the tokenizer."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._tokenizer, self._is_seq2seq = tokenizer, model.config.is_encoder_decoder
        source = model.config.get_text_config() if tokenizer is None else tokenizer
        tokens = (getattr(source, name, None) for name in ("bos_token_id", "eos_token_id"))
        self._start = next((np.ravel(token)[:1] for token in tokens if token is not None), None)
        self._start_text = None if tokenizer is None or self._start is None else tokenizer.decode(self._start.tolist())
        self._encode = functools.lru_cache(1024)(self._encode_anew)  # a context comes again for each continuation

    def ids_of(self, context: Any, continuation: Any) -> Split:
        has_text = _is_chat(context) or isinstance(context, str) or isinstance(continuation, str)
        if has_text and self._tokenizer is None:
            raise ValueError("it holds a text or a chat, which needs `tokenizer=`.")
        if not isinstance(continuation, str):
            before, after = self._context(context), _as_ids(continuation, "continuation")
        elif isinstance(context, str) and context:
            before, after = self._of_texts(context, continuation)
        elif self._is_seq2seq:
            before, after = self._context(context), self._target(continuation)
        elif _is_chat(context):
            before, after = self._split(self._prompt_of(context), continuation)
        else:
            before = self._context(context)
            after = self._after_ids(before, continuation)
        return (before, after) if len(before) else self._without_context(after)

    def _encode_anew(self, text: str, adds_special_tokens: bool = False) -> np.ndarray:
        ids = self._tokenizer.encode(text, add_special_tokens=adds_special_tokens, verbose=False)
        return np.array(ids, np.int64)

    def _context(self, context: Any) -> np.ndarray:
        if _is_chat(context):
            return self._encode(self._prompt_of(context))
        if not isinstance(context, str):
            return _as_ids(context, "context")
        return self._with_special_tokens(context, self._encode(context)) if context else self._encode("")

    def _prompt_of(self, chat: Any) -> str:
        """The text that a pipeline would generate from."""
        goes_on = chat[-1].get("role") == "assistant"
        return self._tokenizer.apply_chat_template(
            list(chat), tokenize=False, add_generation_prompt=not goes_on, continue_final_message=goes_on
        )

    def _with_special_tokens(self, context: str, ids: np.ndarray) -> np.ndarray:
        """An encoder gets all that the tokenizer adds. A causal model's text goes on, so it gets no EOS."""
        if self._start_text and context.startswith(self._start_text):
            return ids
        return self._encode(context, True) if self._is_seq2seq else np.concatenate([self._opening, ids])

    @functools.cached_property
    def _opening(self) -> np.ndarray:
        """The special tokens that the tokenizer puts before a text."""
        ids, (first, *_) = self._encode("a", True), self._encode("a")
        return ids[: ids.tolist().index(first)]

    def _target(self, text: str) -> np.ndarray:
        """The tokens that a decoder writes for a text."""
        if hasattr(self._tokenizer, "spm_target"):  # Marian has a tokenizer for each language
            return np.array(self._tokenizer(text_target=text, add_special_tokens=False).input_ids, np.int64)
        return self._encode(text)

    def _of_texts(self, context: str, continuation: str) -> Split:
        """White space at the context's end belongs to the next word."""
        words = context.rstrip()
        spaced = context[len(words) :] + continuation
        if self._is_seq2seq:
            return self._with_special_tokens(words, self._encode(words)), self._target(spaced)
        # Some tokenizers join a line's end to the full stop before it.
        keeps_space = self._after(words, spaced) is None and self._after(context, continuation) is not None
        before, after = self._split(context, continuation) if keeps_space else self._split(words, spaced)
        return self._with_special_tokens(context, before), after

    def _split(self, context: str, continuation: str) -> Split:
        """The context keeps its own tokens, so that all of its continuations can be compared."""
        before = self._encode(context)
        if (after := self._continuing(context, continuation)) is not None:
            return before, after
        # This tokenizer cannot continue a word that it has ended, so the word's end is scored too.
        whole = self._encode(context + continuation)
        kept = common_length(before, whole)
        return whole[:kept], whole[kept:]

    def _after_ids(self, context: np.ndarray, continuation: str) -> np.ndarray:
        last_ids = context[-_LAST_TOKENS:].clip(0, len(self._tokenizer) - 1)  # bad ids get their error later
        last_text = self._tokenizer.decode(last_ids.tolist(), clean_up_tokenization_spaces=False)
        after = self._continuing(last_text, continuation)
        return self._encode(continuation) if after is None else after

    def _continuing(self, context: str, continuation: str) -> np.ndarray | None:
        """The tokens that spell the continuation after the context's own, even from the middle of a word."""
        tried = (self._after(text, continuation) for text in (context, *self._word_starts))
        return next((ids for ids in tried if ids is not None), None)

    @functools.cached_property
    def _word_starts(self) -> list[str]:
        """Alone, a text may get a space in front or count as a new word. After one of these, it continues a word."""
        letters = string.digits + string.ascii_letters
        return [letter for letter in letters if self._tokenizer.unk_token_id not in self._encode(letter).tolist()]

    def _after(self, context: str, continuation: str) -> np.ndarray | None:
        """The continuation's part of the joined text's tokens, or None if a token lies across the joint."""
        before, whole = self._encode(context), self._encode(context + continuation)
        if common_length(before, whole) < len(before):
            return None
        # An unknown token stays the same when it swallows more letters.
        ends_unknown = len(before) > 0 and before[-1] == self._tokenizer.unk_token_id
        may_swallow = ends_unknown and bool(continuation[:1].strip())
        if may_swallow and np.array_equal(before, self._encode(context + continuation[0])):
            return None
        return whole[len(before) :]

    def _without_context(self, continuation: np.ndarray) -> Split:
        if self._start is None:
            raise ValueError("its context is empty, and there is no BOS or EOS token to stand in for it.")
        has_start = np.array_equal(continuation[:1], self._start)
        return self._start, continuation[has_start:]
