"""Checks a JSON schema, a regular expression or a grammar, and has llguidance compile it."""

import importlib.util
import json
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase

from hf_fastgen.text.token_text import UNKNOWN, TokenText, fingerprint
from hf_fastgen.utils.bounded_cache import BoundedCache
from hf_fastgen.utils.options import OPTIONS

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_CHARACTERS, MAX_NESTING, MAX_MARKS = 1_000_000, 100, 10_000
# llguidance recurses along references, and a full stack ends the process. Each level takes one of these marks at least.
_MARKS, _STACK_BYTES = "([{:?*+", 2**27
_STACK_LOCK = threading.Lock()
# At most one space, and only after a separator. Given more room, a model may write white space for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INLINE_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}

VOCABULARIES: BoundedCache["LLTokenizer"] = BoundedCache(4)
MATCHERS: BoundedCache["LLMatcher"] = BoundedCache(64)


def _require_size(name: str, size: int) -> None:
    if size > MAX_CHARACTERS:
        raise ValueError(f"`{name}` is longer than the limit of {MAX_CHARACTERS:,} characters.")


def _require_distinct_keys(part: Any) -> None:
    """llguidance counts a key that is written twice as two properties."""
    if isinstance(part, Mapping) and isinstance(least := part.get("minProperties"), int):
        has_free_keys = part.get("additionalProperties") is not False or "patternProperties" in part
        required = part.get("required")
        if has_free_keys and least > 1 + (len(required) if isinstance(required, list | tuple) else 0):
            raise ValueError(
                f"Cannot use `json_schema`: a `minProperties` of {least} could be met by repeating a key. "
                "List the keys in `required`."
            )


def _require_bounds(schema: Any) -> None:
    """Level by level, so that it also ends soon on a dict that holds itself, or one part many times."""
    level, size = [schema], 0
    for _ in range(MAX_NESTING + 1):
        for part in level:
            _require_distinct_keys(part)
        parts = [part.values() if isinstance(part, Mapping) else part for part in level]
        _require_size("json_schema", size := size + sum(map(len, parts)))
        if not (level := [item for part in parts for item in part if isinstance(item, Mapping | list | tuple)]):
            return
    raise ValueError(f"`json_schema` is nested deeper than the limit of {MAX_NESTING} levels.")


def _plain_dict(value: Any) -> dict:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r}")
    return dict(value)


def _schema_text(schema: Any) -> str:
    if isinstance(schema, str):
        _require_size("json_schema", len(schema))
        try:
            schema = json.loads(schema.lstrip("\ufeff"))
        except RecursionError:
            raise ValueError(f"`json_schema` is nested deeper than the limit of {MAX_NESTING} levels.") from None
        except ValueError as error:
            raise ValueError(f"`json_schema` is not valid JSON: {error}.") from None
    elif isinstance(schema, type):
        schema = schema.model_json_schema()  # type: ignore[attr-defined]
    if not isinstance(schema, Mapping):
        raise ValueError(f"`json_schema` has to be a JSON object, but is a {type(schema).__name__}.")
    _require_bounds(schema)
    try:
        return json.dumps(schema, ensure_ascii=False, allow_nan=False, default=_plain_dict)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`json_schema` is not valid JSON: {error}.") from None


def source_of(name: str, value: Any) -> str:
    """An option's value as the text that a saved config holds."""
    OPTIONS[name].require(name, value)
    if name == "json_schema":
        value = _schema_text(value)
    elif isinstance(value, re.Pattern):
        if not isinstance(value.pattern, str) or value.flags & re.ASCII:
            raise ValueError("`regex` cannot be a pattern of bytes or have the flag ASCII. Write [0-9] for \\d.")
        flags = "".join(letter for flag, letter in _INLINE_FLAGS.items() if value.flags & flag)
        value = f"(?{flags}){value.pattern}" if flags else value.pattern
    _require_size(name, len(value))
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


def _definition(name: str, source: str, has_space: bool) -> str:
    import llguidance

    if name == "json_schema":
        definition = llguidance.LLMatcher.grammar_from_json_schema(source, defaults=_JSON_LAYOUT)  # type: ignore[arg-type]
    elif name == "regex":
        definition = llguidance.LLMatcher.grammar_from_regex(source)
    else:
        definition = llguidance.grammar_from("grammar", source.lstrip("\ufeff"))
    body = json.loads(definition)["grammars"][0] if definition.startswith("{") else {"lark_grammar": definition}
    # Forcing would allow one tokenization of a fixed text, which a ban may rule out.
    start = '%llguidance {"no_forcing": true}\nstart: ' + '" " ' * has_space + "@body"
    return json.dumps({"grammars": [{"lark_grammar": start}, {**body, "name": "body"}]})


def _on_large_stack(function: Callable[[], "LLMatcher"]) -> "LLMatcher":
    with ThreadPoolExecutor(1) as pool:
        with _STACK_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(function)  # which starts the thread
            finally:
                threading.stack_size(usual)
        return result.result()


def matcher_of(name: str, source: str, tokenizer: PreTrainedTokenizerBase, has_space: bool) -> "LLMatcher":
    """A matcher at the start of the text, which is shared: copy it. With `has_space`, a space comes first."""
    if importlib.util.find_spec("llguidance") is None:
        raise ImportError(f'`{name}` needs llguidance. Install it with `pip install "hf_fastgen[structured]"`.')
    import llguidance

    def compile_() -> "LLMatcher":
        try:
            definition = _definition(name, source, has_space)
        except ValueError as error:
            raise ValueError(f"Cannot use `{name}`: {str(error)[:1000]}") from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(vocabulary, definition, log_level=0, limits=limits)
        matcher.compute_bitmask()  # which fails if no token can begin the text
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise ValueError(f"Cannot use `{name}`: {explained(problem)}")
        return matcher

    key = fingerprint(tokenizer)
    vocabulary = VOCABULARIES.get(
        key, lambda: llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer)))
    )
    return MATCHERS.get((name, source, key, has_space), lambda: _on_large_stack(compile_))


def explained(problem: str) -> str:
    if "NoExtension" in problem:
        return "the tokenizer has no token for the text that has to come next."
    return f"llguidance reports: {problem[:1000].strip()}"
