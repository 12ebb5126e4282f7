"""Lark terminals for the scalars of a case."""

import functools
import json
from typing import TYPE_CHECKING, Any

from hf_fastgen.controls.constraints.schema.cases import Case
from hf_fastgen.controls.constraints.schema.characters import any_character, either, literal, verbatim
from hf_fastgen.controls.constraints.schema.numerals import between
from hf_fastgen.controls.constraints.schema.patterns import PatternError, searched
from hf_fastgen.text.calls.notation import JSON_QUOTE, Quote
from hf_fastgen.text.schema.document import SchemaError, TooComplex

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_LONGEST = 2**31 - 1


def quoted(content: str, quote: Quote) -> str:
    return f"/{verbatim(quote.opening)}(?:{content}){verbatim(quote.closing)}/"


def any_string(quote: Quote) -> str:
    return quoted(f"{any_character(quote)}*", quote)


def matching(pattern: str, pointer: str, is_true: bool = True, quote: Quote = JSON_QUOTE) -> str:
    """The strings that have the pattern, or those that have it in no spelling, since an escape could hide it."""
    try:
        found = quoted(searched(pattern, quote, in_any_spelling=not is_true), quote)
    except PatternError as error:
        raise SchemaError(pointer, f"the pattern cannot be enforced: {error}") from None
    return found if is_true else f"~{found}"


def none_of(strings: Any, quote: Quote) -> str:
    return f"~{quoted(either(literal(string, quote, in_any_spelling=True) for string in sorted(strings)), quote)}"


def of_length(case: Case, character: str, quote: Quote) -> str:
    most = "" if case.most is None else min(case.most, _LONGEST)
    return quoted(f"{character}{{{min(case.least, _LONGEST)},{most}}}", quote)


def string_terminal(case: Case, quote: Quote) -> str:
    if case.values is not None:
        return quoted(either(literal(value, quote) for value in sorted(case.values)), quote)
    parts = [matching(fact.value, fact.pointer, True, quote) for fact in case.all("pattern")]
    if not parts or case.least or case.most is not None:
        parts.append(of_length(case, any_character(quote), quote))
    parts += [matching(fact.value, fact.pointer, False, quote) for fact in case.all("pattern", False)]
    return " & ".join([*parts, *(none_of(fact.value, quote) for fact in case.all("among", False))])


def spelled(value: Any, has_python_constants: bool = False) -> str:
    if isinstance(value, str):
        return f'"{literal(value)}"'
    texts = {json.dumps(value), repr(value)} if has_python_constants else {json.dumps(value)}
    if isinstance(value, float) and value.is_integer():  # the only spelling that every validator takes for an integer
        texts = {str(int(value))} if abs(value) < 1e16 else {*texts, str(int(value))}
    return either(map(verbatim, sorted(texts)))


def other_terminal(case: Case, has_python_constants: bool) -> str:
    """For a number, a boolean or null."""
    if case.values is None:
        return between(*case.bounds, case.is_integer)
    return f"/{either(sorted(spelled(value, has_python_constants) for value in case.values))}/"


class _Bytes:
    tokens = [*(bytes([byte]) for byte in range(256)), b"<end>"]
    bos_token_id, eos_token_id, special_token_ids = None, 256, [256]

    def __call__(self, text: bytes) -> list[int]:
        return []


@functools.cache
def _byte_vocabulary() -> "LLTokenizer":
    import llguidance

    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()))


def can_match(body: str, pointer: str, definitions: str = "") -> bool:
    """Whether any text matches a terminal. One that none does would lead a row into a dead end."""
    import llguidance

    rules = f"start: TEXT\nTEXT: {body}\n{definitions}"
    grammar = llguidance.LLMatcher.grammar_from_lark(f'%llguidance {{"no_forcing": true}}\n{rules}')
    limits = llguidance.LLParserLimits(initial_lexer_fuel=10**7, step_lexer_fuel=10**7, verbose_errors=False)
    matcher = llguidance.LLMatcher(_byte_vocabulary(), grammar, log_level=0, limits=limits)
    allowed = matcher.compute_logit_bias()[:256]
    if (problem := matcher.get_error()) and "NoExtension" not in problem:
        raise TooComplex(pointer, f"the value cannot be enforced. llguidance reports: {problem[:300].strip()}")
    return any(allowed) or matcher.is_accepting()
