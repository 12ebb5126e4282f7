"""Collects the rules and terminals of a Lark grammar, and writes it out."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

# A rule's alternatives. A rule's name in one may have a count, as in r1{1,5}, or a parameter, as in r1::_.
Sequences = list[list[str]]
_RULE_NAME = re.compile(r"r\d+")


@dataclass
class _Wait:
    """A rule can derive a text once `count` more of the rules that it waits for can."""

    name: str
    count: int


class Rules:
    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._leaves: dict[str, str] = {}  # names by body
        self._pending: deque[tuple[str, Callable[[], Sequences]]] = deque()
        self._rules: dict[str, Sequences] = {}
        self._parametric: set[str] = set()
        self._gates: dict[str, tuple[set[str], int]] = {}
        self.terminals: dict[str, str] = {}  # those that only leaves refer to, by name
        self.size = 0

    def leaf(self, body: str) -> str:
        """The name of the terminal with that body."""
        if body not in self._leaves:
            self._leaves[body] = f"T{len(self._leaves)}"
            self.size += len(body) // 50
        return self._leaves[body]

    def rule(self, key: Hashable, build: Callable[[], Sequences], is_parametric: bool = False) -> str:
        """The name for a key. Its rule is built later, so rules may refer to each other to any depth."""
        if key not in self._names:
            self._names[key] = name = f"r{len(self._names)}"
            self._pending.append((name, build))
            if is_parametric:
                self._parametric.add(name)
        return self._names[key]

    def gate(self, names: list[str], count: int) -> str:
        """A symbol without text. Its alternative is dropped unless `count` of those rules can derive a text."""
        self._names[object()] = name = f"r{len(self._names)}"
        self._gates[name] = set(names), count
        return name

    def build_next(self) -> bool:
        """Builds one of the rules that are pending. False if none is left."""
        if not self._pending:
            return False
        name, build = self._pending.popleft()
        self._rules[name] = sequences = build()
        # llguidance spells out a count with an upper limit in many rules.
        counts = sum(symbol[-2:-1].isdigit() and symbol[-1] == "}" for sequence in sequences for symbol in sequence)
        self.size += 1 + len(sequences) + 30 * counts
        return True

    def _productive(self) -> set[str]:
        """The rules from which some text can be derived."""
        needs = [(name, *gate) for name, gate in self._gates.items()]
        for name, sequences in self._rules.items():
            needs += [(name, needed, len(needed)) for needed in map(_rules_in, sequences)]
        waiting = defaultdict(list)
        for name, needed, count in needs:
            wait = _Wait(name, count)
            for other in needed:
                waiting[other].append(wait)
        ready, found = [name for name, _, count in needs if not count], set()
        while ready:
            found.add(done := ready.pop())
            for wait in waiting.pop(done, ()):
                wait.count -= 1
                if not wait.count:
                    ready.append(wait.name)
        return found

    def text(self, start: str) -> str | None:
        """The grammar, without the alternatives that can never end. None if `start` has no other."""
        productive = self._productive()
        if not productive >= _rules_in([start]):
            return None
        lines = [f"start: {start}", *(f"{name}: {body}" for body, name in self._leaves.items())]
        lines += [f"{name}: {body}" for name, body in self.terminals.items()]
        for name, sequences in self._rules.items():
            head = f"{name}::_" if name in self._parametric else name
            if kept := [self._written(sequence) for sequence in sequences if productive >= _rules_in(sequence)]:
                lines.append(f"{head}: {' | '.join(kept)}")
        return "\n".join(lines)

    def _written(self, sequence: list[str]) -> str:
        return " ".join(symbol for symbol in sequence if symbol not in self._gates) or '""'


def _rules_in(symbols: Iterable[str]) -> set[str]:
    return {found[0] for found in map(_RULE_NAME.match, symbols) if found}
