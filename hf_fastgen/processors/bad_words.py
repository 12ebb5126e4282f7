"""A ban on words, however they are tokenized."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from hf_fastgen.device import is_host
from hf_fastgen.options import OPTIONS, PROMPT_LENGTH
from hf_fastgen.processors.columns import writable
from hf_fastgen.tables.bad_words import BadWordTable
from hf_fastgen.tables.cache import BoundedCache
from hf_fastgen.tables.device_words import DeviceWords
from hf_fastgen.tables.entries import as_entries, cleaned, require_each, require_tokenizer
from hf_fastgen.tables.spellings import spellings_of
from hf_fastgen.tables.token_text import TokenText
from hf_fastgen.tables.trie import MAX_TOKENS


@dataclass
class _Compiled:
    table: BadWordTable
    on_device: dict[torch.device, DeviceWords] = field(default_factory=dict)


WORD_TABLES: BoundedCache[_Compiled] = BoundedCache(8)


def _words(entries: tuple[str, ...], tokenizer: Any) -> set[str]:
    words = set(filter(None, (cleaned("bad_words", entry) for entry in entries)))
    if (size := sum(map(len, words))) > MAX_TOKENS:
        raise ValueError(f"`bad_words` holds {size:,} characters, but the limit is {MAX_TOKENS:,}.")
    if words and (token_text := TokenText(tokenizer)).spaces_all_words:
        # Such a tokenizer can only write "don't" as "don ' t", and "世界" as "世 界".
        for ids in tokenizer(list(words), add_special_tokens=False)["input_ids"]:
            if token_text.special_ids.isdisjoint(ids):
                words.add(b"".join(map(token_text.__getitem__, ids)).decode().strip())
    return words - {""}


class BadWordsLogitsProcessor(LogitsProcessor):
    """Bans each token that would give the text a match of one of `bad_words` that reaches into that token.

    The text is all of `input_ids`, without special tokens. The end of the first `prompt_length` tokens also counts as
    a word boundary before a match.
    """

    def __init__(
        self,
        bad_words: str | Collection[str],
        tokenizer: Any,
        match: str = "word",
        ignore_case: bool = True,
        prompt_length: int = 0,
    ) -> None:
        OPTIONS["bad_words"].require("bad_words", bad_words)
        OPTIONS["bad_words_match"].require("match", match)
        OPTIONS["bad_words_ignore_case"].require("ignore_case", ignore_case)
        PROMPT_LENGTH.require("prompt_length", prompt_length)
        require_tokenizer("bad_words", tokenizer)
        entries = as_entries("bad_words", bad_words)
        if set(map(type, entries)) - {str}:
            require_each("bad_words", entries, lambda entry: isinstance(entry, str), "a string")
        spellings = spellings_of(tokenizer, match == "word", ignore_case)
        self.prompt_length = prompt_length
        self._compiled = WORD_TABLES.get(
            (entries, spellings), lambda: _Compiled(BadWordTable(_words(entries, tokenizer), spellings))
        )
        self.table = self._compiled.table
        self._always = np.flatnonzero(self.table.always)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        device, width = scores.device, scores.shape[1]
        if not is_host(device):
            if device not in self._compiled.on_device:
                self._compiled.on_device[device] = DeviceWords(self.table, device)
            banned = self._compiled.on_device[device](input_ids.to(device), self.prompt_length)
            # A model may have more tokens than its tokenizer, or fewer.
            return scores.masked_fill(torch.nn.functional.pad(banned, (0, width - banned.shape[1])), -torch.inf)
        scores = writable(scores).index_fill_(1, torch.from_numpy(self._always[self._always < width]), -torch.inf)
        for row, ids in enumerate(input_ids.cpu().numpy()):
            tokens = self.table.banned_after(ids, self.prompt_length)
            if len(tokens):
                scores[row].index_fill_(0, torch.from_numpy(tokens[tokens < width]), -torch.inf)
        return scores
