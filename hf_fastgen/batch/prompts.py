"""Turns a request's chat, text or token ids into a prompt."""

import json
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from hf_fastgen.batch.system_prompts import Ids
from hf_fastgen.runtime.cache.prefix_tree import common_length
from hf_fastgen.utils.bounded_cache import BoundedCache

SHORTEST_PREFIX = 64  # a system prompt of fewer tokens is not worth giving up stock's bits for


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: Ids
    adds_special_tokens: bool  # whether `text` gives `ids` only with `add_special_tokens=True`
    prefix: Ids = ()  # its system prompt, if that is computed in a pass of its own


class Encoder:
    def __init__(self, tokenizer: Any, finds_prefixes: bool) -> None:
        self._tokenizer, self._finds_prefixes = tokenizer, finds_prefixes
        self._openings: BoundedCache[np.ndarray] = BoundedCache(64)

    def text(self, given: str | list[int]) -> Prompt:
        if isinstance(given, str):
            prompt = Prompt(given, self._ids(given, adds_special_tokens=True), True)
        else:  # the pipeline takes only text
            if not all(0 <= token < len(self._tokenizer) for token in given):
                raise ValueError(f"The token ids of `prompt` have to be from 0 to {len(self._tokenizer) - 1}.")
            text = self._tokenizer.decode(given, clean_up_tokenization_spaces=False)
            prompt = Prompt(text, self._ids(text), False)
            if list(prompt.ids) != given:
                raise ValueError("The token ids of `prompt` are not those that the tokenizer gives their text.")
        if not prompt.ids:
            raise ValueError("The prompt is empty.")
        return prompt

    def chat(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> Prompt:
        if self._tokenizer.chat_template is None:
            raise ValueError("The model has no chat template, so it takes only plain completions.")
        text = self._rendered(messages, options)
        ids = self._ids(text)
        if not self._finds_prefixes:
            return Prompt(text, ids, False)
        system = list(takewhile(lambda message: message["role"] == "system", messages))
        opening = self._openings.get(json.dumps([system, options]), lambda: self._opening(system, options))
        length = common_length(opening, np.array(ids[:-1]))
        return Prompt(text, ids, False, ids[:length] if length >= SHORTEST_PREFIX else ())

    def _opening(self, system: list[dict[str, Any]], options: dict[str, Any]) -> np.ndarray:
        """The tokens before the user's first word, wherever the template puts the system prompt and the tools."""
        chats = ([*system, {"role": "user", "content": word}] for word in ("a", "B"))
        first, second = (np.array(self._ids(self._rendered(chat, options))) for chat in chats)
        return first[: common_length(first, second)]

    def _rendered(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        options = {"add_generation_prompt": True, **options, "tokenize": False}
        return self._tokenizer.apply_chat_template(messages, **options)

    def _ids(self, text: str, adds_special_tokens: bool = False) -> Ids:
        text.encode()  # raises a clear error for half a surrogate pair, which the tokenizer would call a wrong type
        return tuple(self._tokenizer(text, add_special_tokens=adds_special_tokens, verbose=False).input_ids)
