"""Gives a context and its continuation their token ids."""

import functools
import reprlib
import string
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hf_fastgen.runtime.cache.prefix_tree import common_length

Split = tuple[np.ndarray, np.ndarray]  # the ids of a context, and those of its continuation

_LAST_TOKENS = 16  # so many ids at a context's end are decoded, to see how a text after them is tokenized


def _as_ids(value: Any, name: str) -> np.ndarray:
    ids = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise TypeError(f"its {name} has to be a text or a list of token ids, but is {reprlib.repr(value)}.")
    return ids.astype(np.int64, copy=False)


def _start_ids(source: Any) -> np.ndarray | None:
    """The token that stands in for an empty context, from a tokenizer or a config: BOS, or else EOS."""
    for name in ("bos_token_id", "eos_token_id"):
        if (token := getattr(source, name, None)) is not None:
            return np.ravel(token)[:1]
    return None


def _is_chat(context: Any) -> bool:
    return isinstance(context, list | tuple) and len(context) > 0 and isinstance(context[0], Mapping)


class PairEncoder:
    """The scored tokens always spell the whole continuation, and none of them is added by the tokenizer."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._is_seq2seq = model.config.is_encoder_decoder
        self._start = _start_ids(model.config.get_text_config() if tokenizer is None else tokenizer)
        self._start_text = None if tokenizer is None or self._start is None else tokenizer.decode(self._start.tolist())
        self._encode = functools.lru_cache(1024)(self._encode_uncached)  # a context comes again for each continuation

    def ids_of(self, context: Any, continuation: Any) -> Split:
        has_text = _is_chat(context) or isinstance(context, str) or isinstance(continuation, str)
        if has_text and self._tokenizer is None:
            raise ValueError("it holds a text or a chat, which needs `tokenizer=`.")
        if not isinstance(continuation, str):
            before, after = self._context(context), _as_ids(continuation, "continuation")
        elif isinstance(context, str) and context:
            before, after = self._split_at_word(context, continuation)
        elif self._is_seq2seq:
            before, after = self._context(context), self._target(continuation)
        elif _is_chat(context):
            before, after = self._split(self._prompt_of(context), continuation)
        else:
            before = self._context(context)
            after = self._text_after_ids(before, continuation)
        return (before, after) if len(before) else self._without_context(after)

    def _encode_uncached(self, text: str, adds_special_tokens: bool = False) -> np.ndarray:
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
        is_continued = chat[-1].get("role") == "assistant"
        return self._tokenizer.apply_chat_template(
            list(chat), tokenize=False, add_generation_prompt=not is_continued, continue_final_message=is_continued
        )

    def _with_special_tokens(self, context: str, ids: np.ndarray) -> np.ndarray:
        """An encoder gets all that the tokenizer adds. A causal model's text goes on, so it gets no EOS."""
        if self._start_text and context.startswith(self._start_text):
            return ids
        return self._encode(context, True) if self._is_seq2seq else np.concatenate([self._leading_special_tokens, ids])

    @functools.cached_property
    def _leading_special_tokens(self) -> np.ndarray:
        """The special tokens that the tokenizer puts before a text."""
        ids = self._encode("a", True)
        return ids[: ids.tolist().index(self._encode("a")[0])]

    def _target(self, text: str) -> np.ndarray:
        """The tokens that a decoder writes for a text."""
        if hasattr(self._tokenizer, "spm_target"):  # Marian has a tokenizer for each language
            return np.array(self._tokenizer(text_target=text, add_special_tokens=False).input_ids, np.int64)
        return self._encode(text)

    def _split_at_word(self, context: str, continuation: str) -> Split:
        """White space at the context's end belongs to the next word."""
        words = context.rstrip()
        spaced = context[len(words) :] + continuation
        if self._is_seq2seq:
            return self._with_special_tokens(words, self._encode(words)), self._target(spaced)
        # Some tokenizers join a line's end to the full stop before it.
        is_space_joined = self._ids_past_boundary(words, spaced) is None
        if is_space_joined and self._ids_past_boundary(context, continuation) is not None:
            before, after = self._split(context, continuation)
        else:
            before, after = self._split(words, spaced)
        return self._with_special_tokens(context, before), after

    def _split(self, context: str, continuation: str) -> Split:
        """The context keeps its own tokens, so that all of its continuations can be compared."""
        before = self._encode(context)
        if (after := self._continuation_ids(context, continuation)) is not None:
            return before, after
        # This tokenizer cannot continue a word that it has ended, so the word's end is scored too.
        whole = self._encode(context + continuation)
        kept = common_length(before, whole)
        return whole[:kept], whole[kept:]

    def _text_after_ids(self, context: np.ndarray, continuation: str) -> np.ndarray:
        last_ids = context[-_LAST_TOKENS:].clip(0, len(self._tokenizer) - 1)  # bad ids get their error later
        last_text = self._tokenizer.decode(last_ids.tolist(), clean_up_tokenization_spaces=False)
        after = self._continuation_ids(last_text, continuation)
        return self._encode(continuation) if after is None else after

    def _continuation_ids(self, context: str, continuation: str) -> np.ndarray | None:
        """The tokens that spell the continuation after the context's own, even from the middle of a word."""
        tried = (self._ids_past_boundary(text, continuation) for text in (context, *self._known_letters))
        return next((ids for ids in tried if ids is not None), None)

    @functools.cached_property
    def _known_letters(self) -> list[str]:
        """Stand-ins for a context that ends within a word. A text alone may get a space, or count as a new word."""
        letters = string.digits + string.ascii_letters
        return [letter for letter in letters if self._tokenizer.unk_token_id not in self._encode(letter).tolist()]

    def _ids_past_boundary(self, context: str, continuation: str) -> np.ndarray | None:
        """The continuation's part of the joined text's tokens, or None if a token lies across the boundary."""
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
        return self._start, continuation[1:] if has_start else continuation
