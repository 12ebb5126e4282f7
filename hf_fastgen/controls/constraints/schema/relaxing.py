"""Leaves out of a case what no grammar can enforce. That only widens it, so no valid value is lost."""

from dataclasses import replace

from hf_fastgen.controls.constraints.schema import scalars
from hf_fastgen.controls.constraints.schema.cases import Case
from hf_fastgen.controls.constraints.schema.formulas import Formula
from hf_fastgen.controls.constraints.schema.multiples import multiples_of
from hf_fastgen.text.schema.document import SchemaError
from hf_fastgen.text.schema.validation import is_found

MOST_CONTAINED = 4  # kinds of items that have to be found in one array


def relaxed(case: Case) -> Case:
    return replace(case, facts=tuple((fact, is_true) for fact, is_true in case.facts if _is_enforced(fact, case)))


def _is_enforced(fact: Formula, case: Case) -> bool:
    if fact.kind == "pattern":
        return _can_compile(fact.value, fact.pointer)
    if fact.kind == "matching":
        return _can_compile(fact.value.key, fact.pointer)
    if fact.kind == "others":  # which keys those are depends on the patterns
        return all(_can_compile(pattern, fact.pointer) for pattern in fact.value.patterns)
    if fact.kind == "contains":
        return fact in case.all("contains")[:MOST_CONTAINED]
    if fact.kind == "multiple":
        try:
            multiples_of(case)
        except SchemaError:
            return False
    return fact.kind != "refused"


def _can_compile(pattern: str, pointer: str) -> bool:
    try:
        scalars.matching(pattern, pointer)
    except SchemaError:
        is_found(pattern, "", pointer)  # raises if it could not be checked afterwards either
        return False
    return True
