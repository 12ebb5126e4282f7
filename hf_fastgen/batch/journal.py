"""`Journal`: saves results as they finish, and in the end writes the output in the input's order.

It lives in the folder OUTPUT.partial, and a kill between any two of its steps leaves a state that the next run accepts.
"""

import hashlib
import json
import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from hf_fastgen.batch.records import Result
from hf_fastgen.cli.loading import Refusal
from hf_fastgen.protocol.writer import stamp_of

_RESULTS, _DRAFT, _RUN, _LOCK = "results.jsonl", "draft.tmp", "run.json", "run.lock"
_MISSING = -1
Table = Callable[[Callable[[], Iterator[dict[str, Any]]]], Iterator[bytes]]  # writes the results in another format


class Journal(ExitStack):
    """`run` has all that the answers depend on, by the names that the user knows. Each line's `id` has its digest."""

    def __init__(self, output: Path, run: dict[str, Any], count: int, table: Table | None = None) -> None:
        super().__init__()
        self._output, self._table = output, table
        self._folder = output.with_name(f"{output.name}.partial")
        self._run = json.loads(json.dumps(run))  # as it is read back, with lists for tuples
        self._digest = hashlib.sha256(json.dumps(run).encode()).hexdigest()[:16]
        self._offsets = array("q", [_MISSING]) * count  # where each request's result begins in the file
        self._file: IO[bytes]  # of the results
        self._is_written = False
        self.saved = self.failed = 0

    def __contains__(self, position: int) -> bool:
        return self._offsets[position] != _MISSING

    def open(self) -> None:
        """Takes up what earlier runs have saved."""
        if os.path.lexists(self._output):
            self._read_output()
        self._lock()
        if not self._is_written:
            self._check_run()
            self._file = self.enter_context((self._folder / _RESULTS).open("a+b"))
            self._file.seek(0)
            self._file.truncate(self._index(self._file))  # a kill may have cut the last line short

    def _read_output(self) -> None:
        """A table has no digest, so it is known only until the results that it was made from are deleted."""
        results = self._output if self._table is None else self._folder / _RESULTS
        if results.is_file() and self._output.is_file():
            with results.open("rb") as self._file:
                self._index(self._file)
                self._is_written = self.saved == len(self._offsets) and (self._table is None or self._has_table())
        if not self._is_written:
            fault = "is not the result of these requests with this model and these options"
            fault = fault if self._table is None else "is never overwritten"
            raise Refusal(f"{self._output} exists, and {fault}. Delete it, or name another output.")

    def _has_table(self) -> bool:
        with self._output.open("rb") as file:
            return all(file.read(len(part)) == part for part in self._contents()) and not file.read(1)

    def _lock(self) -> None:
        if os.path.lexists(self._folder) and not self._is_ours():
            raise Refusal(f"{self._folder} is in the way, and is not from a batch run. Name another output.")
        self._folder.mkdir(exist_ok=True)
        try:
            self.enter_context(FileLock(self._folder / _LOCK, timeout=0))
        except Timeout:
            raise Refusal(f"Another run is writing {self._output}.") from None

    def _is_ours(self) -> bool:
        if not self._folder.is_dir():
            return False
        names = set(os.listdir(self._folder))
        return _RUN in names or names <= {_LOCK, _DRAFT}

    def _check_run(self) -> None:
        path = self._folder / _RUN
        if not path.exists():
            self._write(path, [json.dumps(self._run, indent=2).encode()])
        try:
            before = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            before = {}
        if changed := [name for name, value in self._run.items() if name not in before or before[name] != value]:
            raise Refusal(
                f"Cannot resume, since the run in {self._folder} differs in: {', '.join(changed)}. "
                "Go back to what it had, or delete that folder to start afresh."
            )

    def _index(self, lines: Iterable[bytes]) -> int:
        """Notes the lines that are results of this run. Returns where the last whole line ends."""
        offset = 0
        for line in lines:
            if not line.endswith(b"\n"):
                break
            try:
                record = json.loads(line)
                position = int(record["id"].removeprefix(f"batch_req_{self._digest}_"))
                if record["id"] == f"batch_req_{self._digest}_{position}":
                    self._note(position, offset, record["error"] is not None)
            except (ValueError, LookupError, TypeError, AttributeError):
                pass  # its request runs again
            offset += len(line)
        return offset

    def _note(self, position: int, offset: int, has_failed: bool) -> None:
        if position not in self:
            self._offsets[position] = offset
            self.saved += 1
            self.failed += has_failed

    def add(self, result: Result) -> None:
        name = f"{self._digest}_{result.position}"
        response = None
        if result.body is not None:
            body = stamp_of(result.body["object"], name) | result.body
            response = {"status_code": 200, "request_id": f"req_{name}", "body": body}
        record = {"id": f"batch_req_{name}", "custom_id": result.custom_id, "response": response, "error": result.error}
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(_line_of(record))
        self._file.flush()
        self._note(result.position, offset, result.error is not None)

    def finish(self) -> None:
        """Writes the output and deletes the folder. Call it once every request has its result."""
        if not self._is_written:
            self._write(self._output, self._contents())
            self._file.close()
        for name in (_RESULTS, _DRAFT, _RUN):  # in this order, so that results never outlast the record of their run
            (self._folder / name).unlink(missing_ok=True)
        self.close()
        (self._folder / _LOCK).unlink(missing_ok=True)
        if not os.listdir(self._folder):
            self._folder.rmdir()

    def _contents(self) -> Iterator[bytes]:
        if self._table is None:
            return map(self._line_at, self._offsets)
        return self._table(lambda: (json.loads(self._line_at(offset)) for offset in self._offsets))

    def _line_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def _write(self, path: Path, parts: Iterable[bytes]) -> None:
        """The file appears whole or not at all."""
        with (self._folder / _DRAFT).open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        if os.path.lexists(path):
            raise Refusal(f"Something else has made {path}. Move it away, and run the same command again.")
        (self._folder / _DRAFT).rename(path)


def _line_of(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # `str.splitlines` would end the line there
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"  # half a surrogate pair becomes JSON's escape for it
