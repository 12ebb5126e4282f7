"""The rules for an object's members, which may come in many orders.

llguidance hands a parameter of 64 bits from rule to rule. It has a bit for each key that has been written, so no rule
has to list the subsets of the keys. Its highest bits count the optional members, where their number is bounded.
"""

from dataclasses import dataclass, field

from hf_fastgen.controls.constraints.schema.rules import Rules, Sequences

BITS = 64


@dataclass
class Members:
    """An object's members, each as the name of the rule for a key with its value."""

    in_order: list[str] = field(default_factory=list)  # required, one after the other
    required: list[str] = field(default_factory=list)  # these and the two below may come at any place
    optional: list[str] = field(default_factory=list)
    free: list[str] = field(default_factory=list)  # each stands for many keys that the schema does not name
    free_waits: bool = False  # whether the free ones come only after all that are required
    least: int = 0  # of the optional and free ones together
    most: int | None = None

    @property
    def key_bits(self) -> int:
        """How many keys the parameter can remember beside its count."""
        return BITS - max(self.least, self.most or 0).bit_length()

    @property
    def forgotten(self) -> list[str]:
        """The optional members for which no bit is left, so that they may come twice."""
        return self.optional[max(self.key_bits - len(self.required), 0) :]


class MemberRules:
    """Writes the members of one object, and its closing brace."""

    def __init__(self, rules: Rules, members: Members, comma: str, close: str) -> None:
        self._rules, self._members, self._comma, self._close = rules, members, comma, close
        self._remembered = (members.required + members.optional)[: members.key_bits]
        self._required_bits = min(len(members.required), members.key_bits)
        self._count = f"[{members.key_bits}:{BITS}]" if members.key_bits < BITS else None
        self._is_parametric = bool(self._remembered or self._count)
        # Required keys that have no bit are counted: each further step takes any one of them.
        counted = members.required[members.key_bits :]
        self._steps = members.in_order + [self._any_of(counted) for _ in counted]

    def symbols(self, is_first: bool = True) -> list[str]:
        """What follows the opening brace. Without `is_first`, what follows a member that is not among these."""
        members, gate = self._members, self._rules.gate
        # A parameter's conditions do not show whether any text can meet them.
        gates = [gate(members.required, len(members.required)), gate(members.optional + members.free, members.least)]
        return [*gates, self._from(0, is_first, "0x0")]

    def _any_of(self, members: list[str]) -> str:
        return self._rules.rule(("any of", *members), lambda: [[member] for member in members])

    def _from(self, step: int, is_first: bool, parameter: str) -> str:
        key = self, step, is_first
        name = self._rules.rule(key, lambda: self._alternatives(step, is_first), self._is_parametric)
        return f"{name}::{parameter}" if self._is_parametric else name

    def _counted(self, member: str, step: int, bit: int | None, is_first: bool) -> list[str]:
        """An optional member and what follows it, with its bit set if it has one, and with a count one higher."""
        written = "_" if bit is None else f"set_bit({bit})"
        if self._count is None:
            return [member, self._from(step, False, written)]
        if is_first:
            parameter = 1 << self._members.key_bits | (0 if bit is None else 1 << bit)
            return [member, self._from(step, False, hex(parameter))]
        # One reference can set a bit or count, but not both.
        alternative = self._alternative([member, self._from(step, False, written)], [])
        name = self._rules.rule((self, step, member), lambda: [alternative], is_parametric=True)
        return [f"{name}::incr({self._count})"]

    def _alternative(self, symbols: list[str], conditions: list[str]) -> list[str]:
        """`symbols`, under up to two conditions on the parameter."""
        if not self._is_parametric:
            return symbols
        # llguidance wants a rule to use its parameter, so each alternative gets a condition, if only a true one.
        if len(conditions) == 2:
            return [*symbols, f"%if and({', '.join(conditions)})"]
        return [*symbols, f"%if {conditions[0] if conditions else 'ge(_, 0)'}"]

    def _alternatives(self, step: int, is_first: bool) -> Sequences:
        members, is_last_step = self._members, step == len(self._steps)
        has_required = [f"is_ones([0:{self._required_bits}])"] if self._required_bits else []
        has_room = [] if members.most is None else [f"lt({self._count}, {members.most})"]
        has_enough = [f"ge({self._count}, {members.least})"] if members.least else []
        sequences = []

        def add(symbols: list[str], conditions: list[str]) -> None:
            # Each member has its own comma, so that none is allowed once the keys have run out.
            sequences.append(self._alternative(symbols if is_first else [self._comma, *symbols], conditions))

        for bit, member in enumerate(self._remembered):
            is_new = [f"bit_clear({bit})"]
            if bit < self._required_bits:
                add([member, self._from(step, False, f"set_bit({bit})")], is_new)
            else:
                add(self._counted(member, step, bit, is_first), is_new + has_room)
        if members.forgotten:
            add(self._counted(self._any_of(members.forgotten), step, None, is_first), has_room)
        if members.free and (is_last_step or not members.free_waits):
            conditions = has_room + has_required if members.free_waits else has_room
            add(self._counted(self._any_of(members.free), step, None, is_first), conditions)
        if is_last_step:
            sequences.append(self._alternative([self._close], has_required + has_enough))
        else:
            add([self._steps[step], self._from(step + 1, False, "_")], [])
        return sequences
