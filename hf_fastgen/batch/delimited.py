"""Reads CSV and TSV files, and never lets a stray quote join rows unnoticed.

`datasets` would lose the whole file to one bad row, and read "NA" or "007" as something else.
"""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hf_fastgen.batch.records import Rows
from hf_fastgen.cli.loading import Refusal

QUOTINGS = "csv", "none"
_DELIMITERS = ",;\t|"
_LONGEST_FIELD = 2**31 - 1
_NO_QUOTING = "If quotes belong to the texts and each line is a row, pass --quoting none."


class DelimitedText:
    def __init__(
        self, path: Path, lines: Iterator[str], wanted: list[str], delimiter: str | None, quoting: str | None
    ) -> None:
        """Reads the header. Without a `delimiter`, it takes the one that sets the `wanted` columns apart there."""
        csv.field_size_limit(_LONGEST_FIELD)
        self._path, self._lines, self._wanted, self._quoting = path, lines, wanted, quoting
        filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(_DELIMITERS + " \n"))
        self._header_number, self._header = next(filled, (0, ""))
        self._delimiter = delimiter or max(_DELIMITERS, key=self._rank_delimiter)
        self._has_spaces = f"{self._delimiter} " in self._header  # after each delimiter
        self.names = self._names(self._delimiter)

    def rows(self) -> Rows:
        row_lines: list[str] = []  # a row has several lines if a quoted field has line breaks
        reader = self._reader(_recorded(self._lines, row_lines), self._delimiter, self._has_spaces, strict=True)
        keys = distinct_names(self.names)
        for row_number in itertools.count(self._header_number + 1):  # as a spreadsheet counts
            row_lines.clear()
            line_number = self._header_number + reader.line_num + 1
            place = f"Line {line_number}"
            try:
                fields = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if len(row_lines) > 1:  # it has swallowed other rows
                    fault = f"has a quote that is not closed properly: {error}"
                    raise Refusal(f"{place} of {self._path} {fault}. {_NO_QUOTING}") from None
                yield place, ValueError(f"The row is not valid CSV: {error}. {_NO_QUOTING}")
                continue
            if len(row_lines) > 1 and self._quoting is None and self._are_rows(row_lines):
                raise Refusal(
                    f"{place} of {self._path} opens a quote that joins {len(row_lines)} lines, which look like rows. "
                    f"{_NO_QUOTING} If they are one row, pass --quoting csv."
                )
            if any(field.strip() for field in fields[len(self.names) :]):
                row = "The row" if len(row_lines) == 1 else f"The row, in which quotes join {len(row_lines)} lines,"
                counts = f"{row} has {len(fields)} fields, and the header {len(self.names)}."
                advice = f"Put quotes around a text that has {self._delimiter!r}, or pass another --delimiter."
                yield place, ValueError(f"{counts} {advice}")
            elif any(field.strip() for field in fields):
                cells = dict(itertools.zip_longest(keys, fields[: len(keys)], fillvalue=""))
                has_empty_cell = not all(map(cells.get, self._wanted))
                yield f"Row {row_number} (line {line_number})" if has_empty_cell else place, cells

    def _are_rows(self, lines: list[str]) -> bool:
        """Whether lines that quotes have joined could as well be rows of their own."""
        if len(self.names) == 1:  # any line could be a row, and only CSV has a standard that says otherwise
            return self._delimiter == "\t"
        filled = [line.rstrip("\n") for line in lines if line.strip()]
        if filled and filled[-1].endswith(self._delimiter):  # the last column is empty, or each row ends that way
            counts = len(self.names) - 1, len(self.names)
            rows = sum(self._count_delimiters(line) in counts for line in filled)
        else:  # a line's end counts as a space
            rows = sum(self._count_delimiters(f"{line} ") == len(self.names) - 1 for line in filled)
        # A long text may have two such lines by chance, though hardly with tabs.
        return rows >= 2 and (self._delimiter == "\t" or 2 * rows >= len(filled))

    def _count_delimiters(self, line: str) -> int:
        """Counts the delimiters in a line, but not those that seem to be a sentence's commas and semicolons."""
        may_be_prose = self._delimiter in ",;" and not self._has_spaces
        return line.count(self._delimiter) - (line.count(f"{self._delimiter} ") if may_be_prose else 0)

    def _reader(self, lines: Iterable[str], delimiter: str, skips_spaces: bool, strict: bool = False) -> Any:
        quoting: Any = csv.QUOTE_NONE if self._quoting == "none" else csv.QUOTE_MINIMAL
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=skips_spaces, quoting=quoting, strict=strict)

    def _names(self, delimiter: str) -> list[str]:
        """The header's names. One that matches a wanted column but for its case is spelled as it was asked for."""
        names = [name.strip() for name in next(self._reader([self._header], delimiter, skips_spaces=True), [])]
        missing = {name.casefold(): name for name in self._wanted if name not in names}
        return [missing.get(name.casefold(), name) for name in names]

    def _rank_delimiter(self, delimiter: str) -> tuple[bool, int, bool]:
        """A delimiter ranks by whether it finds the texts' column, then by its columns, then by the file's suffix."""
        names = self._names(delimiter)
        fits_suffix = delimiter == "\t" and self._path.suffix.lower() == ".tsv"
        finds_texts = not self._wanted or self._wanted[0] in names
        return finds_texts, len(names), fits_suffix


def distinct_names(names: list[str]) -> list[str]:
    """A name that comes again gets a number, as in `reply` and `reply.1`."""
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name}.{number}" for number in itertools.count(1))
        distinct.append(next(new for new in numbered if new not in names + distinct) if name in distinct else name)
    return distinct


def _recorded(lines: Iterator[str], row_lines: list[str]) -> Iterator[str]:
    for line in lines:
        row_lines.append(line)
        yield line
