"""Bad words, compiled to a map from each opening to the tokens that complete an entry after it.

An opening is the start of an entry, in symbols. A span is a run of tokens in `Spellings.whole`.
"""

import itertools
import math
import reprlib
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import regex

from hf_fastgen.controls.constraints.words.alphabet import DOT
from hf_fastgen.controls.constraints.words.spellings import Spellings
from hf_fastgen.text.ragged import expand

MAX_SYMBOLS = 500
_MAX_ORDERS = 4096  # of the stacked accents in one entry
_MOST_SYMBOLS_OF_A_CHARACTER = 4
_ANY_SYMBOL = "\U0010ffff" * 2
_STACKED_ACCENTS = regex.compile(r"(\P{Canonical_Combining_Class=0}{2,})")


def _forms(entry: str) -> set[str]:
    """An entry with its stacked accents in each order that means the same. Symbols cover all other differences."""
    if entry.isascii():
        return {entry}
    parts = _STACKED_ACCENTS.split(unicodedata.normalize("NFD", entry))
    if math.prod(math.factorial(len(stack)) for stack in parts[1::2]) > _MAX_ORDERS:
        raise ValueError(f"The entry {reprlib.repr(entry)} of `bad_words` has too many stacked accents. Shorten it.")
    orders = [{part} for part in parts]
    for place in range(1, len(parts), 2):
        permutations = map("".join, itertools.permutations(parts[place]))
        orders[place] = {order for order in permutations if unicodedata.normalize("NFD", order) == parts[place]}
    return set(map("".join, itertools.product(*orders)))


