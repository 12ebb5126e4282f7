"""Checks a JSON schema, a regular expression or a grammar, and has llguidance compile it."""

import enum
import importlib.util
import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase

from hf_fastgen.controls.constraints.grammar import gbnf
from hf_fastgen.controls.constraints.schema import compiler
from hf_fastgen.controls.constraints.schema.source import require_size, schema_text
from hf_fastgen.controls.constraints.tools.source import ToolSource
from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.text.token_text import UNKNOWN, TokenText, fingerprint
from hf_fastgen.utils.bounded_cache import BoundedCache

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_MARKS = 10_000
# A class of Unicode is compiled anew wherever it is written. For each kind: its name, its pattern and its limit.
_CLASSES = (
    (r"classes such as \w", re.compile(r"\\[wWdDpP]"), 10_000),
    (r"classes such as . or \s", re.compile(r"\\[sS]|(?<!\\)\."), 100_000),
)
_IGNORES_CASE = re.compile(r"\(\?[a-z]{0,5}i")
_MAX_CASELESS = 100_000
# llguidance recurses along references, and a full stack ends the process. Each level takes one of these marks at least.
_MARKS = "([{:?*+"
_STACK_BYTES = 2**27
_STACK_LOCK = threading.Lock()
# Sets of tokens that llguidance allows all at once where it can. Unlike its own, these also fit between tags or in ''.
_SLICES = [r"[ \n\r\t]+", *(rf"""[^"'<\\\x00-\x1F\x7F]{count}""" for count in ("{1,10}", "{1,30}", "+"))]
_INLINE_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}

VOCABULARIES: BoundedCache["LLTokenizer"] = BoundedCache(4)
MATCHERS: BoundedCache["LLMatcher"] = BoundedCache(64)


class Lead(enum.Enum):
    """What comes before a grammar's own text, in Lark."""

    NOTHING = ""
    SPACE = '" "'  # which decoding drops
    GAP = r"/[ \n]{1,2}/?"  # between a thought and JSON
    OPEN_THOUGHT = " "  # nothing, but a tool's call lies within a thought, which may go on after it


def _regex_text(value: str | re.Pattern) -> str:
    if isinstance(value, str):  # which may be a file's whole text
        text = value.removeprefix("\ufeff")
        line = text.removesuffix("\n").removesuffix("\r") if text.endswith("\n") else text
        is_escaped = (len(line) - len(line.rstrip("\\"))) % 2
        return text if is_escaped else line
    if not isinstance(value.pattern, str) or value.flags & re.ASCII:
        raise ValueError("`regex` cannot be a pattern of bytes or have the flag ASCII. Write [0-9] for \\d.")
    flags = "".join(letter for flag, letter in _INLINE_FLAGS.items() if value.flags & flag)
    if value.pattern.startswith("\ufeff") or value.pattern.endswith("\n"):  # in a group, they outlast a saved config
        return f"(?{flags}:{value.pattern})"
    return f"(?{flags}){value.pattern}" if flags else value.pattern


def source_of(name: str, value: Any) -> str:
    """An option's value as the text that a saved config holds."""
    OPTIONS[name].require(value)
    if name == "json_schema":
        value = schema_text(value)
    elif name == "regex":
        value = _regex_text(value)
    require_size(name, len(value))
    for kind, pattern, limit in () if name == "json_schema" else _CLASSES:  # a schema's compiler has its own limits
        if (count := len(pattern.findall(value))) > limit:
            raise ValueError(f"`{name}` has {count:,} {kind}, but the limit is {limit:,}. Repeat one with {{n}}.")
    if name == "regex" and len(value) > _MAX_CASELESS and _IGNORES_CASE.search(value):  # each letter is a class then
        raise ValueError(f"`regex` ignores case, so its limit is {_MAX_CASELESS:,} characters.")
    if (marks := sum(map(value.count, _MARKS))) > MAX_MARKS:
        raise ValueError(f"`{name}` has {marks:,} of the characters {_MARKS}, but the limit is {MAX_MARKS:,}.")
    return value


