"""Forced words as tokens, and the automaton that follows a beam through them."""

import reprlib
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
from transformers import PreTrainedTokenizerBase

from hf_fastgen.controls.constraints.words.alphabet import UNSPACED
from hf_fastgen.text.entries import as_entries, cleaned, flatten, plain, require_each, require_tokenizer
from hf_fastgen.text.token_text import TokenText, fingerprint
from hf_fastgen.utils.bounded_cache import BoundedCache

Phrase = tuple[int, ...]

_MOST_TOKENS = 4096  # the automaton has a row for each, and up to as many columns
_UNSPACED = regex.compile(f"[{UNSPACED}]")
_LETTER = regex.compile(rf"(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}]")
_JOINING: BoundedCache[torch.Tensor] = BoundedCache(4)
_AUTOMATA: BoundedCache["WordAutomaton"] = BoundedCache(4)


@dataclass(frozen=True)
class ForcedWords:
    """A hypothesis has to hold one phrase of each word."""

    words: tuple[tuple[Phrase, ...], ...]
    open_ended: frozenset[Phrase]  # given as text that ends in a letter, so the next token must not lengthen the word
    tokenizer: PreTrainedTokenizerBase | None

    @classmethod
    def of(cls, ids: Any, strings: Any, tokenizer: PreTrainedTokenizerBase | None) -> "ForcedWords":
        """Reads the options `force_words_ids` and `force_words`."""
        words = [] if ids is None else _id_words(ids)
        open_ended: set[Phrase] = set()
        for texts in [] if strings is None else _text_words(strings):
            require_tokenizer(tokenizer, "`force_words`")
            words.append(tuple(_encoded(text, tokenizer) for text in texts))
            open_ended |= {phrase for text, phrase in zip(texts, words[-1], strict=True) if _LETTER.match(text[-1])}
        if (count := sum(map(len, chain(*words)))) > _MOST_TOKENS:
            raise ValueError(f"The forced words hold {count:,} tokens, but the limit is {_MOST_TOKENS:,}.")
        return cls(tuple(dict.fromkeys(words)), frozenset(open_ended), tokenizer)

    @property
    def least_tokens(self) -> int:
        return sum(min(map(len, phrases)) for phrases in self.words)

    def automaton(self, device: torch.device) -> "WordAutomaton":
        return _AUTOMATA.get((self.words, self.open_ended, device), lambda: WordAutomaton(self, device))

    def joining_tokens(self, width: int, device: torch.device) -> torch.Tensor:
        """[width] whether a token begins with a letter or a digit, and so lengthens the word before it."""

        def build() -> torch.Tensor:
            text = TokenText(self.tokenizer)
            return torch.tensor([_joins(text.shown(token, is_first=False) or b"") for token in range(width)]).to(device)

        return _JOINING.get((fingerprint(self.tokenizer), width, device), build)


def _joins(text: bytes) -> bool:
    start = text[:4].decode(errors="replace")
    if start.startswith("\ufffd"):  # a piece of a character. Those from U+00C0 to U+1FFF are nearly all letters
        return 0xC3 <= text[0] <= 0xE1
    return _LETTER.match(start) is not None


def _id_words(entries: Any) -> list[tuple[Phrase, ...]]:
    def phrases_of(entry: Any) -> Any:
        if not isinstance(entry := plain(entry), list) or not entry:
            return None
        parts = list(map(plain, entry))
        phrases = parts if all(isinstance(part, list) for part in parts) else [parts]
        return phrases if all(phrases) else None

    if not isinstance(entries := plain(entries), list):
        raise ValueError(f"`force_words_ids` has to be a list, but is {reprlib.repr(entries)}.")
    require_each("force_words_ids", entries, phrases_of, "a list of token ids, or a list of such lists, none empty")
    words = list(map(phrases_of, entries))
    flatten("force_words_ids", list(chain(*words)), list)  # checks the ids
    return [tuple(tuple(map(int, phrase)) for phrase in phrases) for phrases in words]


def _text_words(entries: Any) -> list[list[str]]:
    """Blank entries, such as a file's last line, are left out."""

    def texts_of(entry: Any) -> Any:
        if isinstance(entry, str):
            return [entry]
        return sorted(entry, key=repr) if isinstance(entry, set) else plain(entry)

    def is_valid(entry: Any) -> bool:
        texts = texts_of(entry)
        return isinstance(texts, list) and bool(texts) and all(isinstance(text, str) for text in texts)

    entries = as_entries("force_words", sorted(entries, key=repr) if isinstance(entries, set) else entries)
    require_each("force_words", entries, is_valid, "a string, or a list of strings of which one has to appear")
    words = ([word for text in texts_of(entry) if (word := cleaned("force_words", text))] for entry in entries)
    return list(filter(None, words))


