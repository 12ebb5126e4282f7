"""Splits formulas into cases, and drops those that no value can meet."""

import json

from hf_fastgen.controls.constraints.schema.cases import Case, speaks_of
from hf_fastgen.controls.constraints.schema.formulas import (
    FALSE,
    TRUE,
    TYPES,
    Bound,
    Entry,
    Formula,
    all_of,
    among,
    any_of,
    formula_of,
    negated,
)
from hf_fastgen.text.schema.document import Document, TooComplex

MAX_CASES, MAX_STEPS = 2_000, 1_000_000
_DEEPEST_LOOK = 8  # levels of required members, in search of a contradiction


class Solver:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._formulas: dict[tuple[Formula, str], Formula] = {}
        self._cases: dict[tuple[Formula, ...], list[Case]] = {}
        self._unfinished: set[tuple[Formula, ...]] = set()
        self._steps = 0
        self.pointer = "#"  # of the part that was read last

    def cases(self, formulas: tuple[Formula, ...]) -> list[Case]:
        """A value fits all the formulas exactly if it meets one of these."""
        if formulas not in self._cases:
            self._unfinished.add(formulas)
            found = [case for name in TYPES for case in self._refine(Case.of(name), all_of(*formulas), True)]
            self._cases[formulas] = self._possible(found)
            self._unfinished.remove(formulas)
        return self._cases[formulas]

    def allows_key(self, case: Case, key: str) -> bool:
        rules = tuple(fact.value for fact in case.all("names"))
        return not rules or bool(self.cases((Formula("const", json.dumps(key)), *rules)))

    def _may_fit(self, formulas: tuple[Formula, ...]) -> bool:
        """False only if it is certain that nothing fits."""
        if FALSE in formulas:
            return False
        return formulas in self._unfinished or len(self._unfinished) > _DEEPEST_LOOK or bool(self.cases(formulas))

    def _possible(self, cases: list[Case]) -> list[Case]:
        def is_possible(case: Case) -> bool:
            if case.is_contradictory:
                return False
            if case.type == "array":
                places = {0, *(fact.value.key for fact in (*case.all("item"), *case.all("rest")))}
                return all(self._may_fit(case.item(place)) for place in places if place < case.least)
            return all(self._may_fit(case.member(fact.value)) for fact in case.all("has"))

        return list(filter(is_possible, dict.fromkeys(cases)))

    def _expanded(self, formula: Formula, json_type: str) -> Formula:
        if formula.kind == "const":
            return among([json.loads(formula.value)], json_type)
        self.pointer = formula.value
        if (formula, json_type) not in self._formulas:
            self._formulas[formula, json_type] = formula_of(self._document, formula.value, json_type)
        return self._formulas[formula, json_type]

    def _refine(self, case: Case, formula: Formula, is_true: bool) -> list[Case]:
        """The parts of a case in which the formula is true, or those in which it is false."""
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TooComplex(self.pointer, "the schema has too many combinations of branches")
        if formula.kind in ("schema", "const"):
            return self._refine(case, self._expanded(formula, case.type), is_true)
        if formula.kind == "not":
            return self._without(case, formula.value) if is_true else self._refine(case, formula.value, True)
        if formula.kind == "one":
            return self._one(case, formula.value) if is_true else self._not_one(case, formula.value)
        if formula.kind in ("all", "any"):
            if (formula.kind == "all") == is_true:
                return self._each([case], [(part, is_true) for part in formula.value])
            return self._possible([found for part in formula.value for found in self._refine(case, part, is_true)])
        if not is_true and (opposite := _opposite(formula, case)) is not None:
            return self._refine(case, opposite, True)
        refined = case.where(formula, is_true or formula.kind == "refused")
        return [] if refined.values is not None and not refined.values else [refined]

    def _each(self, cases: list[Case], steps: list[tuple[Formula, bool]]) -> list[Case]:
        for formula, is_true in steps:
            cases = [refined for case in cases for refined in self._refine(case, formula, is_true)]
            if len(cases) > MAX_CASES:
                raise TooComplex(self.pointer, f"the branches combine in more than {MAX_CASES:,} ways")
        return cases

    def _without(self, case: Case, formula: Formula) -> list[Case]:
        """Where the formula is false. A case that cannot overlap with it stays whole, whatever its keywords are."""
        if not self._possible(self._refine(case, formula, True)):
            return [case]
        return self._refine(case, formula, False)

    def _one(self, case: Case, branches: tuple[Formula, ...]) -> list[Case]:
        """The parts of a case in which exactly one of the branches is true."""
        refined = [(branch, self._possible(self._refine(case, branch, True))) for branch in branches]
        possible = [(branch, parts) for branch, parts in refined if parts]
        cases = []
        for place, (_, parts) in enumerate(possible):
            rivals = [branch for branch, _ in possible[:place] + possible[place + 1 :]]
            cases += self._each(parts, [(Formula("not", rival), True) for rival in rivals])
        return cases

    def _not_one(self, case: Case, branches: tuple[Formula, ...]) -> list[Case]:
        pairs = [all_of(first, second) for place, first in enumerate(branches) for second in branches[:place]]
        return self._refine(case, any_of(all_of(*map(negated, branches)), *pairs), True)


def _opposite(fact: Formula, case: Case) -> Formula | None:
    """What holds where a fact does not, or None if a case can keep the fact as false."""
    kind, value, pointer = fact
    if kind in ("member", "item", "matching", "others", "rest") and value.formula == TRUE:
        return FALSE
    if kind in ("member", "item"):
        is_there = Formula("has", value.key) if kind == "member" else Formula("size", value.key + 1)
        return all_of(is_there, Formula(kind, Entry(value.key, negated(value.formula)), pointer))
    if kind in ("rest", "contains"):
        return Formula("contains" if kind == "rest" else "rest", Entry(value.key, negated(value.formula)), pointer)
    if kind in ("matching", "others") and case.is_closed:
        keys = [key for key in case.keys if speaks_of(fact, key)]
        return any_of(*(negated(Formula("member", Entry(key, value.formula), pointer)) for key in keys))
    if kind in ("matching", "others", "names", "unique") or (kind == "multiple" and case.values is None):
        why = "a value would have to break this keyword for a `oneOf`, `not` or `if`, which cannot be enforced"
        return Formula("refused", why, pointer)
    if kind == "among" and case.type == "number" and case.values is None:
        above = [Formula("from", Bound(number, is_strict=True)) for number in sorted(value)]
        below = [negated(Formula("from", Bound(number, is_strict=False))) for number in sorted(value)]
        return all_of(*map(any_of, above, below))
    return None
