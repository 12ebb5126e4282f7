"""Compiles a JSON schema to a grammar in llguidance's Lark syntax."""

import itertools
import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from hf_fastgen.controls.constraints.schema import scalars
from hf_fastgen.controls.constraints.schema.cases import Case, distinct
from hf_fastgen.controls.constraints.schema.characters import literal
from hf_fastgen.controls.constraints.schema.dialect import Dialect, Spelling, punctuation_of
from hf_fastgen.controls.constraints.schema.formulas import FALSE, KEYWORDS, TRUE, Formula
from hf_fastgen.controls.constraints.schema.members import MemberRules, Members
from hf_fastgen.controls.constraints.schema.multiples import multiples_of
from hf_fastgen.controls.constraints.schema.relaxing import MOST_CONTAINED, relaxed
from hf_fastgen.controls.constraints.schema.rules import Rules, Sequences
from hf_fastgen.controls.constraints.schema.solver import Solver
from hf_fastgen.text.calls.notation import Quote
from hf_fastgen.text.schema.document import Document, SchemaError, TooComplex, below

MAX_SIZE = 100_000  # rules and their alternatives
_MOST_UNIQUE = 10  # values that the items of an array with `uniqueItems` may have
_MOST_PATTERNS = 8  # of one object's keys, if all overlap
_MOST_REPEATS = 1_000_000
_MOST_MOVABLE = 40  # required keys of a `json_schema` that may leave their order. Each needs a bit of a parameter


def lark_of(schema: dict[str, Any]) -> str:
    """A grammar whose texts are all valid. Required keys keep the schema's order."""
    return Compiler(schema, Dialect(punctuation_of(schema.get("x-guidance"))), is_for_tool=False).compile()


class ObjectSyntax(NamedTuple):
    """How an object is written, after its opening brace."""

    keys: tuple[Spelling, ...]
    colon: tuple[str, ...]  # empty if it is a part of the key's quote
    value: Callable[[tuple[Formula, ...]], str]  # gives the rule for a value that fits those formulas
    comma: str
    close: str


def _subsets(members: Any) -> list[tuple]:
    return [chosen for size in range(len(members) + 1) for chosen in itertools.combinations(members, size)]


def _unless_refused(case: Case) -> Case:
    for fact in case.all("refused"):
        raise SchemaError(fact.pointer, fact.value)
    return case


def _describes_free_keys(case: Case) -> bool:
    return any(fact.value.formula != TRUE for fact in case.all("matching") + case.all("others"))


def _optional_somewhere(cases: list[Case]) -> set[str]:
    """The keys that one way of fitting an object's schema requires, and that another lets come early.

    Holding such a key to an order would shut out the way that the model meant.
    """
    objects = [case for case in cases if case.type == "object"]
    required_sets = {frozenset(case.required) for case in objects}
    found: set[str] = set()
    for case in objects:
        candidates, required = set(case.keys), case.required
        if not case.is_closed:  # a key that it does not name can come once its own required ones have
            is_early = _describes_free_keys(case)
            candidates.update(*(keys for keys in required_sets if is_early or required <= keys))
        found |= {key for key in candidates - found - required if FALSE not in case.member(key)}
    return found


