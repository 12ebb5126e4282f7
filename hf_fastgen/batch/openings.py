"""Finds the system prompt in a chat's tokens."""

import json
from itertools import takewhile
from typing import Any

import numpy as np

from hf_fastgen.protocol.requests import Ids, Request, RequestReader
from hf_fastgen.runtime.cache.prefix_tree import common_length
from hf_fastgen.utils.bounded_cache import BoundedCache

SHORTEST_PREFIX = 64  # a system prompt of fewer tokens is not worth giving up stock's bits for


class Openings:
    def __init__(self, reader: RequestReader) -> None:
        self._reader = reader
        self._known: BoundedCache[np.ndarray] = BoundedCache(64)

    def prefix_of(self, chat: Request) -> Ids:
        """It is empty if the system prompt is too short for a pass of its own."""
        (messages,), options = chat.parameters.prompts, chat.parameters.template_options
        system = list(takewhile(lambda message: message["role"] == "system", messages))
        opening = self._known.get(json.dumps([system, options]), lambda: self._opening(system, options))
        ids = chat.prompts[0].ids
        length = common_length(opening, np.array(ids[:-1]))
        return ids[:length] if length >= SHORTEST_PREFIX else ()

    def _opening(self, system: list[dict[str, Any]], options: dict[str, Any]) -> np.ndarray:
        """The tokens before the user's first word, wherever the template puts the system prompt and the tools."""
        chats = ([*system, {"role": "user", "content": word}] for word in ("a", "B"))
        first, second = (np.array(self._reader.chat(chat, options).ids) for chat in chats)
        return first[: common_length(first, second)]
