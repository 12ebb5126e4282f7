"""Text as symbols, in which spellings that differ in case or in composition are equal.

A symbol is a character's rank when all are sorted by kind. So in a sorted list of texts, those that continue a given
one with a word boundary are adjacent. A byte that is no part of a whole character has a symbol of its own.
"""

import functools
import unicodedata
from typing import NamedTuple

import numpy as np
import regex

CODE_POINTS = 0x110000
UNSPACED = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
    r"\u3006\u30fc\uff70\uff9e\uff9f"
)
# The kinds after the first, which has all other characters. An accent makes another letter of the one before it.
_KINDS = (
    rf"[[\p{{L}}\p{{N}}\p{{Mn}}\p{{Mc}}_]--[{UNSPACED}\p{{Variation_Selector}}]]",  # parts of words
    r"[\u0300-\u036f\u1160-\u11ff]",  # accents in words, and all but the start of a Korean syllable
    r"[\u0338\u3099\u309a]",  # accents on signs and on kana
)
_LAST_DECOMPOSED = 0x2FA1D
DOT = "\u0307"  # makes İ of I. Where case is ignored, it is dropped after I and i


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.int32)


@functools.cache
def ranking() -> tuple[np.ndarray, list[str]]:
    """Each character's symbol, and the first symbol of each kind in `_KINDS`."""
    everything = np.arange(CODE_POINTS, dtype="<i4").tobytes().decode("utf-32-le", "surrogatepass")
    kinds = np.zeros(CODE_POINTS, np.int8)
    for kind, pattern in enumerate(_KINDS, 1):
        for run in regex.finditer(pattern + "+", everything, regex.V1):
            kinds[run.start() : run.end()] = kind
    ranks = np.empty(CODE_POINTS, np.int32)
    ranks[np.argsort(kinds, kind="stable")] = np.arange(CODE_POINTS, dtype=np.int32)
    return ranks, list(map(chr, np.cumsum(np.bincount(kinds))[:-1]))


class Source(NamedTuple):
    """A character whose symbols include some given ones, and the symbols that it has before and after those."""

    encoded: bytes
    before: str
    after: str


class Alphabet(dict[int, str]):
    """Maps a code point to its symbols."""

    def __init__(self, ignore_case: bool) -> None:
        self.ignores_case = ignore_case
        self._ranks, (self.first_letter, self.first_accent, self._end_of_letters) = ranking()
        text = "\0".join(map(chr, range(1, _LAST_DECOMPOSED + 1)))
        if ignore_case:  # Turkish pairs I with ı, and İ with i
            text = unicodedata.normalize("NFD", text.replace("ı", "i").replace("İ", "i")).casefold()
        folded = enumerate(unicodedata.normalize("NFD", text).split("\0"), 1)
        self._changed = {code: self._ranked(characters) for code, characters in folded if characters != chr(code)}

    def _ranked(self, characters: str) -> str:
        return "".join([chr(self._ranks[ord(character)]) for character in characters])

    def __missing__(self, code: int) -> str:
        self[code] = self._changed.get(code) or self._ranked(chr(code))
        return self[code]

    def read(self, encoded: bytes) -> str:
        return self.symbols_of(encoded.decode(errors="surrogateescape"))

    def symbols_of(self, text: str) -> str:
        if self.ignores_case and DOT in text:
            text = text.replace("i" + DOT, "i").replace("I" + DOT, "i")
        return text.translate(self)

    def is_letter(self, symbol: str) -> bool:
        """Whether it is part of a word. The empty string, for the text's start or end, is not."""
        return self.first_letter <= symbol < self._end_of_letters

    @property
    def letters(self) -> range:
        return range(ord(self.first_letter), ord(self._end_of_letters))

    @functools.cached_property
    def _codes(self) -> np.ndarray:
        return np.argsort(self._ranks, kind="stable").astype(np.int32)

    @functools.cached_property
    def _changed_sources(self) -> dict[str, list[Source]]:
        sources: dict[str, list[Source]] = {}
        for code, symbols in self._changed.items():
            for end in range(1, len(symbols) + 1):
                if symbols[end : end + 1] < self.first_accent:
                    for start in range(end):
                        source = Source(chr(code).encode(), symbols[:start], symbols[end:])
                        sources.setdefault(symbols[start:end], []).append(source)
        return sources

    def sources_of(self, symbols: str) -> list[Source]:
        """The characters whose symbols include these."""
        itself = [Source(chr(self._codes[ord(symbols)]).encode(), "", "")] if len(symbols) == 1 else []
        return itself + self._changed_sources.get(symbols, [])

    def flat(self) -> tuple[np.ndarray, np.ndarray]:
        """All characters' symbols in one array, and how many each has. A last entry has none."""
        lengths = np.append(np.ones(CODE_POINTS, np.int32), np.int32(0))
        lengths[list(self._changed)] = list(map(len, self._changed.values()))
        is_changed = np.zeros(CODE_POINTS, bool)
        is_changed[list(self._changed)] = True
        data = np.repeat(self._ranks, lengths[:-1])
        data[np.repeat(is_changed, lengths[:-1])] = code_points("".join(self._changed.values()))
        return data, lengths


@functools.cache
def alphabet_of(ignore_case: bool) -> Alphabet:
    return Alphabet(ignore_case)
