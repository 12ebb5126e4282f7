"""`Request`: one row of a call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Request:
    """What the host knows of a row. The device may be a step or a draft ahead. Beam search reads only the limit."""

    limit: int  # the most tokens that it may generate
    is_sampled: bool = False
    seed: Any = None  # if the row has one for itself
    options: Mapping[str, Any] = field(default_factory=dict)  # its entry in `per_row`
    generated: list[int] = field(default_factory=list)
    top_logprobs: list[tuple[int, float]] = field(default_factory=list)  # of the last step, if it is streamed
    is_live: bool = True
    was_live: bool = True  # before the last step
    finish_reason: str | None = (
        None  # set when the row ends if it is streamed, and else when the output is asked for it
    )

    def add(self, token: int, goes_on: bool) -> None:
        if self.is_live:
            self.generated.append(token)
        self.was_live, self.is_live = self.is_live, goes_on
