"""A ban on words, however they are tokenized."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from hf_fastgen.controls.constraints.words.device_words import DeviceWords
from hf_fastgen.controls.constraints.words.spellings import Spellings, spellings_of
from hf_fastgen.controls.constraints.words.word_tables import BadWordTable
from hf_fastgen.controls.processors.columns import writable
from hf_fastgen.controls.processors.rows import RowProcessor
from hf_fastgen.controls.stopping.stop_set import as_strings
from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.options.values import NATURAL
from hf_fastgen.text.entries import INVISIBLE, as_entries, cleaned, require_each, require_tokenizer
from hf_fastgen.text.token_text import TokenText
from hf_fastgen.text.trie import MAX_TOKENS
from hf_fastgen.utils.bounded_cache import BoundedCache
from hf_fastgen.utils.device import is_host
from hf_fastgen.utils.warning import warn


@dataclass
class _Compiled:
    table: BadWordTable
    warning: str | None
    on_device: dict[tuple[torch.device, int], DeviceWords] = field(default_factory=dict)


WORD_TABLES: BoundedCache[_Compiled] = BoundedCache(8)
_SPACES = re.compile(r"[^\S\r\n]+")
_WITHOUT_INVISIBLE = dict.fromkeys(map(ord, INVISIBLE))


def _words(entries: tuple[str, ...], tokenizer: PreTrainedTokenizerBase, spellings: Spellings) -> set[str]:
    """The texts to ban: each entry cleaned, and the other ways in which it may be meant or written."""
    words = set(filter(None, (cleaned("bad_words", entry) for entry in entries)))
    for word in [word for word in words if not word.isascii() or "\t" in word or "  " in word]:
        # A zero-width space may be a stray, or stand for a space.
        for form in (word, word.replace("\u200b", " ")):
            words.add(_SPACES.sub(" ", form.translate(_WITHOUT_INVISIBLE)).strip())
    if not spellings.whole_words:
        has_lines = any(entry.endswith("\n") and not entry.isspace() for entry in entries)
        words.update(entry for entry in entries if entry.isspace() and not (has_lines and entry.endswith("\n")))
    if (size := sum(map(len, words))) > MAX_TOKENS:
        raise ValueError(f"`bad_words` holds {size:,} characters, but the limit is {MAX_TOKENS:,}.")
    if words and spellings.spaces_all_words:
        # Such a tokenizer can only write "don't" as "don ' t", and "世界" as "世 界".
        token_text = TokenText(tokenizer)
        for ids in tokenizer(list(words), add_special_tokens=False)["input_ids"]:
            if token_text.special_ids.isdisjoint(ids):
                words.add(token_text.join(ids).decode().strip())
    return words - {""}


def _compile(
    entries: tuple[str, ...], tokenizer: PreTrainedTokenizerBase, spellings: Spellings, cuts: tuple[str, ...]
) -> _Compiled:
    words = _words(entries, tokenizer, spellings)
    if (size := len(words) * sum(map(len, cuts))) > MAX_TOKENS:
        raise ValueError(
            f"`bad_words`, each followed by each of the `stop_strings` that begin with a letter, hold over {size:,} "
            f'characters, but the limit is {MAX_TOKENS:,}. Shorten a list, or set `bad_words_match="substring"`.'
        )
    fold = str.casefold if spellings.alphabet.ignores_case else str
    folded = set(map(fold, words))
    specials = {fold(text): token for text, token in spellings.special_ids.items()}
    tokens = [token for text, token in spellings.special_ids.items() if fold(text) in folded]
    phrases = "\0".join(folded - specials.keys())
    warning = None
    if entries and not words:
        warning = (
            "`bad_words` bans nothing, because blank entries are skipped. "
            'To ban white space, list it and set `bad_words_match="substring"`.'
        )
    elif inner := next((text for text in specials if not text.isalnum() and text.strip() and text in phrases), None):
        warning = (
            f"An entry of `bad_words` holds the special token {inner!r} among other text, where it matches only if "
            "spelled out. List the token alone to ban it, or give the sequence in `bad_words_ids`."
        )
    return _Compiled(BadWordTable(words, spellings, tokens, cuts), warning)


class BadWordsLogitsProcessor(LogitsProcessor, RowProcessor):
    """Bans each token that would give the text a match of one of `bad_words` that reaches into that token.

    The text is all of `input_ids`, without special tokens. The end of the first `prompt_length` tokens also counts as
    a word boundary before a match, and each of `stop_strings` as one after it, since the text is cut there.
    """

    def __init__(
        self,
        bad_words: str | Collection[str],
        tokenizer: PreTrainedTokenizerBase,
        match: str = "word",
        ignore_case: bool = True,
        prompt_length: int = 0,
        stop_strings: str | Iterable[str] = (),
    ) -> None:
        OPTIONS["bad_words"].require(bad_words)
        OPTIONS["bad_words_match"].values.require("match", match)
        OPTIONS["bad_words_ignore_case"].values.require("ignore_case", ignore_case)
        NATURAL.require("prompt_length", prompt_length)
        require_tokenizer(tokenizer, "`bad_words`")
        entries = as_entries("bad_words", bad_words)
        if set(map(type, entries)) - {str}:
            require_each("bad_words", entries, lambda entry: isinstance(entry, str), "a string")
        spellings = spellings_of(tokenizer, match == "word", ignore_case)
        self.prompt_length = prompt_length
        stops = set(map(spellings.alphabet.symbols_of, as_strings(stop_strings))) if match == "word" else ()
        # Only a stop string that begins with a letter makes a word boundary where the text has none.
        cuts = tuple(sorted(stop for stop in stops if spellings.alphabet.is_letter(stop[:1])))
        self._compiled = WORD_TABLES.get(
            (entries, spellings, cuts), lambda: _compile(entries, tokenizer, spellings, cuts)
        )
        if self._compiled.warning:
            warn(self._compiled.warning)
        self.table = self._compiled.table
        self._always = np.flatnonzero(self.table.always)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        device, width = scores.device, scores.shape[1]
        if not is_host(device):
            if (device, width) not in self._compiled.on_device:
                self._compiled.on_device[device, width] = DeviceWords(self.table, device, width)
            banned = self._compiled.on_device[device, width](input_ids.to(device), self.prompt_length)
            return scores.masked_fill(banned, -torch.inf)
        scores = writable(scores).index_fill_(1, torch.from_numpy(self._always[self._always < width]), -torch.inf)
        for row, ids in enumerate(input_ids.cpu().numpy()):
            tokens = self.table.banned_after(ids, self.prompt_length)
            if len(tokens):
                scores[row].index_fill_(0, torch.from_numpy(tokens[tokens < width]), -torch.inf)
        return scores