def _encoded(text: str, tokenizer: PreTrainedTokenizerBase) -> Phrase:
    """The tokens of a word as it is written after another."""

    def ids_of(text: str) -> list[int]:
        # Marian's decoder has a vocabulary of its own.
        side = "text_target" if hasattr(tokenizer, "spm_target") else "text"
        return tokenizer(**{side: text}, add_special_tokens=False)["input_ids"]

    anchor = ids_of("a")
    ids = ids_of(("a" if _UNSPACED.match(text) else "a ") + text)
    ids = ids[len(anchor) :] if ids[: len(anchor)] == anchor else ids_of(text)
    if not ids or (tokenizer.unk_token_id in ids and tokenizer.unk_token not in text):
        raise ValueError(f"The tokenizer cannot write {reprlib.repr(text)} of `force_words`. Respell it.")
    return tuple(ids)


class _State(NamedTuple):
    following: np.ndarray  # the next state, by the column of a token
    depth: int = 0  # the number of tokens that are matched
    shortest: int = 0  # the length of the word's shortest phrase
    left: int = 0  # the fewest tokens that complete the word from here


class WordAutomaton:
    """One Aho-Corasick automaton for each word, all in the same tables. A beam has a state in each.

    State 0 says that the word was found, and state 1 that it was found just now, and is open-ended.
    """

    FOUND, JUST_FOUND = 0, 1

    def __init__(self, forced: ForcedWords, device: torch.device) -> None:
        tokens = sorted(set(chain(*chain(*forced.words))))
        columns = np.full(tokens[-1] + 2, len(tokens))  # a token that no word has gets the last column
        columns[tokens] = range(len(tokens))
        states = [_State(np.full(len(tokens) + 1, self.FOUND, np.int32))] * 2
        roots = [self._add_word(states, phrases, forced.open_ended, columns) for phrases in forced.words]

        self.highest_token, self.depth_limit = tokens[-1], max(state.depth for state in states) + 1
        self.tokens, self.roots = torch.tensor(tokens).to(device), torch.tensor(roots).to(device)
        self._columns = torch.from_numpy(columns).to(device)
        self._next = torch.from_numpy(np.stack([state.following for state in states])).to(device)
        facts = [(state.depth, state.shortest, state.shortest - state.left) for state in states]
        self._facts = torch.tensor(facts).to(device)

    def _add_word(
        self, states: list[_State], phrases: tuple[Phrase, ...], open_ended: frozenset[Phrase], columns: np.ndarray
    ) -> int:
        """Appends a state for each prefix of the word's phrases, breadth first. Returns that of the empty prefix."""
        root = len(states)
        # Each prefix has its length, the phrases that begin with it, and the state of its longest proper suffix.
        queue: list[tuple[int, list[Phrase], int | None]] = [(0, list(phrases), None)]
        for depth, begun, suffix in queue:
            following = np.full_like(states[0].following, root) if suffix is None else states[suffix].following.copy()
            by_token: dict[int, list[Phrase]] = {}
            for phrase in begun:
                by_token.setdefault(phrase[depth], []).append(phrase)
            for token, going_on in by_token.items():
                column, nearest = columns[token], min(going_on, key=len)
                if len(nearest) == depth + 1:
                    following[column] = self.JUST_FOUND if nearest in open_ended else self.FOUND
                elif following[column] > self.JUST_FOUND:  # no shorter phrase ends here
                    queue.append((depth + 1, going_on, int(following[column])))
                    following[column] = root + len(queue) - 1
            left = min(map(len, begun)) - depth
            if suffix is not None:
                left = min(left, states[suffix].left)
            states.append(_State(following, depth, min(map(len, phrases)), left))
        return root

    def column(self, tokens: torch.Tensor) -> torch.Tensor:
        """Each token's index in `self.tokens`, or `len(self.tokens)` for a token that no word has."""
        return self._columns[tokens.clamp(max=len(self._columns) - 1)]

    def update(self, states: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """The states that follow `states` [..., words] after `tokens` [...]."""
        return self._next[states, self.column(tokens)[..., None]].long()

    def progress(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each beam's bank, which rises with each forced token, and a number of tokens that completes all its words."""
        depths, shortest, head_starts = self._facts[states].unbind(-1)
        banks = (shortest == 0).sum(-1) * self.depth_limit + depths.amax(-1)
        return banks, shortest.sum(-1) - head_starts.amax(-1)  # only one word that is begun can be counted on
