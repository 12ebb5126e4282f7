"""Turns the plugin on in a program's process, and in those that it starts with `multiprocessing`."""

import atexit
import contextlib
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import shutil
import sys
import tempfile
import threading
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import hf_fastgen
from hf_fastgen.cli.summary import Summary
from hf_fastgen.planning.report import Report, observe, observe_lists
from hf_fastgen.utils.reason import Paths


class Plugin:
    """The command line's settings. A spawned process gets them in a pickle, which installs the plugin as it opens."""

    def __init__(
        self, prefix_cache: str | None, exact: bool | None, has_summary: bool, folder: str | None = None
    ) -> None:
        """Children save their summaries in `folder`, after each call, since they may be killed at any time."""
        hf_fastgen.install(prefix_cache=prefix_cache, exact=exact)
        self._prefix_cache, self._exact, self._has_summary = prefix_cache, exact, has_summary
        self._folder = folder
        self._exits = contextlib.ExitStack()
        prepare = multiprocessing.spawn.get_preparation_data  # a child opens this before it imports the program
        multiprocessing.spawn.get_preparation_data = lambda name: {**prepare(name), "hf_fastgen": self}
        if has_summary:
            self._begin_summary(is_child=folder is not None)
            self._exits.enter_context(observe(partial(self._add, Summary.add_call)))
            self._exits.enter_context(observe_lists(partial(self._add, Summary.add_paths)))
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(before=self._shared_folder, after_in_child=self._begin_summary)
            atexit.register(self._show)

    def __reduce__(self) -> tuple:
        folder = self._shared_folder() if self._has_summary else None
        return Plugin, (self._prefix_cache, self._exact, self._has_summary, folder)

    def _shared_folder(self) -> str:
        self._folder = self._folder or tempfile.mkdtemp(prefix="hf_fastgen-")
        return self._folder

    def _begin_summary(self, is_child: bool = True) -> None:
        self._summary, self._lock = Summary(), threading.Lock()
        self._file = Path(self._shared_folder(), uuid.uuid4().hex) if is_child else None

    def _add(self, add: Any, news: Report | Paths) -> None:
        with self._lock:
            add(self._summary, news)
            if self._file is not None:
                with contextlib.suppress(OSError):  # the parent has ended
                    self._file.write_bytes(pickle.dumps(self._summary))
                    self._file.replace(self._file.with_suffix(".summary"))

    def _show(self) -> None:
        """Prints the summary, once the program's threads, processes and exit handlers, which may generate, are done."""
        if self._file is not None:
            return
        multiprocessing.util._exit_function()  # type: ignore[attr-defined]
        self._exits.close()
        if self._folder is not None:
            for file in Path(self._folder).glob("*.summary"):
                self._summary.merge(pickle.loads(file.read_bytes()))
            shutil.rmtree(self._folder, ignore_errors=True)
        if sys.stderr is not None and not sys.stderr.closed:
            print(self._summary, file=sys.stderr)
