"""How a grammar writes values: in JSON, or in a chat template's dialect of it."""

from dataclasses import dataclass
from typing import Any

from hf_fastgen.text.calls.notation import JSON_QUOTE, Quote


@dataclass(frozen=True)
class Spelling:
    """One way to write a string. No terminal can hold a special token, so those stand `before` and `after` it."""

    quote: Quote = JSON_QUOTE  # as much of the opening and the closing as the terminal holds
    limits: tuple[str, ...] = ()  # that the terminal has to match too, so that a reader finds the same end
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    safe_characters: str | None = None  # a class with which any text keeps to the limits


@dataclass(frozen=True)
class Dialect:
    punctuation: tuple[str, ...]  # the terminals for the marks , : [ ] { } with their white space
    strings: tuple[Spelling, ...] = (Spelling(),)
    bare_key: Spelling | None = None  # it ends with the colon
    has_python_constants: bool = False


def punctuation_of(layout: Any) -> tuple[str, ...]:
    """By default at most one space, and only after a separator. Given more room, a model may write spaces for ever."""
    layout = layout if isinstance(layout, dict) else {}
    if layout.get("whitespace_pattern"):
        gap = f"(?:{layout['whitespace_pattern']})?"
    else:
        gap = r"[ \t\r\n]*" if layout.get("whitespace_flexible") else ""
    comma, colon = layout.get("item_separator") or ", ?", layout.get("key_separator") or ": ?"
    separators = [f"{gap}(?:{separator}){gap}" for separator in (comma, colon)]
    marks = [*separators, rf"\[{gap}", rf"{gap}\]", rf"\{{{gap}", rf"{gap}\}}"]
    escapes = {ord(character): rf"\x{ord(character):02x}" for character in "/\r\n"}
    return tuple(f"/{mark.translate(escapes)}/" for mark in marks)
