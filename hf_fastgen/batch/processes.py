"""The first process reads and writes all files, and deals out the requests. So machines need share no disk."""

import datetime
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from hf_fastgen.batch.records import Entry, Result, Task
from hf_fastgen.cli.loading import Refusal

# A process may wait long for a reply or for work. One that dies is noticed at once, by its closed connection.
TIMEOUT = datetime.timedelta(days=7)


class Peer:
    """Another process. To the first process, it is a `Task`."""

    def __init__(self, rank: int, group: Any) -> None:
        self._rank, self._group = rank, group

    def __call__(self, entries: list[Entry]) -> Iterator[Result]:
        self._send(entries)
        return (self._receive() for _ in entries)

    def dismiss(self) -> None:
        self._send([])

    def serve(self, task: Task) -> None:
        """Answers that process until it has no more work."""
        while entries := self._receive():
            for result in task(entries):
                self._send(result)

    def _send(self, value: Any) -> None:
        self._transfer(dist.send_object_list, [value])

    def _receive(self) -> Any:
        return self._transfer(dist.recv_object_list, [None])

    def _transfer(self, function: Any, box: list) -> Any:
        try:
            function(box, self._rank, self._group)
        except RuntimeError as error:
            raise Refusal(f"Process {self._rank} has gone. The same command goes on from here.") from error
        return box[0]


def peers_of(rank: int, count: int) -> list[Peer]:
    """The first process has all others as its peers, and each of those has only the first."""
    if count == 1:
        return []
    group = dist.new_group(backend="gloo", timeout=TIMEOUT)  # NCCL would hold up the GPU while it waits
    peer_ranks = range(1, count) if rank == 0 else [0]
    return [Peer(peer_rank, group) for peer_rank in peer_ranks]
