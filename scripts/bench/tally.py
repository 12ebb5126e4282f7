"""Counts what our side does in a call, while it is being timed."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from hf_fastgen.engine.engine import Engine
from hf_fastgen.planning.report import Report, observe
from hf_fastgen.runtime.runner.forward import Forward


@dataclass
class Tally:
    reports: list[Report] = field(default_factory=list)  # one for each `generate`
    passes: int = 0  # after the prompts. Steps that run side by side are one pass
    assistant_passes: int = 0  # which are not among those
    replayed: int = 0  # of the model's passes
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
    tally, in_lanes, models = Tally(), Forward.in_lanes, []
    run = Engine.run

    def counted(forward: Forward, passes: list, *args: Any, **kwargs: Any) -> Any:
        logits = in_lanes(forward, passes, *args, **kwargs)
        if forward.model not in models:  # an assistant's passes go through no engine
            tally.assistant_passes += 1
            return logits
        tally.passes += 1
        tally.replayed += forward.is_replaying
        tally.tokens += sum(inputs.tokens for inputs in passes)
        return logits

    def noted(engine: Engine, member: Any, passes: dict) -> Any:
        models[:] = [job.model for job in passes]
        return run(engine, member, passes)

    with (
        observe(tally.reports.append),
        mock.patch.object(Forward, "in_lanes", counted),
        mock.patch.object(Engine, "run", noted),
    ):
        yield tally
