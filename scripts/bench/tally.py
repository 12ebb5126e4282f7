"""Counts what our side does in a call, while it is being timed."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from hf_fastgen.planning.report import Report, observe
from hf_fastgen.runtime.runner.forward import Forward


@dataclass
class Tally:
    reports: list[Report] = field(default_factory=list)  # one for each `generate`
    passes: int = 0  # after the prompts. Steps that run side by side are one pass
    replayed: int = 0  # of those passes
    tokens: int = 0  # fed in those passes

    @property
    def tokens_fed(self) -> int:
        return sum(report.tokens_fed for report in self.reports)

    @property
    def is_settled(self) -> bool:
        """Whether it left nothing to record."""
        return self.replayed == self.passes or not self.took("replay")

    def took(self, path: str) -> bool:
        return any(report.paths.get(path, "") is None for report in self.reports)


@contextlib.contextmanager
def counting() -> Iterator[Tally]:
    tally, in_lanes = Tally(), Forward.in_lanes

    def counted(forward: Forward, passes: list, *args: Any, **kwargs: Any) -> Any:
        logits = in_lanes(forward, passes, *args, **kwargs)
        tally.passes += 1
        tally.replayed += forward.is_replaying
        tally.tokens += sum(inputs.tokens for inputs in passes)
        return logits

    with observe(tally.reports.append), mock.patch.object(Forward, "in_lanes", counted):
        yield tally
