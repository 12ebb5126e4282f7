"""Turns a schema's `pattern`, which is searched for in a value, into a regular expression for how it is written."""

import functools
import re
from dataclasses import dataclass

import numpy as np
import regex

from hf_fastgen.controls.constraints.schema.characters import Ranges, any_character, either, one_of
from hf_fastgen.text.calls.notation import Quote

_ESCAPE = r"\\(?:[pPxu]\{[^}]*\}|[pP].|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)"
_TOKEN = re.compile(
    rf"""(?P<flags>\(\?[is]+\))
    | (?P<open>\((?:\?[is]*:|\?P?<\w+>|(?!\?)))
    | (?P<repeat>(?:[*+?]|\{{\d+(?:,\d*)?\}})\??)
    | (?P<start>\^|\\A) | (?P<end>\$|\\[zZ]) | (?P<bar>\|) | (?P<close>\))
    | (?P<unknown>\(\?.{{0,2}}|\\[bBk1-9])
    | (?P<character>\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|{_ESCAPE}|.)""",
    re.VERBOSE | re.DOTALL,
)
_ASCII_CLASSES = {"d": "0-9", "w": "0-9A-Z_a-z", "D": r"\x00-/:-\U0010ffff", "W": r"\x00-/:-@\[-^`{-\U0010ffff"}
_MOST_CLASSES, _LONGEST = 200, 2_000_000


class PatternError(ValueError):
    pass


def _in_ascii(atom: str) -> str:
    """With `\\d` and `\\w` as JavaScript reads them."""

    def replaced(escape: re.Match) -> str:
        members = _ASCII_CLASSES.get(escape[1])
        if members is None:
            return escape[0]
        return members if atom.startswith("[") else f"[{members}]"

    return re.sub(r"\\(.)", replaced, atom)


@functools.lru_cache(1024)
def _ranges(atom: str, flags: str) -> Ranges:
    """The characters that match. Validators differ on some classes, so these are the ones on which they agree."""
    if len(atom) == 1 and atom != "." and "i" not in flags:
        return ((ord(atom), ord(atom)),)
    atom = re.sub(r"\\[xu]\{([0-9a-fA-F]+)\}", lambda code: rf"\U{int(code[1], 16):08x}", atom)
    is_wide = not atom.isascii() or "i" in flags or re.search(r"^\.|\^|\\[pPsSDWuUx]", atom)
    characters = np.arange(0x110000 if is_wide else 0x80, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    agreed = "" if _in_ascii(atom) == atom else f"(?={_in_ascii(atom)})"
    if re.search(r"\\[sS]", atom):
        agreed += r"(?![\x1c-\x1f])"
    try:
        runs = regex.finditer(f"(?{flags}:{agreed}{atom})+", characters)
    except regex.error as error:
        raise PatternError(f"{atom} is not valid: {error}") from None
    return tuple((run.start(), run.end() - 1) for run in runs)


@dataclass
class _Item:
    kind: str  # "start", "end", "character" or "group"
    text: str = ""
    branches: "list[list[_Item]] | None" = None
    repeat: str = ""

    def holds(self, anchor: str) -> bool:
        return self.kind == anchor or any(item.holds(anchor) for branch in self.branches or () for item in branch)


def _parse(pattern: str, quote: Quote, in_any_spelling: bool) -> list[list[_Item]]:
    groups: list[list[list[_Item]]] = [[[]]]  # the branches of each open group
    flags = [""]  # of each open group
    classes, size = set(), 0
    for token in _TOKEN.finditer(pattern):
        kind, text, branch = str(token.lastgroup), token[0], groups[-1][-1]
        if kind == "flags":
            flags[-1] += text[2:-1]
        elif kind == "open":
            flags.append(flags[-1] + (text[2:-1] if text.endswith(":") else ""))
            groups.append([[]])
        elif kind == "close" and len(groups) > 1:
            flags.pop()
            branches = groups.pop()
            groups[-1][-1].append(_Item("group", branches=branches))
        elif kind == "bar":
            groups[-1].append([])
        elif kind == "repeat" and branch and branch[-1].kind in ("character", "group") and not branch[-1].repeat:
            branch[-1].repeat = text
        elif kind in ("start", "end"):
            branch.append(_Item(kind))
        elif kind == "character":
            branch.append(_Item(kind, one_of(_ranges(text, flags[-1]), quote, in_any_spelling)))
            size += len(branch[-1].text)
            if len(text) > 2 or flags[-1]:
                classes.add(text)
            if size > _LONGEST or len(classes) > _MOST_CLASSES:
                raise PatternError("it is too large")
        elif kind == "unknown":
            raise PatternError(f"it has {text}, and look-around, word boundaries and back-references are not supported")
        else:
            raise PatternError(f"the {text} at position {token.start()} is out of place")
    if len(groups) > 1:
        raise PatternError("a group is not closed")
    return groups[0]


def _written(branch: list[_Item], before: str | None, after: str | None) -> str:
    """`before` and `after` match the rest of the string on that side, or are None where no anchor can stand."""
    items = list(branch)
    while items and items[0].kind == "start" and before is not None:
        items, before = items[1:], ""
    while items and items[-1].kind == "end" and after is not None:
        items, after = items[:-1], ""
    parts, head, tail = [], before, after
    for place, item in enumerate(items):
        if item.kind in ("start", "end"):
            raise PatternError("it has a ^ or $ in the middle")
        text, repeat = item.text, item.repeat
        if item.branches is not None:  # a group at an edge takes that edge over, if it has an anchor
            may_anchor = repeat in ("", "?")
            takes_head = may_anchor and place == 0 and item.holds("start")
            takes_tail = may_anchor and place == len(items) - 1 and item.holds("end")
            edges = before if takes_head else None, after if takes_tail else None
            branches = [*item.branches, []] if repeat == "?" else item.branches
            text = either(_written(inner, *edges) for inner in branches)
            head = "" if takes_head else head
            tail = "" if takes_tail else tail
            repeat = "" if may_anchor else repeat
        parts.append(text + repeat)
    return "".join([head or "", *parts, tail or ""])


def searched(pattern: str, quote: Quote, in_any_spelling: bool = False) -> str:
    """Matches what stands between the quotes of the strings in which `pattern` is found."""
    rest = f"{any_character(quote)}*"
    return either(_written(branch, rest, rest) for branch in _parse(pattern, quote, in_any_spelling))
