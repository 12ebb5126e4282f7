"""A place in a text that is still being written, for parsers that are generators: they yield to wait for more."""

import functools
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]

# A special token stands in the text as a mark: one lone surrogate. Decoding gives none, so no other tokens spell it.
_OTHER_MARK = 0xD800
MARK = "[\ud800-\udfff]"
compiled = functools.lru_cache(1024)(regex.compile)


class Mismatch(Exception):
    """The text does not go on as the parser expects, or it has ended."""


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these texts that fits."""
    patterns = list(map(regex.escape, sorted(texts, key=len, reverse=True)))
    return f"(?:{'|'.join(patterns or ['(?!)'])})"


class Cursor:
    def __init__(self, special_tokens: Iterable[str] = ()) -> None:
        """Each of the `special_tokens` gets a mark of its own. All others share one."""
        self.text, self.place, self.is_over = "", 0, False
        self._marks = {token: chr(code) for code, token in enumerate(special_tokens, _OTHER_MARK + 1)}
        self._special = compiled(any_of(self._marks))

    def mark_of(self, special_token: str) -> str:
        return self._marks.get(special_token, chr(_OTHER_MARK))

    def marked(self, text: str) -> str:
        return self._special.sub(lambda token: self._marks[token[0]], text)

    def unmarked(self, text: str) -> str:
        return text.translate({ord(mark): token for token, mark in self._marks.items()})

    def exactly(self, fixed: str) -> str:
        """A pattern for a fixed text."""
        return regex.escape(self.marked(fixed))

    def spelled_or_marked(self, tag: str) -> str:
        """A pattern for a tag whose special tokens may also be written in pieces."""
        words = regex.split(f"({self._special.pattern})", tag)
        return "".join(any_of({word, self._marks.get(word, word)}) for word in words)

    def loosely(self, words: Iterable[str]) -> str:
        """A pattern for the words of a fixed text, with any white space before each."""
        return "".join(rf"\s*{self.exactly(word)}" for word in words if not word.isspace())

    def peek(self, pattern: str) -> Reading[str | None]:
        """The match that begins here, if any. It waits for as long as more text could change that."""
        while not self.is_over and compiled(pattern).fullmatch(self.text, self.place, partial=True):
            yield
        found = compiled(pattern).match(self.text, self.place)
        return found[0] if found else None

    def accept(self, pattern: str) -> Reading[str | None]:
        found = yield from self.peek(pattern)
        self.place += len(found or "")
        return found

    def expect(self, pattern: str) -> Reading[str]:
        if (found := (yield from self.accept(pattern))) is None:
            raise Mismatch
        return found

    def until(self, pattern: str, take: Callable[[int, int], object]) -> Reading[str | None]:
        """Moves up to the next match and returns it, or else to the end. `take` gets the bounds of the text between."""
        while True:
            found = compiled(pattern).search(self.text, self.place, partial=not self.is_over)
            start, self.place = self.place, found.start() if found else len(self.text)
            take(start, self.place)
            if self.is_over or (found and not found.partial):
                return found[0] if found else None
            yield
