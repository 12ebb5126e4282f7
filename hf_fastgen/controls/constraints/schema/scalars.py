"""Lark terminals for the scalars of a case."""

import functools
import json
from typing import TYPE_CHECKING, Any

from hf_fastgen.controls.constraints.schema.cases import Case
from hf_fastgen.controls.constraints.schema.characters import ANY, either, literal
from hf_fastgen.controls.constraints.schema.numerals import between
from hf_fastgen.controls.constraints.schema.patterns import PatternError, searched
from hf_fastgen.text.schema.document import SchemaError, TooComplex

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_LONGEST = 2**31 - 1


def quoted(content: str) -> str:
    return f'/"{content}"/'


def matching(pattern: str, pointer: str, is_true: bool = True) -> str:
    """The strings that have the pattern, or those that have it in no spelling, since an escape could hide it."""
    try:
        return quoted(searched(pattern)) if is_true else f"~{quoted(searched(pattern, in_any_spelling=True))}"
    except PatternError as error:
        raise SchemaError(pointer, f"the pattern cannot be enforced: {error}") from None


def none_of(strings: Any) -> str:
    return f"~{quoted(either(literal(string, in_any_spelling=True) for string in sorted(strings)))}"


def spelled(value: Any) -> str:
    if isinstance(value, str):
        return f'"{literal(value)}"'
    texts = {json.dumps(value)}
    if isinstance(value, float) and value.is_integer():  # the only spelling that every validator takes for an integer
        texts = {str(int(value))} if abs(value) < 1e16 else {*texts, str(int(value))}
    return either(text.replace(".", r"\.").replace("+", r"\+") for text in sorted(texts))


def terminal_of(case: Case) -> str:
    if case.values is not None:
        return f"/{either(sorted(map(spelled, case.values)))}/"
    if case.type == "number":
        return between(*case.bounds, case.is_integer)
    parts = [matching(fact.value, fact.pointer) for fact in case.all("pattern")]
    if not parts or case.least or case.most is not None:
        most = "" if case.most is None else min(case.most, _LONGEST)
        parts.append(quoted(f"{ANY}{{{min(case.least, _LONGEST)},{most}}}"))
    parts += [matching(fact.value, fact.pointer, False) for fact in case.all("pattern", False)]
    return " & ".join([*parts, *(none_of(fact.value) for fact in case.all("among", False))])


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
    return any(allowed)
