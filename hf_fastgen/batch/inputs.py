"""Reads the requests of a file: OpenAI's Batch format, a column of a table, or plain lines."""

import glob
import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_fastgen.batch.delimited import DelimitedText
from hf_fastgen.batch.records import Entry, Rows
from hf_fastgen.cli.loading import Refusal
from hf_fastgen.options.values import one_of
from hf_fastgen.protocol.fields import CHAT, COMPLETION, FIELDS

FORMATS = "jsonl", "csv", "parquet", "lines"
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_SUFFIXES |= {".parquet": "parquet", ".pq": "parquet"}


@dataclass(frozen=True)
class Source:
    path: Path
    format: str | None = None  # by default, the suffix decides
    column: str | None = None
    id_column: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None  # by default, the one that sets `column` apart in the header
    quoting: str | None = None  # by default as in CSV, but a file is refused if quotes seem to join its rows
    is_chat: bool = False  # whether each text is sent as a user's message
    system: str | None = None

    def entries(self, keeps_cells: bool = False) -> Iterator[Entry]:
        kind = self.format or _SUFFIXES.get(self.path.suffix.lower(), "lines")
        is_openai_file = kind == "jsonl" and self.column is None
        if kind == "lines" and (self.column or self.id_column):
            raise Refusal(f"{self.path} is read as plain lines, which have no columns. Pass --format.")
        if is_openai_file and (self.is_chat or self.system is not None or self.id_column):
            raise Refusal("--chat, --system and --id-column need a --column in a JSONL file.")
        readers = {"jsonl": self._json_rows, "csv": self._csv_rows, "parquet": lambda: self._parquet_rows(keeps_cells)}
        for position, (place, row) in enumerate(readers.get(kind, self._plain_rows)()):
            custom_id = f"request-{position + 1}"
            cells = _cells_of(row, is_openai_file) if keeps_cells and isinstance(row, dict) else {}
            try:
                if isinstance(row, ValueError):
                    raise row
                if is_openai_file or self.id_column:
                    custom_id = _id_of(row, self.id_column or "custom_id")
                url, body = _openai_request(row) if is_openai_file else self._column_request(row)
                yield Entry(position, place, custom_id, url, json.dumps(body), cells=cells)
            except (ValueError, TypeError, RecursionError) as error:
                yield Entry(position, place, custom_id, error=str(error), cells=cells)

    def _column_request(self, row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        value = _cell(row, self.column or "text")
        if not isinstance(value, str | list):
            raise ValueError(f"`{self.column}` has to be a text or a list of messages, but is {reprlib.repr(value)}.")
        if isinstance(value, str) and not self.is_chat and self.system is None:
            return COMPLETION, {"prompt": value}
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        messages = [{"role": "user", "content": value}] if isinstance(value, str) else value
        return CHAT, {"messages": system + messages}

    @property
    def _wanted_columns(self) -> list[str]:
        return [name for name in (self.column, self.id_column) if name]

    def _lines(self) -> Iterator[str]:
        advice = "If it is a text file, name its encoding, as in --encoding cp1252 or --encoding utf-16."
        try:
            with self.path.open(encoding=self.encoding) as file:
                for number, line in enumerate(file):
                    if number == 0 and "\0" in line:  # UTF-16 without a mark passes for UTF-8
                        raise UnicodeError("it has null bytes")
                    yield line.removeprefix("\ufeff")  # files that were joined have several
        except UnicodeError as error:
            raise Refusal(f"{self.path} is not in {self.encoding}: {error}. {advice}") from None

    def _nonblank_lines(self) -> Iterator[tuple[str, str]]:
        numbered = enumerate(self._lines(), 1)
        return ((f"Line {number}", line.rstrip()) for number, line in numbered if line.strip())

    def _plain_rows(self) -> Rows:
        for position, (place, line) in enumerate(self._nonblank_lines()):
            if position == 0 and self.format is None and isinstance(_json_row(line), dict):
                raise Refusal(f"{self.path} begins with a JSON object. Pass --format jsonl, or --format lines.")
            yield place, {"text": line}

    def _json_rows(self) -> Rows:
        for position, (place, line) in enumerate(self._nonblank_lines()):
            if position == 0 and line.strip() in ("[", "{", "[{"):
                raise Refusal(f"{self.path} has JSON that runs over several lines. Put each request on one line.")
            yield place, _json_row(line)

    def _csv_rows(self) -> Rows:
        table = DelimitedText(self.path, self._lines(), self._wanted_columns, self.delimiter, self.quoting)
        self._require_columns(table.names)
        return table.rows()

    def _parquet_rows(self, has_all_columns: bool) -> Rows:
        try:
            from datasets import IterableDataset
        except ImportError:
            raise Refusal('Parquet needs datasets. Install it with `pip install "hf_fastgen[datasets]"`.') from None
        try:
            table = IterableDataset.from_parquet(glob.escape(str(self.path.absolute())))
            self._require_columns(table.column_names)
            wanted = table.column_names if has_all_columns else list(dict.fromkeys(self._wanted_columns))
            for number, row in enumerate(table.select_columns(wanted), 1):
                yield f"Row {number}", row
        except ValueError as error:
            raise Refusal(f"Cannot read {self.path} as Parquet: {error}") from None

    def _require_columns(self, names: list[str]) -> None:
        known = f"Its header has {', '.join(map(repr, names)) or 'nothing'}."
        if self.column is None:
            raise Refusal(f"Pass --column to say where {self.path} has its texts. {known}")
        for name in self._wanted_columns:
            if names.count(name) != 1:
                raise Refusal(f"{self.path} has {names.count(name) or 'no'} columns named {name!r}. {known}")


def _json_row(line: str) -> dict[str, Any] | ValueError:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        return ValueError(f"The line is not valid JSON. {error.msg}: column {error.colno}.")
    except (ValueError, RecursionError) as error:
        return ValueError(f"The line cannot be read as JSON: {error}.")
    return row if isinstance(row, dict) else ValueError(f"A line has to be one JSON object, not {reprlib.repr(row)}.")


def _cell(row: dict[str, Any], name: str) -> Any:
    if name not in row:
        raise ValueError(f"There is no value for `{name}`. The keys are {reprlib.repr(list(row))}.")
    if row[name] in (None, ""):
        raise ValueError(f"There is no value for `{name}`: it is empty.")
    return row[name]


def _cells_of(row: dict[str, Any], is_openai_file: bool) -> dict[str, Any]:
    return {"custom_id": row.get("custom_id")} if is_openai_file else row


def _id_of(row: dict[str, Any], name: str) -> str:
    if name == "custom_id" and not {name, "body"} & row.keys():
        raise ValueError(f"There is no `custom_id` or `body`. To read one of {reprlib.repr(list(row))}, pass --column.")
    if not isinstance(value := _cell(row, name), str | int):
        raise ValueError(f"`{name}` has to be a string, but is {reprlib.repr(value)}.")
    return str(value)


def _openai_request(row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    url, body = _cell(row, "url"), _cell(row, "body")
    if unknown := row.keys() - {"custom_id", "method", "url", "body"}:
        raise ValueError(f"The key `{min(unknown)}` is unknown. Parameters go into `body`.")
    if row.get("method", "POST") != "POST":
        raise ValueError(f'`method` has to be "POST", but is {reprlib.repr(row["method"])}.')
    one_of(*FIELDS).require("url", url)
    if not isinstance(body, dict):
        raise ValueError(f"`body` has to be an object, but is {reprlib.repr(body)}.")
    return url, body
