"""The grammar of one tool's arguments, as a JSON object or one by one."""

from dataclasses import dataclass, replace
from typing import Any

from hf_fastgen.controls.constraints.schema import scalars
from hf_fastgen.controls.constraints.schema.cases import Case
from hf_fastgen.controls.constraints.schema.compiler import Compiler, ObjectSyntax
from hf_fastgen.controls.constraints.schema.dialect import Dialect, Spelling, punctuation_of
from hf_fastgen.controls.constraints.schema.formulas import Formula
from hf_fastgen.controls.constraints.schema.rules import Sequences
from hf_fastgen.controls.constraints.tools.symbols import ANY, PUNCTUATION, Symbols, literal
from hf_fastgen.text.calls.notation import ArgumentList
from hf_fastgen.text.schema.document import TooComplex

_JSON = Dialect(tuple(PUNCTUATION.values()))


@dataclass(frozen=True)
class ListSyntax:
    """An `ArgumentList` in Lark."""

    key: Spelling
    strings: tuple[Spelling, ...]
    other: Spelling
    dialect: Dialect
    separator: str
    close: str

    @classmethod
    def of(cls, arguments: ArgumentList, symbols: Symbols) -> "ListSyntax":
        notation = arguments.notation
        bare_key = symbols.key(notation.bare_key, "}") if notation.bare_key else None
        return cls(
            symbols.key(arguments.key, arguments.close),
            symbols.spellings(arguments.quotes),
            symbols.spelling(arguments.other),
            Dialect(_JSON.punctuation, symbols.spellings(notation.quotes), bare_key, notation.has_python_constants),
            symbols.fixed(arguments.separator),
            symbols.fixed(arguments.close),
        )


def lark_of_arguments(schema: dict[str, Any], syntax: ListSyntax | None = None) -> str:
    """A grammar for a tool's arguments, in any order. It leaves to a later check what it cannot enforce."""
    dialect = syntax.dialect if syntax else _JSON
    if "x-guidance" in schema:
        dialect = replace(dialect, punctuation=punctuation_of(schema["x-guidance"]))

    def compiled(wanted: dict[str, Any]) -> str:
        return (_ListCompiler(wanted, dialect, syntax) if syntax else Compiler(wanted, dialect, True)).compile()

    try:
        return compiled(schema)
    except TooComplex:
        return compiled({"type": "object"})


class _ListCompiler(Compiler):
    """Writes the outermost object as a list of arguments."""

    def __init__(self, schema: dict[str, Any], dialect: Dialect, syntax: ListSyntax) -> None:
        super().__init__(schema, dialect, is_for_tool=True)
        self._list = syntax

    def _start(self, formulas: tuple[Formula, ...]) -> str:
        comma, close = map(self._fixed, (self._list.separator, self._list.close))
        syntax = ObjectSyntax((self._list.key,), (), self._argument, comma, close)
        return self._rule_by_case(formulas, lambda *case: [self._object(*case, syntax)])  # type: ignore[call-arg]

    def _fixed(self, symbols: str) -> str:
        return self._rules.rule(symbols, lambda: [[symbols] if symbols else []])

    def _argument(self, formulas: tuple[Formula, ...]) -> str:
        def build() -> Sequences:
            return [[self._rule_by_case(formulas, self._argument_case)], *self._unchecked_containers(formulas)]

        return self._rules.rule(("argument", formulas), build)

    def _argument_case(self, case: Case, pointer: str, movable: set[str]) -> Sequences:
        if case.type == "string":
            return self._string(case, pointer, self._list.strings)
        other = self._list.other
        opening, closing = ([literal(text)] if text else [] for text in (other.quote.opening, other.quote.closing))
        if case.type in ("array", "object"):
            values = [[*opening, *value, *closing] for value in self._case(case, pointer, movable)]
        elif body := self._other_scalar(case, pointer):  # in one terminal, which a string cannot outrun
            values = [[self._rules.leaf(" ".join([*opening, f"({body})", *closing]))]]
        else:
            values = []
        return [[*other.before, *value, *other.after] for value in values]

    def _unchecked_containers(self, formulas: tuple[Formula, ...]) -> Sequences:
        """Where a string without quotes may begin with a bracket, llguidance takes a list or an object for that string.

        So that none is held to the string's limits, any text may follow the bracket.
        """
        cases, other = self._cases(formulas), self._list.other
        if all((spelling.before, spelling.quote) != (other.before, other.quote) for spelling in self._list.strings):
            return []
        strings = [scalars.string_terminal(case, other.quote) for case in cases if case.type == "string"]
        sequences = []
        for json_type, bracket in {"array": r"\[", "object": r"\{"}.items():
            text = scalars.quoted(f"{bracket}{ANY}*", other.quote)
            is_allowed = any(case.type == json_type for case in cases)
            if is_allowed and any(self._can_match(f"{string} & {text}", "#") for string in strings):
                sequences.append([*other.before, self._rules.leaf(" & ".join([text, *other.limits])), *other.after])
        return sequences
