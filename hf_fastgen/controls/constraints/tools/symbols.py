"""Lark expressions for a format's fixed texts and its quotes."""

import json
from collections.abc import Collection, Iterable
from dataclasses import replace

from hf_fastgen.controls.constraints.schema.characters import verbatim
from hf_fastgen.controls.constraints.schema.dialect import Spelling
from hf_fastgen.text.calls.call_format import CallFormat
from hf_fastgen.text.calls.notation import Quote

# White space within a call: a space, or a line break with its indentation. Given more, a model may write it for ever.
_GAP = r"(?: |\n(?: {1,40}|\t{1,10})?)"
GAP = rf"/{_GAP}|\n\n/"
PUNCTUATION = {
    "COMMA": f"/ ?,{_GAP}?/",
    "COLON": "/ ?: ?/",
    "OPEN_ARRAY": rf"/\[{_GAP}?/",
    "CLOSE_ARRAY": rf"/{_GAP}?\]/",
    "OPEN": rf"/\{{{_GAP}?/",
    "CLOSE": rf"/{_GAP}?\}}/",
}
NAME = "\0"  # stands for a tool's name in a fixed text
ANY = "(?s:.)"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


class Symbols:
    def __init__(self, call_format: CallFormat, special_ids: Collection[int]) -> None:
        self._format, self._special_ids = call_format, special_ids

    def fixed(self, text: str, name: str = "") -> str:
        """An added token has to be written as that token. White space is free where the template has any."""
        symbols = []
        for word in self._format.words(text):
            if word in self._format.tokens:
                symbols.append(self._token(word))
            else:
                symbols.append(f"({GAP} | {literal(word)})?" if word.isspace() else literal(word.replace(NAME, name)))
        return " ".join(symbols)

    def special(self, but: Iterable[str]) -> str | None:
        """Any special token but those, if there is one."""
        others = sorted(set(self._special_ids) - set(map(self._format.tokens.get, but)))
        return f"<[{','.join(map(str, others))}]>" if others else None

    def _token(self, word: str) -> str:
        return f"<[{self._format.tokens[word]}]>"

    def at_special_tokens(self, text: str) -> list[str]:
        """Splits a text so that the odd places have its special tokens."""
        pieces = [""]
        for word in self._format.words(text):
            if self._format.tokens.get(word) in self._special_ids:
                pieces += word, ""
            else:
                pieces[-1] += word
        return pieces

    def spelling(self, quote: Quote) -> Spelling:
        """llguidance never goes back in the text, so a string has its closing in its own terminal."""
        *before, opening = self.at_special_tokens(quote.opening)
        closing, *after = self.at_special_tokens(quote.closing)
        limits, safe = [], None
        if closing and not (after or quote.escapes):
            follower = f"[{verbatim(quote.followers)}]" if quote.followers else ANY
            limits.append(f"~/{verbatim(opening)}{ANY}*{verbatim(closing)}{follower}{ANY}*/")
            safe = f"[^<{verbatim('' if '<' in closing else closing[0])}]"
        before, after = (
            [self._token(word) if word in self._format.tokens else literal(word) for word in words if word]
            for words in (before, after)
        )
        return Spelling(
            replace(quote, opening=opening, closing=closing), tuple(limits), tuple(before), tuple(after), safe
        )

    def spellings(self, quotes: tuple[Quote, ...]) -> tuple[Spelling, ...]:
        """A reader takes the first quote that opens, so no string may begin as an earlier one does."""
        spellings = []
        for place, quote in enumerate(quotes):
            longer = [earlier.opening for earlier in quotes[:place] if earlier.opening.startswith(quote.opening)]
            spelling = _not_after(self.spelling(quote), list(map(verbatim, longer)))
            is_safe = all("<" in opening.removeprefix(quote.opening) for opening in longer)
            spellings.append(spelling if is_safe else replace(spelling, safe_characters=None))
        return tuple(spellings)

    def key(self, quote: Quote, close: str) -> Spelling:
        """A key that nothing opens cannot begin with white space, or as the `close` of its object does."""
        starts = [] if quote.opening else [rf"[\s\x1c-\x1f{verbatim(close.lstrip()[0])}]"]
        return _not_after(self.spelling(quote), starts)


def _not_after(spelling: Spelling, starts: list[str]) -> Spelling:
    """That spelling, without the texts that begin with a match of one of the `starts`."""
    return replace(spelling, limits=(*spelling.limits, *(f"~/{start}{ANY}*/" for start in starts)))
