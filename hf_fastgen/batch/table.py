"""Writes a run's results as CSV, with the input's columns and the replies."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hf_fastgen.batch.delimited import distinct_names
from hf_fastgen.batch.records import Entry

_ALWAYS_THERE = "reply", "finish_reason", "error"
_OPTIONAL = "reasoning", "tool_calls"  # where any reply has them
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


def csv_lines(entries: Iterable[Entry], records: Callable[[], Iterator[dict[str, Any]]]) -> Iterator[bytes]:
    """`records()` yields the line of OpenAI's output for each entry. Both are read twice, first for the header."""
    inputs = list(dict.fromkeys(name for entry in entries for name in entry.cells))
    filled = {name for record in records() for reply in _replies(record) for name in reply if reply[name]}
    outputs = [*(name for name in _OPTIONAL if name in filled), *_ALWAYS_THERE]
    yield "\ufeff".encode()  # without which Excel does not read UTF-8
    yield _line(distinct_names(inputs + outputs))
    for entry, record in zip(entries, records(), strict=True):
        for reply in _replies(record):
            yield _line([*map(entry.cells.get, inputs), *map(reply.get, outputs)])


def _replies(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The cells of each choice."""
    if record["error"] is not None:
        return [{"error": record["error"]["message"]}]
    body = record["response"]["body"]
    if body["object"] == "fill_mask":
        return [{"reply": body["answers"]}]
    if body["object"] == "response":
        return [_response_cells(body)]
    return list(map(_choice_cells, body["choices"]))


def _choice_cells(choice: dict[str, Any]) -> dict[str, Any]:
    message = choice.get("message", {"content": choice.get("text")})
    return {
        "reasoning": message.get("reasoning_content"),
        "tool_calls": message.get("tool_calls"),
        "reply": message["content"],
        "finish_reason": choice["finish_reason"],
    }


def _response_cells(response: dict[str, Any]) -> dict[str, Any]:
    def text_of(kind: str) -> str:
        return "".join(item["content"][0]["text"] for item in response["output"] if item["type"] == kind)

    return {
        "reasoning": text_of("reasoning"),
        "tool_calls": [item for item in response["output"] if item["type"] == "function_call"] or None,
        "reply": text_of("message"),
        "finish_reason": response["status"],
    }


def _line(values: list[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_cell, values))
    return line.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> str:
    """A spreadsheet takes a cell that begins with an apostrophe as text."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.replace("\0", "")  # which spreadsheets skip, and Python 3.10 cannot write
    first = unicodedata.normalize("NFKC", text.lstrip()[:1])  # Excel also takes the full-width signs
    is_formula = first in ("=", "+", "-", "@") and not _NUMBER.fullmatch(text.strip())
    return f"'{text}" if is_formula else text
