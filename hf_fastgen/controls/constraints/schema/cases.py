"""A case is one way for a value to fit a schema: a JSON type, and facts that all hold."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hf_fastgen.controls.constraints.schema.formulas import FALSE, TRUE, Formula
from hf_fastgen.controls.constraints.schema.numerals import Number, inclusive
from hf_fastgen.text.schema.validation import is_found, is_multiple


@dataclass(frozen=True)
class Case:
    type: str
    values: frozenset | None = None  # the scalars that are left, if they can be listed
    least: int = 0  # the bounds of its size: characters, items or properties
    most: int | None = None
    facts: tuple[tuple[Formula, bool], ...] = ()  # each with whether it is true

    @classmethod
    def of(cls, json_type: str) -> "Case":
        listed: dict[str, frozenset] = {"null": frozenset([None]), "boolean": frozenset([False, True])}
        return cls(json_type, listed.get(json_type))

    def where(self, fact: Formula, is_true: bool) -> "Case":
        """The part of this case in which the fact is true, or the part in which it is false."""
        if self.values is not None and fact.kind != "refused":
            if fact.kind == "among":
                return replace(self, values=self.values & fact.value if is_true else self.values - fact.value)
            return replace(self, values=frozenset(value for value in self.values if _holds(fact, value) == is_true))
        if fact.kind == "among" and is_true:
            case = Case(self.type, fact.value).where(Formula("size", self.least), True)
            sizes = [] if self.most is None else [(Formula("size", self.most + 1), False)]
            for earlier in (*sizes, *self.facts):
                case = case.where(*earlier)
            return case
        if fact.kind != "size":
            return Case(self.type, self.values, self.least, self.most, (*self.facts, (fact, is_true)))
        if is_true:
            return replace(self, least=max(self.least, fact.value))
        return replace(self, most=fact.value - 1 if self.most is None else min(self.most, fact.value - 1))

    @cached_property
    def _by_kind(self) -> dict[tuple[str, bool], list[Formula]]:
        facts = defaultdict(list)
        for fact, is_true in self.facts:
            facts[fact.kind, is_true].append(fact)
        return facts

    def all(self, kind: str, is_true: bool = True) -> list[Formula]:
        return self._by_kind.get((kind, is_true), [])

    @property
    def is_integer(self) -> bool | None:
        return next((truth for fact, truth in self.facts if fact.kind == "integer"), None)

    @property
    def bounds(self) -> tuple[Number | None, Number | None]:
        lows = [inclusive(fact.value.limit, fact.value.is_strict, 1, self.is_integer) for fact in self.all("from")]
        unreached = [fact.value for fact in self.all("from", False)]
        highs = [inclusive(bound.limit, not bound.is_strict, -1, self.is_integer) for bound in unreached]
        return max(lows, default=None), min(highs, default=None)

    @property
    def required(self) -> set[str]:
        return {fact.value for fact in self.all("has")}

    @property
    def keys(self) -> list[str]:
        """All keys that the schema names, in its order."""
        named = [fact.value.key for fact in self.all("member")]
        return list(dict.fromkeys([*named, *(fact.value for fact, _ in self.facts if fact.kind == "has")]))

    @property
    def is_closed(self) -> bool:
        """Whether it can have only the keys that are named."""
        return any(not fact.value.patterns and fact.value.formula == FALSE for fact in self.all("others"))

    @cached_property
    def _member_facts(self) -> tuple[dict[str, list[Formula]], list[Formula]]:
        """What each named key has to fit, and the facts that speak of many keys."""
        named = defaultdict(list)
        for fact in self.all("member"):
            named[fact.value.key].append(fact.value.formula)
        for fact in self.all("has", False):
            named[fact.value].append(FALSE)
        return named, self.all("matching") + self.all("others")

    def member(self, key: str) -> tuple[Formula, ...]:
        """What the value of that key has to fit."""
        named, general = self._member_facts
        return distinct([*named.get(key, ()), *(fact.value.formula for fact in general if speaks_of(fact, key))])

    def item(self, place: int) -> tuple[Formula, ...]:
        """What the item at that place has to fit."""
        formulas = [fact.value.formula for fact in self.all("item") if fact.value.key == place]
        formulas += [fact.value.formula for fact in self.all("rest") if fact.value.key <= place]
        return distinct(formulas)

    @property
    def is_contradictory(self) -> bool:
        """Whether its own facts rule out every value, without a look at its members."""
        if self.values is not None:
            return not self.values
        if self.type == "number":
            low, high = self.bounds
            is_both = bool(self.all("integer") and self.all("integer", False))
            return is_both or (low is not None and high is not None and low > high)
        return self.most is not None and self.most < max(self.least, len(self.required))


def distinct(parts: list[Formula]) -> tuple[Formula, ...]:
    return tuple(part for part in dict.fromkeys(parts) if part != TRUE)


def speaks_of(fact: Formula, key: str) -> bool:
    """Whether a fact says what the value of that key has to fit."""
    if fact.kind == "matching":
        return is_found(fact.value.key, key, fact.pointer)
    if fact.kind == "others" and key not in fact.value.keys:
        return not any(is_found(pattern, key, fact.pointer) for pattern in fact.value.patterns)
    return False


def _holds(fact: Formula, value: Any) -> bool:
    if fact.kind == "size":
        return not fact.value or len(value) >= fact.value
    if fact.kind == "pattern":
        return is_found(fact.value, value, fact.pointer)
    if fact.kind == "from":
        bound, is_strict = fact.value
        return value > bound if is_strict else value >= bound
    return is_multiple(value, fact.value if fact.kind == "multiple" else 1)
