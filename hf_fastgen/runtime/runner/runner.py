"""`Runner`: all that a decoding loop knows of the model, and what a loop may wait for."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from hf_fastgen.runtime.runner.batch import Batch
from hf_fastgen.runtime.runner.inputs import StepInputs

T = TypeVar("T")


@dataclass(frozen=True)
class Passes:
    """Asks for passes of the model. The answer has the logits [rows, kept, vocabulary] of each."""

    inputs: list[StepInputs]  # in the order in which they write to the cache
    steps_left: int  # which tells whether a recording would pay


@dataclass(frozen=True)
class Read:
    """Asks for a tensor's values on the host. The answer is its `tolist()`."""

    tensor: torch.Tensor


# A generator that yields what it needs and is sent the answer, so that a scheduler can serve many at once.
Steps = Generator[Passes | Read, Any, T]


class Runner:
    """Takes a batch and gives logits. In its methods, `indices` count among the rows that are still fed."""

    is_compiled = False
    can_trim = False
    prompt_logprobs: torch.Tensor | None = None  # [rows, length]
    cached_tokens: list[int]  # of each row's prompt

    def logits(self, batch: Batch) -> Steps[torch.Tensor]:
        """The logits [fed rows, vocabulary] of the next token. The first call feeds the prompts."""
        raise NotImplementedError

    def prefetched(self, batch: Batch) -> list[tuple[list[int], torch.Tensor]]:
        """For each further step that needs no pass: the token that each fed row has to choose first, and the logits."""
        return []

    def reorder(self, parents: list[int]) -> None:
        """Each fed row takes the history of the one at its entry in `parents`, a beam of the same input."""
        raise NotImplementedError

    def filter(self, batch: Batch, indices: list[int]) -> None:
        """Goes on with these rows alone."""
        raise NotImplementedError

    def trim(self, steps: int) -> None:
        """Takes back the last passes, which ran past the end."""
        raise NotImplementedError

    def release(self, batch: Batch, indices: list[int]) -> None:
        """Notes that these rows have ended."""

    def close(self) -> None:
        """Is called when the job ends, also by an error."""

    def outputs(self, batch: Batch) -> dict[str, Any]:
        """The keys of stock's output that come from the model."""
        return {}
