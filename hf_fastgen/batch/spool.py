"""`Spool`: the input, read once and kept on disk, so that an edit during the run changes nothing."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO

import numpy as np

from hf_fastgen.batch.records import Entry
from hf_fastgen.cli.loading import Refusal


class Spool:
    def __init__(self, entries: Iterable[Entry], file: IO[bytes]) -> None:
        self._file = file
        digest = hashlib.sha256()
        id_hashes = array("q")  # these find repeated ids, in less memory than the ids would take
        first, has_request = None, False
        for entry in entries:
            # Parquet has values that JSON lacks, such as dates.
            file.write(json.dumps(vars(entry), default=str).encode() + b"\n")
            digest.update(json.dumps([entry.custom_id, entry.url, entry.body]).encode())
            id_hashes.append(hash(entry.position if entry.error else entry.custom_id))
            first = first or entry
            has_request |= entry.error is None
        if first is None:
            raise Refusal("The input holds no request.")
        if not has_request:
            raise Refusal(f"No request of the input can be read. {first.place}: {first.error}")
        self.digest = digest.hexdigest()  # the same however the file was saved
        self._is_repeat = np.ones(len(id_hashes), bool)
        _, first_uses = np.unique(id_hashes, return_index=True)
        self._is_repeat[first_uses] = False

    def __len__(self) -> int:
        return len(self._is_repeat)

    def __iter__(self) -> Iterator[Entry]:
        self._file.seek(0)
        for line, is_repeat in zip(self._file, self._is_repeat, strict=True):
            entry = Entry(**json.loads(line))
            yield replace(entry, error=f"An earlier request has the id {entry.custom_id!r}.") if is_repeat else entry
