"""Compiles a JSON schema to a grammar in llguidance's Lark syntax."""

import functools
import itertools
from typing import Any

from hf_fastgen.constraints.schema import scalars
from hf_fastgen.constraints.schema.cases import Case, distinct
from hf_fastgen.constraints.schema.characters import ANY
from hf_fastgen.constraints.schema.document import Document, SchemaError, below
from hf_fastgen.constraints.schema.formulas import KEYWORDS, Formula
from hf_fastgen.constraints.schema.multiples import multiples_of
from hf_fastgen.constraints.schema.rules import Rules, Sequences
from hf_fastgen.constraints.schema.solver import Solver

MAX_SIZE = 100_000  # rules and their alternatives
_MOST_UNIQUE, _MOST_PATTERNS, _MOST_CONTAINED, _MOST_REPEATS = 10, 8, 4, 1_000_000


def lark_of(schema: dict[str, Any]) -> str:
    return _Compiler(schema).compile()


def _punctuation(layout: Any) -> list[str]:
    """By default at most one space, and only after a separator. Given more room, a model may write spaces for ever."""
    layout = layout if isinstance(layout, dict) else {}
    space = r"[ \t\r\n]" if layout.get("whitespace_flexible") else ""
    gap = f"(?:{layout['whitespace_pattern']})?" if layout.get("whitespace_pattern") else space and f"{space}*"
    comma, colon = layout.get("item_separator") or ", ?", layout.get("key_separator") or ": ?"
    separators = [f"{gap}(?:{separator}){gap}" for separator in (comma, colon)]
    marks = [*separators, rf"\[{gap}", rf"{gap}\]", rf"\{{{gap}", rf"{gap}\}}"]
    escapes = {ord(character): rf"\x{ord(character):02x}" for character in "/\r\n"}
    return [f"/{mark.translate(escapes)}/" for mark in marks]


def _subsets(members: Any) -> list[tuple]:
    return [chosen for size in range(len(members) + 1) for chosen in itertools.combinations(members, size)]


