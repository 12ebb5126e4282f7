"""The tokens of each choice: with or without a leading space, and less those choices that a ban rules out."""

import reprlib
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import numpy as np
import regex
from transformers import PreTrainedTokenizerBase

from hf_fastgen.controls.constraints.words.alphabet import UNSPACED
from hf_fastgen.controls.constraints.words.word_tables import BadWordTable
from hf_fastgen.text.entries import cleaned, flatten
from hf_fastgen.text.token_text import TokenText

_CHUNK = 2000  # a tokenizer keeps much more than the ids until its call ends
_UNSPACED = regex.compile(f"[{UNSPACED}]")
# No text, white space, an opening bracket or quote, a script without spaces, or a piece of a character of one.
_NO_SPACE_AFTER = regex.compile(
    rf"""(^|[\s\p{{Ps}}\p{{Pi}}{UNSPACED}\u3000-\u303f\uff00-\uffef\ufffd]|[\s:=\p{{Ps}}]["'])\Z"""
)


def wants_space_after(token_text: TokenText, token: int) -> bool:
    text = token_text.shown(token, is_first=False) or b""
    return not _NO_SPACE_AFTER.search(text.decode(errors="replace"))


def adds_own_space(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the tokenizer puts a space before a text by itself, as SentencePiece and WordPiece do."""
    token_text = TokenText(tokenizer)
    return token_text[tokenizer.encode("a", add_special_tokens=False)[0]].startswith(b" ")


@dataclass(frozen=True)
class Bans:
    """The bans that rule a choice out whatever the prompt is. Greedy search would enter it, and find no way on."""

    sequences: frozenset[tuple[int, ...]] = frozenset()
    first_tokens: frozenset[int] = frozenset()
    words: tuple[BadWordTable, ...] = ()
    least_tokens: int = 0

    def allowed(self, choices: list[list[int]]) -> list[list[int]]:
        sizes = set(map(len, self.sequences))

        def allows(ids: list[int]) -> bool:
            runs = (tuple(ids[start : start + size]) for size in sizes for start in range(len(ids)))
            return (
                len(ids) >= self.least_tokens
                and ids[0] not in self.first_tokens
                and self.sequences.isdisjoint(runs)
                and all(table.allows(ids) for table in self.words)
            )

        return choices if self == Bans() else list(filter(allows, choices))

    def options(self) -> str:
        """The options that these bans come from, for an error message."""
        names = {
            "`bad_words`": self.words,
            "`bad_words_ids`, `sequence_bias` or `suppress_tokens`": self.sequences,
            "`begin_suppress_tokens`": self.first_tokens,
            f"`min_length` or `min_new_tokens`, which ask for {self.least_tokens} tokens": self.least_tokens,
        }
        return "; ".join(compress(names, names.values()))


def _encoded(entries: list[str], tokenizer: PreTrainedTokenizerBase, space: bool) -> list[list[int]]:
    words = list(filter(None, (cleaned("choices", entry) for entry in entries)))
    texts = [word if _UNSPACED.match(word) else " " + word for word in words] if space else words
    flags = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}
    chunks = (tokenizer(texts[start : start + _CHUNK], **flags)["input_ids"] for start in range(0, len(texts), _CHUNK))
    choices = list(chain.from_iterable(chunks))
    unknown, unknown_text = tokenizer.unk_token_id, tokenizer.unk_token
    for word, ids in zip(words, choices, strict=True):
        if not ids or (unknown in ids and unknown_text not in word):
            raise ValueError(f"The tokenizer cannot write the choice {reprlib.repr(word)}. Respell it or leave it out.")
    return choices


def choice_tokens(
    entries: tuple[Any, ...], tokenizer: PreTrainedTokenizerBase, space: bool, eos_ids: tuple[int, ...], bans: Bans
) -> tuple[np.ndarray, np.ndarray]:
    """All tokens in one array, and each choice's length. A closing EOS is left off."""
    strings = [entry for entry in entries if isinstance(entry, str)]
    choices: list[list[int]] = []
    if len(strings) < len(entries):  # an empty list holds each string's place, so that an error names the right entry
        choices = [[] if isinstance(entry, str) else entry for entry in entries]
    if strings:
        choices += _encoded(strings, tokenizer, space)
    tokens, lengths = flatten("choices", choices, list)
    is_eos = np.isin(tokens, eos_ids)
    if is_eos.any() or not lengths.all() or bans != Bans():
        choices = [ids[:-1] if ids[-1] in eos_ids else ids for ids in choices if ids]
        choices = [ids for ids in choices if ids]
        if early := next((ids for ids in choices if not set(eos_ids).isdisjoint(ids)), None):
            raise ValueError(f"The choice {reprlib.repr(early)} has an EOS token before its end, where a row stops.")
        if choices and not (choices := bans.allowed(choices)):
            raise ValueError(f"Every one of the `choices` is banned. Add a choice, or loosen {bans.options()}.")
        tokens, lengths = flatten("choices", choices, list)
    if not choices:
        raise ValueError("`choices` is empty, or all its entries are. Give at least one, or None for no constraint.")
    return tokens, lengths
