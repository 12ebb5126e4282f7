"""Takes a file's requests through the tasks of all processes, and into the output."""

import functools
import math
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hf_fastgen.batch.journal import Journal
from hf_fastgen.batch.records import Entry, Result, Task
from hf_fastgen.batch.spool import Spool
from hf_fastgen.batch.table import csv_lines
from hf_fastgen.utils.iterables import windows

_WINDOW = 1024  # the most requests that a process holds at a time
_COUNTS = "completion_tokens", "output_tokens", "total_tokens"  # the first that a result has counts for the rate
_LOG_SECONDS = 30  # between two lines of progress, where there is no terminal


def is_csv(output: Path) -> bool:
    return output.suffix.lower() == ".csv"


def run(requests: Spool, output: Path, identity: dict[str, Any], tasks: Sequence[Task]) -> Journal:
    """`identity` has what the answers depend on besides the requests. The first task runs in this thread."""
    table = functools.partial(csv_lines, requests) if is_csv(output) else None
    with Journal(output, {"the requests": requests.digest, **identity}, len(requests), table) as journal:
        journal.open()
        if left := len(requests) - journal.saved:
            # The windows are of equal size, and each process gets the same number of them.
            windows_each = math.ceil(left / len(tasks) / _WINDOW)
            size = math.ceil(left / (len(tasks) * windows_each))
            waiting = windows((entry for entry in requests if entry.position not in journal), size)
            interval = 0.1 if sys.stderr.isatty() else _LOG_SECONDS
            with tqdm(total=len(requests), initial=journal.saved, unit="request", mininterval=interval) as bar:
                _Dispatcher(waiting, journal, bar).run(tasks)
        journal.finish()
    return journal


class _Dispatcher:
    """Gives each task its next window of requests when it has answered the last, and saves the results."""

    def __init__(self, waiting: Iterator[list[Entry]], journal: Journal, bar: tqdm) -> None:
        self._waiting, self._journal, self._bar = waiting, journal, bar
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._tokens, self._start = 0, time.monotonic()

    def run(self, tasks: Sequence[Task]) -> None:
        threads = [threading.Thread(target=self._feed, args=(task,), daemon=True) for task in tasks[1:]]
        for thread in threads:
            thread.start()
        self._feed(tasks[0])
        for thread in threads:
            thread.join()
        if self._error is not None:
            raise self._error

    def _feed(self, task: Task) -> None:
        """Keeps one task busy. After an error in any task, the others finish the windows that they have."""
        try:
            while window := self._take():
                for result in task(window):
                    self._save(result)
        except Exception as error:
            self._error = self._error or error

    def _take(self) -> list[Entry]:
        with self._lock:
            return [] if self._error else next(self._waiting, [])

    def _save(self, result: Result) -> None:
        with self._lock:
            self._journal.add(result)
            usage = result.body["usage"] if result.body else {}
            self._tokens += next((usage[name] for name in _COUNTS if name in usage), 0)
            rate = self._tokens / max(time.monotonic() - self._start, 1e-3)
            self._bar.set_postfix_str(f"{rate:.1f} tokens/s, {self._journal.failed} failed", refresh=False)
            self._bar.update()
