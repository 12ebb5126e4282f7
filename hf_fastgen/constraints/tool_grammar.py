"""The grammar of a reply that may call tools, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_fastgen.constraints.grammar import GrammarLogitsProcessor
from hf_fastgen.constraints.grammar_source import source_of
from hf_fastgen.constraints.schema.document import Document
from hf_fastgen.constraints.schema.source import require_size
from hf_fastgen.options.tools import ToolUse
from hf_fastgen.text.call_format import ID_LENGTH, CallFormat, Slot

# With these, a schema may allow keys that its `properties` do not name.
_OPEN_ENDED = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"}
_OPEN_ENDED |= {"allOf", "anyOf", "oneOf", "$ref", "if", "dependencies", "dependentRequired", "dependentSchemas"}


class ToolCallLogitsProcessor(GrammarLogitsProcessor):
    """Holds all rows to one `tool_source`."""

    def __init__(self, source: str, tokenizer: PreTrainedTokenizerBase, prompt_length: int, eos_token_id: Any) -> None:
        self._prepare([("tools", source)], tokenizer, prompt_length, eos_token_id)


def tool_source(
    use: ToolUse, call_format: CallFormat, special_ids: Collection[int], eos_ids: Collection[int], thinks: bool
) -> str:
    """As JSON: the grammar of the reply, and by tool the schemas that it calls `@arguments0` and so on."""
    schemas = {name: _arguments(name, schema, call_format) for name, schema in use.parameters.items()}
    is_parallel = use.is_parallel and use.forced_name is None and call_format.separator is not None
    if use.must_call:
        gap = r"/[ \n]{1,2}/? " if thinks else ""  # after the thought
        rules = [f"start: {gap}{_fixed(call_format.head, call_format)} calls"]
    else:
        rules = _free_text(call_format, special_ids, may_call=use.choice == "auto")
    if use.choice != "none":
        more = f"({_fixed(call_format.separator or '', call_format)} call)*" if is_parallel else ""
        ends = [text for text, token in call_format.tokens.items() if token in eos_ids]
        tail = call_format.tail[: min(map((call_format.tail + "".join(ends)).index, ends), default=None)]
        calls = [_call(name, number, call_format) for number, name in enumerate(schemas)]
        rules += [f"calls: call {more} {_fixed(tail, call_format)}", f"call: {' | '.join(calls)}"]
    lark = "\n".join(['%llguidance {"allow_invalid_utf8": true}', *rules])
    source = json.dumps([lark, {} if use.choice == "none" else schemas], ensure_ascii=False)
    require_size("tools", len(source))
    return source


def _free_text(call_format: CallFormat, special_ids: Collection[int], may_call: bool) -> list[str]:
    """Any bytes and special tokens, until the opener. llguidance keeps the byte FF for itself."""
    opener, token = _literal(call_format.opener), call_format.tokens.get(call_format.opener)
    others = sorted(set(special_ids) - {token})
    rules = [r"BYTES: /[\x00-\xFE]+/", f"special: <[{','.join(map(str, others))}]>" if others else 'special: ""']
    rest = _fixed(call_format.head.lstrip().removeprefix(call_format.opener), call_format)
    call = f"| opened {rest} calls" if may_call else ""
    if token in special_ids:
        return [*rules, f'start: (BYTES | special)* ("" {call})', f"opened: <[{token}]>"]
    before = "BYTES?" if call_format.is_tagged else r"/[ \t\r\n]*/"
    rules += [f"OPENED: {before} {opener}", "TEXT: BYTES & ~(OPENED BYTES?)", "opened[lazy]: OPENED"]
    if not others:  # an empty rule between two texts would let the opener through in halves
        return [*rules, f"start: TEXT? {call}"]
    if call_format.is_tagged:
        return [*rules, f"start: (TEXT? special)* (TEXT? {call})"]
    return [*rules, f"start: special* ((TEXT (special BYTES?)*)? {call})"]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _fixed(text: str, call_format: CallFormat) -> str:
    """An added token has to be written as that token."""
    tokens = call_format.tokens
    pattern = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    pieces = re.split(f"({pattern})", text) if tokens else [text]
    return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else _literal(piece) for piece in pieces if piece)


def _call(name: str, number: int, call_format: CallFormat) -> str:
    slots = {Slot.NAME: _literal(name), Slot.ARGUMENTS: f"@arguments{number}", Slot.ID: f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/"}
    return " ".join(slots[part] if isinstance(part, Slot) else _fixed(part, call_format) for part in call_format.parts)


def _arguments(name: str, schema: Any, call_format: CallFormat) -> dict[str, Any]:
    """The schema of a tool's arguments: an object in the template's layout, with no key that the tool does not take."""
    try:
        if not isinstance(schema, Mapping | None) or (schema or {}).get("type", "object") != "object":
            raise ValueError("they have to be the JSON schema of an object.")
        schema = _with_nulls(json.loads(source_of("json_schema", schema or {"properties": {}})))
    except ValueError as error:
        raise ValueError(f"Cannot use `tools`: in the parameters of {name!r}, {error}") from None
    named, required = schema.get("properties"), schema.get("required", [])
    names_all = isinstance(named, dict) and isinstance(required, list) and all(key in list(named) for key in required)
    if names_all and _OPEN_ENDED.isdisjoint(schema):
        schema["additionalProperties"] = False
    return {"x-guidance": _layout(call_format.sample_arguments), **schema, "type": "object"}


def _layout(sample: str) -> dict[str, str]:
    colon = ": " if ": " in sample else ":"
    if "\n" in sample:
        return {"key_separator": colon, "item_separator": ",", "whitespace_pattern": r"\n[ \t]{0,40}"}
    return {"key_separator": colon, "item_separator": ", " if ", " in sample else ","}


def _with_nulls(schema: dict[str, Any]) -> dict[str, Any]:
    """transformers writes `int | None` with `nullable`, which is no keyword of JSON Schema."""
    for part in Document(schema).parts.values():
        if not isinstance(part, dict) or part.get("nullable") is not True:
            continue
        if isinstance(part.get("type"), str):
            part["type"] = [part["type"]]
        for key, null in {"type": "null", "enum": None, "anyOf": {"type": "null"}}.items():
            if isinstance(part.get(key), list) and null not in part[key]:
                part[key] = [*part[key], null]
    return schema