class Compiler:
    def __init__(self, schema: dict[str, Any], dialect: Dialect, is_for_tool: bool) -> None:
        """For a tool, keys may come in any order, and what cannot be enforced is left to a later check."""
        document = Document(schema)
        self._parts, self._solver, self._rules = document.parts, Solver(document), Rules()
        self._dialect, self._is_for_tool = dialect, is_for_tool
        marks = list(map(self._rules.leaf, dialect.punctuation))
        self._comma, colon, self._open_array, self._close_array, self._open_object, close_object = marks
        keys, colons = ((dialect.bare_key,), ()) if dialect.bare_key else (dialect.strings, (colon,))
        self._syntax = ObjectSyntax(keys, colons, self._value, self._comma, close_object)
        self._can_match = cache(scalars.can_match)

    def _start(self, formulas: tuple[Formula, ...]) -> str:
        return self._value(formulas)

    def compile(self) -> str:
        start = self._start((Formula("schema", "#"),))
        try:
            while self._rules.build_next():
                if self._rules.size > MAX_SIZE:
                    raise TooComplex(self._solver.pointer, "the grammar grows too large")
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

    def _cases(self, formulas: tuple[Formula, ...]) -> list[Case]:
        cases = self._solver.cases(formulas)
        return list(map(relaxed, cases)) if self._is_for_tool else cases

    def _value(self, formulas: tuple[Formula, ...]) -> str:
        return self._rule_by_case(formulas, self._case)

    def _rule_by_case(self, formulas: tuple[Formula, ...], write: Callable[[Case, str, set[str]], Sequences]) -> str:
        def build() -> Sequences:
            pointer = next((formula.value for formula in formulas if formula.kind == "schema"), "#")
            cases = self._cases(formulas)
            movable = _optional_somewhere(cases)
            return [sequence for case in cases for sequence in write(_unless_refused(case), pointer, movable)]

        return self._rules.rule((formulas, write), build)

    def _case(self, case: Case, pointer: str, movable: set[str]) -> Sequences:
        if case.type == "array":
            return [[self._open_array, self._array(case)]]
        if case.type == "object":
            return [[self._open_object, *self._object(case, pointer, movable, self._syntax)]]
        if case.type == "string":
            return self._string(case, pointer, self._dialect.strings)
        return [[self._rules.leaf(body)]] if (body := self._other_scalar(case, pointer)) else []

    def _string(self, case: Case, pointer: str, spellings: tuple[Spelling, ...]) -> Sequences:
        sequences = self._spelled(spellings, partial(scalars.string_terminal, case), pointer, bool(case.facts))
        # These add no text. But from so plain a terminal, llguidance can tell at once that most tokens are allowed.
        for spelling in spellings if case.values is None and not case.facts else ():
            if spelling.safe_characters:
                plain = scalars.of_length(case, spelling.safe_characters, spelling.quote)
                sequences.append([*spelling.before, self._rules.leaf(plain), *spelling.after])
        return sequences

    def _spelled(
        self, spellings: tuple[Spelling, ...], terminal: Callable[[Quote], str], pointer: str, may_be_void: bool
    ) -> Sequences:
        """An alternative for each of the spellings in which some text matches the terminal."""
        sequences = []
        for spelling in spellings:
            body = " & ".join([terminal(spelling.quote), *spelling.limits])
            if not (may_be_void or spelling.limits) or self._can_match(body, pointer):
                sequences.append([*spelling.before, self._rules.leaf(body), *spelling.after])
        return sequences

    def _other_scalar(self, case: Case, pointer: str) -> str | None:
        """The body of the terminal for a number, a boolean or null. None if no text matches it."""
        body, terminals = scalars.other_terminal(case, self._dialect.has_python_constants), dict[str, str]()
        if case.all("multiple"):
            multiples, terminals = multiples_of(case)
            body = f"({body}) & {multiples}"
            self._rules.size += len(terminals.keys() - self._rules.terminals.keys())
            self._rules.terminals |= terminals
        definitions = "\n".join(map(": ".join, terminals.items()))
        return body if not case.facts or self._can_match(body, pointer, definitions) else None

    def _more_items(self, item: str, least: int, most: int | None) -> Sequences:
        """The end of an array, after its first item."""
        more = self._rules.rule(("more", item), lambda: [[self._comma, item]])
        limit = "" if most is None else min(most, max(least, _MOST_REPEATS))
        sequences = [[self._close_array]] if least <= 0 else []
        return sequences if most == 0 else [*sequences, [f"{more}{{{max(least, 1)},{limit}}}", self._close_array]]

    def _array(self, case: Case) -> str:
        if case.all("unique") and (case.most is None or case.most > 1):
            if (texts := self._listed_items(case)) is not None:
                return self._unique_array(case, texts)
            if not self._is_for_tool:
                problem = f"`uniqueItems` can be enforced only on items that are one of up to {_MOST_UNIQUE} scalars"
                raise SchemaError(case.all("unique")[0].pointer, problem)
        wanted = tuple(dict.fromkeys(case.all("contains")))
        if len(wanted) > MOST_CONTAINED:
            raise SchemaError(wanted[0].pointer, "too many kinds of items have to be found in one array")
        starts = [fact.value.key for fact in (*case.all("rest"), *wanted)]
        uniform = max([1, *starts, *(fact.value.key + 1 for fact in case.all("item"))])  # all alike from here on
        counted = max(uniform, case.least) if case.most is None else case.most
        owner = object()

        def state(count: int, missing: tuple[Formula, ...]) -> str:
            return self._rules.rule((owner, count, missing), lambda: build(count, missing))

        def build(count: int, missing: tuple[Formula, ...]) -> Sequences:
            room = None if case.most is None else case.most - count
            if count >= uniform and not missing:
                return self._more_items(self._value(case.item(count)), case.least - count, room)
            sequences = [[self._close_array]] if count >= case.least and not missing else []
            if room == 0:
                return sequences
            comma = [self._comma] if count else []
            for found in _subsets([fact for fact in missing if fact.value.key <= count]):
                item = self._value(distinct([*case.item(count), *(fact.value.formula for fact in found)]))
                rest = state(min(count + 1, counted), tuple(fact for fact in missing if fact not in found))
                sequences.append([*comma, item, rest])
            return sequences

        return state(0, wanted)

    def _listed_items(self, case: Case) -> list[str] | None:
        """The JSON of each of an array's items, if all come from one short list."""
        cases = self._solver.cases(case.item(0))
        by_spelling = {scalars.spelled(value): json.dumps(value) for item in cases for value in item.values or ()}
        texts = sorted(by_spelling.values())
        is_uniform = not (case.all("item") or case.all("contains") or any(fact.value.key for fact in case.all("rest")))
        is_listed = all(item.values is not None and not item.facts for item in cases)
        return texts if is_uniform and is_listed and len(texts) <= _MOST_UNIQUE else None

    def _unique_array(self, case: Case, texts: list[str]) -> str:
        """The items of an array with `uniqueItems`. It has a rule for each set of the values that have been written."""
        owner = object()

        def state(used: frozenset[str]) -> str:
            return self._rules.rule((owner, used), lambda: build(used))

        def build(used: frozenset[str]) -> Sequences:
            left = [] if len(used) == case.most else [text for text in texts if text not in used]
            comma = [self._comma] if used else []
            sequences = [[*comma, self._value((Formula("const", text),)), state(used | {text})] for text in left]
            return [*sequences, [self._close_array]] if len(used) >= case.least else sequences

        return state(frozenset())

    def _object(self, case: Case, pointer: str, movable: set[str], syntax: ObjectSyntax) -> list[str]:
        """What follows the opening brace."""
        required = case.required
        members = Members(least=max(case.least - len(required), 0))
        is_full = case.most == len(required)
        for key in case.keys:
            if key not in required:
                members.optional += [] if is_full else [self._member(case, key, syntax)]
            elif self._is_for_tool or (key in movable and len(members.required) < _MOST_MOVABLE):
                members.required.append(self._member(case, key, syntax))
            else:
                members.in_order.append(self._member(case, key, syntax))
        if not is_full and (free := self._free_members(case, pointer, syntax)):
            members.free = [self._rules.rule(object(), lambda: free)]
            # A model that has not seen the schema would make up keys for ever, and never come to the required ones.
            members.free_waits = not (self._is_for_tool or _describes_free_keys(case))
        if case.most is not None and (members.free or case.most - len(required) < len(members.optional)):
            members.most = min(case.most - len(required), _MOST_REPEATS)
        if members.least > 1 and (members.free or members.forgotten):
            if not self._is_for_tool:
                problem = f"a `minProperties` of {case.least} could be met by repeating a key"
                raise SchemaError(pointer, f"{problem}. List the keys in `required`")
            members.least = 1
        return MemberRules(self._rules, members, syntax.comma, syntax.close).symbols()

    def _member(self, case: Case, key: str, syntax: ObjectSyntax) -> str:
        """The rule for a named key with its value."""
        formulas = case.member(key) if self._solver.allows_key(case, key) else (FALSE,)

        def build() -> Sequences:
            keys = self._spelled(syntax.keys, lambda quote: scalars.quoted(literal(key, quote), quote), "#", False)
            return [[*symbols, *syntax.colon, syntax.value(formulas)] for symbols in keys]

        return self._rules.rule(("member", key, formulas, syntax.value), build)

    def _free_members(self, case: Case, pointer: str, syntax: ObjectSyntax) -> Sequences:
        """The members whose keys are not named."""
        sequences = []
        for spelling in () if case.is_closed else syntax.keys:
            for terms, found in self._free_keys(case, pointer, spelling):
                formulas = [fact.value.formula for fact in case.all("matching") if fact.value.key in found]
                formulas += [fact.value.formula for fact in case.all("others") if found.isdisjoint(fact.value.patterns)]
                key = [*spelling.before, self._rules.leaf(" & ".join(terms)), *spelling.after]
                sequences.append([*key, *syntax.colon, syntax.value(distinct(formulas))])
        return sequences

    def _free_keys(self, case: Case, pointer: str, spelling: Spelling) -> list[tuple[list[str], set[str]]]:
        """For each set of patterns that one key can match: the terminals that all match such a key, and that set."""
        quote = spelling.quote
        names = [scalars.any_string(quote)]
        if rules := tuple(fact.value for fact in case.all("names")):
            strings = [_unless_refused(name) for name in self._cases(rules) if name.type == "string"]
            if not strings:
                return []
            names = [f"({' | '.join(f'({scalars.string_terminal(string, quote)})' for string in strings)})"]
        names += [scalars.none_of(case.keys, quote)] if case.keys else []
        patterns = {fact.value.key: fact.pointer for fact in case.all("matching")}
        groups: list[tuple[list[str], set[str]]] = [([*names, *spelling.limits], set())]
        for pattern, place in patterns.items():
            inside, outside = (scalars.matching(pattern, place, is_true, quote) for is_true in (True, False))
            split = [([*terms, inside], {*found, pattern}) for terms, found in groups]
            split += [([*terms, outside], found) for terms, found in groups]
            groups = [(terms, found) for terms, found in split if self._can_match(" & ".join(terms), place)]
            if len(groups) > 2**_MOST_PATTERNS:
                raise TooComplex(place, "the patterns of the keys overlap in too many ways")
        return [(terms, found) for terms, found in groups if not rules or self._can_match(" & ".join(terms), pointer)]
