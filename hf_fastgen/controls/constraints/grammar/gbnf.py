"""Translates llama.cpp's GBNF to llguidance's Lark syntax.

GBNF has no lexer, while llguidance's takes the longest match and never goes back. So a grammar becomes one terminal
if it has no recursion, and otherwise each of its terminals is one character.
"""

import graphlib
import re

_NAME = r"[\w-]+"
_COMMENTS = r"(?:\s|#[^\r\n]*(?![^\r\n]))"
_TOKEN = re.compile(
    rf"""(?P<space>\s+|\#[^\r\n]*)
    | (?P<rule>{_NAME})\s*::=
    | (?P<name>{_NAME})
    | "(?P<string>(?:\\.|[^"\\])*)"
    | \[(?P<set>(?:\\.|[^\]\\])*)\]
    | (?P<repeat>[*+?]|\{{\s*\d+\s*(?:,\s*\d*\s*)?\}})
    | (?P<mark>[.|()])
    | (?P<unknown>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_JOINT = "~"  # between the characters of a string, until it is known whether they are one terminal
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}


def is_gbnf(source: str) -> bool:
    return re.match(rf"{_COMMENTS}*{_NAME}\s*::=", source) is not None


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    if len(character) == 2 and character[1].isalnum() and character[1] not in _ESCAPES:
        raise ValueError(f"{character} is no escape of GBNF")
    return ord(_ESCAPES.get(character[1:], character[-1]))


def _one_of(ranges: list[tuple[int, int]], is_negated: bool = False) -> str:
    """A terminal for one character. Surrogates are no characters of UTF-8."""
    parts = []
    for low, high in ranges:
        for first, last in ((low, min(high, 0xD7FF)), (max(low, 0xE000), min(high, 0x10FFFF))):
            if first <= last:
                parts.append(rf"\x{{{first:x}}}-\x{{{last:x}}}")
    if not parts:
        parts, is_negated = [r"\x00-\x{10ffff}"], not is_negated
    return f"/[{'^' * is_negated}{''.join(parts)}]/"


def _set(text: str) -> str:
    pairs = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", text.removeprefix("^"), re.DOTALL)
    return _one_of([(_code(first), _code(last or first)) for first, last in pairs], text.startswith("^"))


def _string(text: str) -> str:
    characters = (chr(_code(character)) for character in re.findall(_CHARACTER, text, re.DOTALL))
    escaped = (char if char.isalnum() or ord(char) > 0xFFFF else rf"\u{ord(char):04x}" for char in characters)
    return f'("{_JOINT.join(escaped)}")'


class _Rule:
    def __init__(self) -> None:
        self.groups: list[list[list[str]]] = [[[]]]  # the branches of each open group
        self.references: set[str] = set()

    def add(self, kind: str, text: str, numbers: dict[str, int]) -> None:
        branch = self.groups[-1][-1]
        if kind == "name":
            self.references.add(text)
            branch.append(f"@{numbers.setdefault(text, len(numbers))}")
        elif kind in ("string", "set"):
            branch.append(_string(text) if kind == "string" else _set(text))
        elif kind == "repeat" and branch:
            count = "".join(text.split())
            branch[-1] = '""' if re.fullmatch(r"\{0+(,0+)?\}", count) else f"({branch[-1]}{count})"
        elif text == ".":
            branch.append(_one_of([], is_negated=True))
        elif text == "|":
            self.groups[-1].append([])
        elif text == "(":
            self.groups.append([[]])
        elif text == ")" and len(self.groups) > 1:
            group = _either(self.groups.pop())
            self.groups[-1][-1].append(f"({group})")
        elif text in "<!":
            raise ValueError("tokens such as <[1000]> are not supported. Write their text in quotes")
        else:
            raise ValueError(f"{text} is out of place")


def _either(branches: list[list[str]]) -> str:
    return " | ".join(" ".join(branch) or '""' for branch in branches)


def lark_of(source: str) -> str:
    rules: dict[str, _Rule] = {}
    numbers = {"root": 0}  # Lark gives a meaning to a name's case, and to `start`
    for token in _TOKEN.finditer(source):
        kind = str(token.lastgroup)
        try:
            if kind == "rule":
                rule = rules[token[kind]] = _Rule()
            elif kind != "space":
                rule.add(kind, token[kind], numbers)
        except ValueError as error:
            line = source.count("\n", 0, token.start()) + 1
            raise ValueError(f"in line {line}, {error}.") from None
    used = {}  # the references of each rule that `root` leads to
    pending = ["root"]
    while pending:
        if (name := pending.pop()) not in rules:
            raise ValueError(f"the rule {name!r} is not defined.")
        if len(rules[name].groups) > 1:
            raise ValueError(f"a group in the rule {name!r} is not closed.")
        if name not in used:
            used[name] = rules[name].references
            pending += sorted(used[name])
    try:
        graphlib.TopologicalSorter(used).prepare()
        prefix, joint = "R", ""  # upper case makes terminals, and a string stays whole
    except graphlib.CycleError:
        prefix, joint = "r", '" "'  # lower case makes rules, and each character is a terminal
    lines = [f"@{numbers[name]}: {_either(rules[name].groups[0])}" for name in used]
    return "\n".join(["start: @0", *lines]).replace("@", prefix).replace(_JOINT, joint)
