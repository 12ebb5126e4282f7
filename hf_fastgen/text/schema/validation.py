"""Checks a finished value against a schema. jsonschema does that, and reads each keyword as our grammars do."""

import contextlib
import copy
import functools
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any
from urllib.parse import quote

import regex

from hf_fastgen.text.schema.document import Document, SchemaError
from hf_fastgen.text.schema.formats import FORMATS

_MOST_SECONDS = 2  # a pattern that backtracks could keep a server's core busy for good


def is_found(pattern: str, text: str, pointer: str = "#") -> bool:
    pattern = re.sub(r"\\[xu]\{(\w+)\}", lambda code: rf"\U{code[1]:0>8}", pattern)
    try:
        return regex.search(pattern, text, timeout=_MOST_SECONDS) is not None
    except TimeoutError:
        raise SchemaError(pointer, f"the pattern takes over {_MOST_SECONDS} seconds to search for") from None
    except regex.error as error:
        raise SchemaError(pointer, f"the pattern is not valid: {error}") from None


def is_multiple(value: float, divisor: float) -> bool:
    """Divides in decimals, so that 0.07 is a multiple of 0.01."""
    return Fraction(repr(value)) % Fraction(repr(divisor)) == 0


def why_invalid(value: Any, schema: dict[str, Any]) -> str | None:
    """A sentence that says where and how the value breaks the schema, or None if it fits."""
    from jsonschema.exceptions import best_match
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    validator = _validator_class()(_with_plain_references(schema), registry=Registry())  # which fetches nothing
    try:
        error = best_match(validator.iter_errors(value))
    except (Unresolvable, RecursionError, re.error, ValueError) as problem:
        return f"It could not be checked: {problem}"
    return None if error is None else f"At {error.json_path}, {error.message}."


def _with_plain_references(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy in which each `$ref` is a pointer from the root, and no part chooses a draft or a base of its own."""
    schema = copy.deepcopy(schema)
    document = Document(schema)
    for pointer, part in document.parts.items():
        if not isinstance(part, dict):
            continue
        if isinstance(part.get("$ref"), str):
            with contextlib.suppress(SchemaError):  # one that is in use has been refused before decoding
                part["$ref"] = quote(document.target(f"{pointer}/$ref"), safe="#/")
        for keyword in ("$id", "$schema"):
            if isinstance(part.get(keyword), str):
                del part[keyword]
    return schema


@functools.cache
def _validator_class() -> Any:
    """A validator of the newest draft that also knows the older drafts' keywords."""
    import jsonschema

    draft4, draft2019 = jsonschema.Draft4Validator.VALIDATORS, jsonschema.Draft201909Validator.VALIDATORS
    newest = jsonschema.Draft202012Validator.VALIDATORS

    def pattern(validator: Any, wanted: str, value: Any, schema: dict) -> Iterator[Exception]:
        if isinstance(value, str) and not is_found(wanted, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {wanted!r}")

    def format_(validator: Any, name: str, value: Any, schema: dict) -> Iterator[Exception]:
        if isinstance(value, str) and name in FORMATS and not regex.fullmatch(FORMATS[name], value):
            yield jsonschema.ValidationError(f"{value!r} does not have the format {name!r}")

    def multiple_of(validator: Any, divisor: float, value: Any, schema: dict) -> Iterator[Exception]:
        if validator.is_type(value, "number") and not is_multiple(value, divisor):
            yield jsonschema.ValidationError(f"{value!r} is not a multiple of {divisor}")

    def older_if(keyword: str, older: dict[str, Any], sign: str, kind: type) -> Any:
        """A check that gives `keyword` its `older` meaning where the keyword `sign` has a value of that `kind`."""

        def check(validator: Any, wanted: Any, value: Any, schema: dict) -> Iterator[Exception]:
            draft = older if isinstance(schema.get(sign), kind) else newest
            if keyword in draft:
                yield from draft[keyword](validator, wanted, value, schema)

        return check

    keywords = {"pattern": pattern, "format": format_, "multipleOf": multiple_of}
    keywords |= {"dependencies": draft4["dependencies"], "$recursiveRef": draft2019["$recursiveRef"]}
    for keyword in ("items", "additionalItems", "unevaluatedItems"):
        keywords[keyword] = older_if(keyword, draft2019, "items", list)
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        keywords |= {keyword: older_if(keyword, draft4, flag, bool) for keyword in (bound, flag)}
    return jsonschema.validators.extend(jsonschema.Draft202012Validator, keywords)
