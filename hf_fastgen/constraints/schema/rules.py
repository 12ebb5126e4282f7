"""A Lark grammar in the making."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable

Sequences = list[list[str]]  # a rule's alternatives. A symbol is a name, which may have a count such as {1,5}


class Rules:
    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._leaves: dict[str, str] = {}  # names by body
        self._pending: deque[tuple[str, Callable[[], Sequences]]] = deque()
        self._rules: dict[str, Sequences] = {}
        self.terminals: dict[str, str] = {}  # those that only leaves refer to, by name
        self.size = 0

    def leaf(self, body: str) -> str:
        if body not in self._leaves:
            self._leaves[body] = f"T{len(self._leaves)}"
            self.size += len(body) // 50
        return self._leaves[body]

    def rule(self, key: Hashable, build: Callable[[], Sequences]) -> str:
        """The name for a key. Its rule is built later, so rules may refer to each other to any depth."""
        if key not in self._names:
            self._names[key] = f"r{len(self._names)}"
            self._pending.append((self._names[key], build))
        return self._names[key]

    def build_next(self) -> bool:
        if not self._pending:
            return False
        name, build = self._pending.popleft()
        self._rules[name] = build()
        # llguidance spells out a count with an upper limit in many rules.
        counts = sum(symbol[-2:-1].isdigit() and symbol.endswith("}") for one in self._rules[name] for symbol in one)
        self.size += 1 + len(self._rules[name]) + 30 * counts
        return True

    def _productive(self) -> set[str]:
        """The names from which some text can be derived."""
        waiting = defaultdict(list)
        ready = list(self._leaves.values())
        for name, sequences in self._rules.items():
            for sequence in sequences:
                needed = set(map(_name_of, sequence))
                ready += [] if needed else [name]
                for other in needed:
                    waiting[other].append((name, needed))
        found = set()
        while ready:
            found.add(done := ready.pop())
            for name, needed in waiting.pop(done, ()):
                needed.remove(done)
                ready += [] if needed else [name]
        return found

    def text(self, start: str) -> str | None:
        """Without the alternatives that can never end. None if that is all of them."""
        productive = self._productive()
        if start not in productive:
            return None
        lines = [f"start: {start}", *(f"{name}: {body}" for body, name in self._leaves.items())]
        lines += [f"{name}: {body}" for name, body in self.terminals.items()]
        for name, sequences in self._rules.items():
            kept = [" ".join(one) or '""' for one in sequences if productive.issuperset(map(_name_of, one))]
            lines += [f"{name}: {' | '.join(kept)}"] if kept else []
        return "\n".join(lines)


def _name_of(symbol: str) -> str:
    return symbol.partition("{")[0]