class _Compiler:
    def __init__(self, schema: dict[str, Any]) -> None:
        document = Document(schema)
        self._parts, self._solver, self._rules = document.parts, Solver(document), Rules()
        marks = list(map(self._rules.leaf, _punctuation(schema.get("x-guidance"))))
        self._comma, self._colon, self._open_array, self._close_array, self._open_object, self._close_object = marks
        self._can_match = functools.cache(scalars.can_match)

    def compile(self) -> str:
        start = self._value((Formula("schema", "#"),))
        try:
            while self._rules.build_next():
                if self._rules.size > MAX_SIZE:
                    raise SchemaError(self._solver.pointer, "the grammar grows too large")
        except RecursionError:
            raise SchemaError(self._solver.pointer, "references go in a circle, or too deep") from None
        if (text := self._rules.text(start)) is None:
            pointer = self._culprit("#")
            keywords = self._parts[pointer] if isinstance(self._parts[pointer], dict) else ()
            listed = ", ".join(f"`{keyword}`" for keyword in keywords if keyword in KEYWORDS)
            raise SchemaError(pointer, f"no value fits {listed or 'the schema'}")
        return text

    def _culprit(self, pointer: str) -> str:
        """The innermost required property that nothing fits, or else `pointer` itself."""
        required = self._parts[pointer].get("required") if isinstance(self._parts[pointer], dict) else None
        for key in required if isinstance(required, list) else ():
            inner = below(below(pointer, "properties"), key)
            if inner in self._parts and not self._solver.cases((Formula("schema", inner),)):
                return self._culprit(inner)
        return pointer

    def _value(self, formulas: tuple[Formula, ...]) -> str:
        def build() -> Sequences:
            pointer = next((formula.value for formula in formulas if formula.kind == "schema"), "#")
            return [sequence for case in self._solver.cases(formulas) for sequence in self._case(case, pointer)]

        return self._rules.rule(formulas, build)

    def _case(self, case: Case, pointer: str) -> Sequences:
        for fact in case.all("refused"):
            raise SchemaError(fact.pointer, fact.value)
        if case.type == "array":
            return [[self._open_array, self._array(case)]]
        if case.type == "object":
            return [[self._open_object, self._object(case, pointer)]]
        body, terminals = scalars.terminal_of(case), dict[str, str]()
        if case.all("multiple"):
            multiples, terminals = multiples_of(case)
            body = f"({body}) & {multiples}"
            self._rules.size += len(terminals.keys() - self._rules.terminals.keys())
            self._rules.terminals |= terminals
        definitions = "\n".join(map(": ".join, terminals.items()))
        return [[self._rules.leaf(body)]] if not case.facts or self._can_match(body, pointer, definitions) else []

    def _repeated(self, entry: list[str], least: int, most: int | None, close: str) -> Sequences:
        """The end of an array or object, after its first entry."""
        more = self._rules.rule(("more", *entry), lambda: [[self._comma, *entry]])
        limit = "" if most is None else min(most, max(least, _MOST_REPEATS))
        sequences = [[close]] if least <= 0 else []
        return sequences if most == 0 else [*sequences, [f"{more}{{{max(least, 1)},{limit}}}", close]]

    def _array(self, case: Case) -> str:
        if case.all("unique") and (case.most is None or case.most > 1):
            return self._unique_array(case)
        wanted = tuple(dict.fromkeys(case.all("contains")))
        if len(wanted) > _MOST_CONTAINED:
            raise SchemaError(wanted[0].pointer, "too many kinds of items have to be found in one array")
        starts = [fact.value[0] for fact in (*case.all("rest"), *wanted)]
        uniform = max([1, *starts, *(fact.value[0] + 1 for fact in case.all("item"))])  # all alike from here on
        counted = max(uniform, case.least) if case.most is None else case.most
        owner = object()

        def state(count: int, missing: tuple[Formula, ...]) -> str:
            return self._rules.rule((owner, count, missing), lambda: build(count, missing))

        def build(count: int, missing: tuple[Formula, ...]) -> Sequences:
            room = None if case.most is None else case.most - count
            if count >= uniform and not missing:
                return self._repeated([self._value(case.item(count))], case.least - count, room, self._close_array)
            sequences = [[self._close_array]] if count >= case.least and not missing else []
            for found in _subsets([fact for fact in missing if fact.value[0] <= count]) if room != 0 else ():
                item = self._value(distinct([*case.item(count), *(fact.value[1] for fact in found)]))
                rest = state(min(count + 1, counted), tuple(fact for fact in missing if fact not in found))
                sequences.append([*[self._comma] * (count > 0), item, rest])
            return sequences

        return state(0, wanted)

    def _unique_array(self, case: Case) -> str:
        """A rule for each set of the values that have been written."""
        cases = self._solver.cases(case.item(0))
        texts = sorted({scalars.spelled(value) for one in cases for value in one.values or ()})
        is_uniform = not (case.all("item") or case.all("contains") or any(one.value[0] for one in case.all("rest")))
        if not is_uniform or len(texts) > _MOST_UNIQUE or any(one.values is None or one.facts for one in cases):
            problem = f"`uniqueItems` can be enforced only on items that are one of up to {_MOST_UNIQUE} scalars"
            raise SchemaError(case.all("unique")[0].pointer, problem)
        owner = object()

        def state(used: frozenset[str]) -> str:
            return self._rules.rule((owner, used), lambda: build(used))

        def build(used: frozenset[str]) -> Sequences:
            left = [] if len(used) == case.most else [text for text in texts if text not in used]
            comma = [self._comma] if used else []
            sequences = [[*comma, self._rules.leaf(f"/{text}/"), state(used | {text})] for text in left]
            return [*sequences, [self._close_array]] if len(used) >= case.least else sequences

        return state(frozenset())

    def _object(self, case: Case, pointer: str) -> str:
        """The named keys come in order, and then the free ones."""
        keys, required, free = case.keys, case.required, self._free_members(case, pointer)
        if free and case.least > len(required) + 1:
            problem = f"a `minProperties` of {case.least} could be met by repeating a key. List the keys in `required`"
            raise SchemaError(pointer, problem)
        owner = object()
        free_member = self._rules.rule((owner, "free"), lambda: free)
        counted = max(1, case.least) if case.most is None else case.most

        @functools.cache
        def member(key: str) -> list[str]:
            return [self._rules.leaf(f"/{scalars.spelled(key)}/"), self._colon, self._value(case.member(key))]

        def state(place: int, count: int) -> str:
            return self._rules.rule((owner, place, count), lambda: build(place, count))

        def build(place: int, count: int) -> Sequences:
            room = None if case.most is None else case.most - count
            if place == len(keys) and count:
                return self._repeated([free_member], case.least - count, room, self._close_object)
            sequences = []
            if place == len(keys):
                sequences += [[self._close_object]] if case.least <= 0 else []
                return sequences if room == 0 else [*sequences, [free_member, state(place, 1)]]
            if room != 0 and self._solver.allows_key(case, keys[place]):
                rest = state(place + 1, min(count + 1, counted))
                sequences.append([*[self._comma] * (count > 0), *member(keys[place]), rest])
            return sequences if keys[place] in required else [*sequences, [state(place + 1, count)]]

        return state(0, 0)

    def _free_members(self, case: Case, pointer: str) -> Sequences:
        """One for each set of the patterns that a key can match together."""
        if case.is_closed:
            return []
        names = [scalars.quoted(f"{ANY}*")]
        if rules := tuple(fact.value for fact in case.all("names")):
            strings = [one for one in self._solver.cases(rules) if one.type == "string"]
            for fact in (fact for one in strings for fact in one.all("refused")):
                raise SchemaError(fact.pointer, fact.value)
            if not strings:
                return []
            names = [f"({' | '.join(f'({scalars.terminal_of(one)})' for one in strings)})"]
        names += [scalars.none_of(case.keys)] if case.keys else []
        patterns = {fact.value[0]: fact.pointer for fact in case.all("matching")}
        groups: list[tuple[list[str], set[str]]] = [(names, set())]
        for pattern, place in patterns.items():
            inside, outside = scalars.matching(pattern, place), scalars.matching(pattern, place, False)
            split = [([*terms, inside], {*found, pattern}) for terms, found in groups]
            split += [([*terms, outside], found) for terms, found in groups]
            groups = [group for group in split if self._can_match(" & ".join(group[0]), place)]
            if len(groups) > 2**_MOST_PATTERNS:
                raise SchemaError(place, "the patterns of the keys overlap in too many ways")
        sequences = []
        for terms, found in groups:
            if rules and not self._can_match(" & ".join(terms), pointer):
                continue
            formulas = [fact.value[1] for fact in case.all("matching") if fact.value[0] in found]
            formulas += [fact.value[2] for fact in case.all("others") if found.isdisjoint(fact.value[1])]
            sequences.append([self._rules.leaf(" & ".join(terms)), self._colon, self._value(distinct(formulas))])
        return sequences