class _Vocabulary:
    """What llguidance asks of a tokenizer. It gets the bytes that `texts` is made of, so the two agree."""

    bos_token_id = None

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        token_text = TokenText(tokenizer)
        # The last is an EOS of its own. A call's EOS tokens are let through by us, so they need no other table.
        self.tokens = [b"" if text == UNKNOWN else text for text in token_text.of_all_tokens()] + [b"<end>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [*token_text.special_ids, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []  # it tokenizes only the text that it forces, and that is turned off


def _definition(name: str, source: str | ToolSource, lead: Lead) -> str:
    import llguidance

    inner = []  # the grammars that this one refers to
    if isinstance(source, ToolSource):
        definition = source.of_thought if lead is Lead.OPEN_THOUGHT else source.of_reply
        inner = [{"name": key, "lark_grammar": text} for key, text in source.inner_grammars().items()]
    elif name == "regex":
        definition = llguidance.LLMatcher.grammar_from_regex(source)
    elif name == "json_schema":
        definition = compiler.lark_of(json.loads(source))
    else:
        source = source.lstrip("\ufeff")
        definition = gbnf.lark_of(source) if gbnf.is_gbnf(source) else llguidance.LLMatcher.grammar_from_lark(source)
    body = json.loads(definition)["grammars"][0] if definition.startswith("{") else {"lark_grammar": definition}
    # Forcing would allow one tokenization of a fixed text, which a ban may rule out.
    start = f'%llguidance {{"no_forcing": true}}\nstart: {lead.value} @body'
    return json.dumps({"grammars": [{"lark_grammar": start}, {**body, "name": "body"}, *inner]})


def _on_large_stack(function: Callable[[], "LLMatcher"]) -> "LLMatcher":
    with ThreadPoolExecutor(1) as pool:
        with _STACK_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(function)  # which starts the thread
            finally:
                threading.stack_size(usual)
        return result.result()


def matcher_of(
    name: str, source: str | ToolSource, tokenizer: PreTrainedTokenizerBase, lead: Lead = Lead.NOTHING
) -> "LLMatcher":
    """A matcher at the start of the text, which is shared: copy it."""
    for package in ("llguidance", "jsonschema") if name == "tools" else ("llguidance",):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f'`{name}` needs {package}. Install it with `pip install "hf_fastgen[structured]"`.')
    import llguidance

    def compile_() -> "LLMatcher":
        try:
            definition = _definition(name, source, lead)
        except ValueError as error:
            raise ValueError(f"Cannot use `{name}`: {str(error)[:1000]}") from None
        # Well above llguidance's own, which a wide object or a grammar of single characters would meet while decoding.
        limits = llguidance.LLParserLimits(
            max_items_in_row=200_000,
            step_max_items=50_000_000,
            step_lexer_fuel=5_000_000,
            initial_lexer_fuel=5_000_000,
            verbose_errors=False,
        )
        matcher = llguidance.LLMatcher(vocabulary, definition, log_level=0, limits=limits)
        matcher.compute_bitmask()  # which fails if no token can begin the text
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise ValueError(f"Cannot use `{name}`: {explained(problem)}")
        return matcher

    vocabulary = vocabulary_of(tokenizer)
    return MATCHERS.get((name, source, fingerprint(tokenizer), lead), lambda: _on_large_stack(compile_))


def vocabulary_of(tokenizer: PreTrainedTokenizerBase) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    def build() -> "LLTokenizer":
        return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)), slices=_SLICES)

    return VOCABULARIES.get(fingerprint(tokenizer), build)


def explained(problem: str) -> str:
    if "NoExtension" in problem:
        return "the tokenizer has no token for the text that has to come next."
    return f"llguidance reports: {problem[:1000].strip()}"