class BadWordTable:
    """Opening n has the spans from `offsets[2n]` on. Those from `offsets[2n + 1]` on need a word boundary before it."""

    def __init__(
        self, entries: Iterable[str], spellings: Spellings, tokens: Iterable[int] = (), cuts: Sequence[str] = ()
    ) -> None:
        """`tokens` are always banned. `cuts` are stop strings in symbols: each ends a word, as a boundary does."""
        self.spellings, self._alphabet = spellings, spellings.alphabet
        self.openings = {"": 0}
        self.always = np.zeros(len(spellings.encoded), bool)
        self.always[list(tokens)] = True
        after_fragment: set[int] = set()
        spans = array("q")
        for word, limit in self._words(entries, cuts):
            self.always[spellings.inner.tokens_of(word, limit)] = True
            after_fragment.update(spellings.inner_after_fragment.tokens_of(word, limit).tolist())
            for opening, needs_boundary, (first, end) in self._completions(word, limit):
                if first < end:
                    node = self.openings.setdefault(opening, len(self.openings))
                    spans.extend((2 * node + needs_boundary, first, end))
        groups, firsts, ends = np.array(spans).reshape(-1, 3).T
        order = np.argsort(groups, kind="stable")
        self.firsts, self.ends = firsts[order], ends[order]
        self.offsets = np.searchsorted(groups[order], np.arange(2 * len(self.openings) + 1))
        self.after_fragment = sorted(after_fragment)  # banned unless their first bytes end a letter
        self.depth = max(map(len, self.openings))
        self.reach = 4 * (self.depth + 1)  # in bytes: enough for any opening and the character before it

    def _words(self, entries: Iterable[str], cuts: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Each banned string of symbols, with the limit below which the symbol after it has to be."""
        alphabet = self._alphabet
        for entry in entries:
            for word in set(map(alphabet.symbols_of, _forms(entry))):
                if len(word) > MAX_SYMBOLS:
                    raise ValueError(
                        f"The entry {reprlib.repr(entry)} of `bad_words` has {len(word):,} characters, "
                        f"but the limit is {MAX_SYMBOLS}. Pass a list, with one word or phrase in each entry."
                    )
                if self._is_bounded(word[-1]):
                    yield word, alphabet.first_letter
                    yield from ((word + cut, _ANY_SYMBOL) for cut in cuts)
                else:
                    yield word, alphabet.first_accent

    def _is_bounded(self, symbol: str) -> bool:
        return self.spellings.whole_words and self._alphabet.is_letter(symbol)

    def _completions(self, word: str, limit: str) -> Iterator[tuple[str, bool, tuple[int, int]]]:
        """For each place where a token may begin: the opening, whether a boundary must precede it, and the span."""
        spellings, read = self.spellings, self._alphabet.read
        span, needs_boundary = spellings.whole.span, self._is_bounded(word[0])
        earliest = max(len(word) - spellings.longest, 0)
        for cut in range(earliest, len(word)):
            yield word[:cut], needs_boundary, span(word[cut:], limit)

        # Or it begins with the dot of a decomposed İ, or with that dot's second byte.
        if self._alphabet.ignores_case:
            cut, dot = 0, DOT.encode()
            while cut := word.find(self._alphabet[ord("i")], cut) + 1:
                if (rest := word[cut:]) in spellings.after_dots:
                    yield word[:cut], needs_boundary, span(read(dot) + rest, limit)
                if rest in spellings.after_fragments:
                    yield word[:cut] + read(dot[:1]), needs_boundary, span(read(dot[1:]) + rest, limit)

        # A token may also begin inside a character, which holds `word[start:end]`. "ß" holds "s" twice.
        for end in range(earliest + 1, len(word) + 1):
            if (rest := word[end:]) not in spellings.after_fragments:
                continue
            for start in range(max(end - _MOST_SYMBOLS_OF_A_CHARACTER, 0), end):
                for encoded, before, after in self._alphabet.sources_of(word[start:end]):
                    if before and (start or (needs_boundary and self._alphabet.is_letter(before[-1]))):
                        continue
                    if after and (rest or after[0] >= limit):
                        continue
                    for cut in range(1, len(encoded)):
                        tokens = span(read(encoded[cut:]) + rest, _ANY_SYMBOL if after else limit)
                        yield word[:start] + read(encoded[:cut]), needs_boundary and not before, tokens

    def _ending(self, ids: Sequence[int], prompt_length: int) -> tuple[bytes, int | None]:
        """The last bytes of a row's text, and how many of its symbols are generated if that reaches the prompt."""
        encoded = self.spellings.encoded
        text, generated = b"", None
        for place in range(len(ids) - 1, -1, -1):
            if place == prompt_length - 1:
                generated = len(self._alphabet.read(text))
            if 0 <= (token := ids[place]) < len(encoded):
                text = encoded[token] + text
                if len(text) >= self.reach:
                    break
        return text, generated

    def banned_after(self, ids: Sequence[int], prompt_length: int) -> np.ndarray:
        """The tokens that are banned after one row, besides those that always are."""
        encoded, generated = self._ending(ids, prompt_length)
        text, is_letter = self._alphabet.read(encoded), self._alphabet.is_letter
        places = []
        for length in range(min(self.depth, len(text)) + 1):
            start = len(text) - length
            if (node := self.openings.get(text[start:])) is not None:
                is_boundary = not start or length == generated or not is_letter(text[start - 1])
                spans = slice(self.offsets[2 * node], self.offsets[2 * node + 1 + is_boundary])
                if spans.start < spans.stop:
                    places.append(expand(self.firsts[spans], self.ends[spans] - self.firsts[spans]))
        after_no_letter = [
            token
            for token in self.after_fragment
            if not is_letter(self._alphabet.read(encoded[-3:] + self.spellings.fragments[token])[-1])
        ]
        return np.concatenate([np.array(after_no_letter, np.int64), *(self.spellings.whole.tokens[p] for p in places)])

    def allows(self, ids: Sequence[int]) -> bool:
        """Whether these tokens may be generated one after the other, from the start of a text."""
        return not any(
            token < len(self.always) and (self.always[token] or token in self.banned_after(ids[:place], 0))
            for place, token in enumerate(ids)
        )
