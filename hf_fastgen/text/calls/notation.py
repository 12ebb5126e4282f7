"""The ways in which chat templates write a call's arguments, as data."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Quote:
    """What stands around a text. Without escapes, the text is written as it is, and ends at the first `closing`."""

    opening: str
    closing: str
    escapes: Literal["json", "python"] | None = None
    followers: str = ""  # if there are any, `closing` counts only before one of these characters


JSON_QUOTE = Quote('"', '"', "json")
JSON_QUOTES = (JSON_QUOTE,)
PYTHON_QUOTES = Quote("'", "'", "python"), Quote('"', '"', "python")
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class Notation:
    """A dialect of JSON."""

    quotes: tuple[Quote, ...] = JSON_QUOTES
    bare_key: Quote | None = None  # for keys that have no quotes. It ends with the colon
    has_python_constants: bool = False  # beside those of JSON


@dataclass(frozen=True)
class ArgumentList:
    """Arguments that are no JSON object: each is a `key` and its value, with `separator` between two and then `close`.

    A string stands in one of the `quotes`. Any other value stands in `other`, and is written in `notation`.
    """

    key: Quote
    quotes: tuple[Quote, ...]
    other: Quote
    notation: Notation
    separator: str
    close: str

    @property
    def texts(self) -> list[str]:
        quotes = self.key, self.other, *self.quotes, *self.notation.quotes
        return [self.separator, self.close, *(text for quote in quotes for text in (quote.opening, quote.closing))]
