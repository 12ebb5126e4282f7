"""The records that `FastBeamScorer` takes and gives."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Beams:
    """Some hypotheses for each input. One with a score of -inf is an empty place."""

    sequences: torch.Tensor  # [inputs, beams, max_length], padded
    log_probs: torch.Tensor  # [inputs, beams] summed over the generated tokens
    scores: torch.Tensor  # [inputs, beams] what they are ranked by: once finished, after the length penalty
    lengths: torch.Tensor  # [inputs, beams] of the generated part
    beam_indices: torch.Tensor  # [inputs, beams, max_length] for each token, the row of `log_probs` that it came from
    merger_state: torch.Tensor | None  # [inputs, beams, ...]

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}

    def _with(self, tensors: dict[str, Any]) -> "Beams":
        return replace(self, **tensors)

    def take(self, places: torch.Tensor) -> "Beams":
        """Each input's beams at `places` [inputs, n]."""
        inputs = torch.arange(len(places), device=places.device)[:, None]
        return self._with({name: tensor[inputs, places] for name, tensor in self._tensors().items()})

    def join(self, other: "Beams") -> "Beams":
        return self._with(
            {name: torch.cat([tensor, getattr(other, name)], 1) for name, tensor in self._tensors().items()}
        )


@dataclass(frozen=True)
class BeamState:
    """A search between two steps. No tensor's shape changes, and none is changed in place."""

    length: int  # of every live sequence
    live: Beams  # best first. Those of an input that is done run on, and mean nothing
    finished: Beams  # best first
    tokens: torch.Tensor  # [inputs, beams] each live beam's last token
    parents: torch.Tensor  # [inputs, beams] the beam of the same input that it continues
    is_done: torch.Tensor  # [inputs]
    faults: torch.Tensor  # [inputs] why the last step found nothing to go on with, or 0
    start_positions: torch.Tensor  # [inputs]
    max_lengths: torch.Tensor  # [inputs]
    forced_until: int  # the largest start position
    # The live beams as they were when their input was done.
    last_live_sequences: torch.Tensor
    last_live_scores: torch.Tensor
    # [inputs, candidates] what the last step chose from. None before the first.
    candidate_tokens: torch.Tensor | None = None
    candidate_parents: torch.Tensor | None = None

    @property
    def live_sequences(self) -> torch.Tensor:
        return self.live.sequences

    @property
    def live_scores(self) -> torch.Tensor:
        return self.live.scores

    @property
    def finished_sequences(self) -> torch.Tensor:
        return self.finished.sequences

    @property
    def finished_scores(self) -> torch.Tensor:
        return self.finished.scores


@dataclass(frozen=True)
class BeamResult:
    """Each input's hypotheses, best first. One that was not found is its prefix and padding, scored -inf."""

    sequences: torch.Tensor  # [inputs, beams, length]
    scores: torch.Tensor  # [inputs, beams]
    generated_lengths: torch.Tensor  # [inputs, beams]
    beam_indices: torch.Tensor  # [inputs, beams, length], -1 where a token was not generated
    live_sequences: torch.Tensor  # [inputs, beams, length]
    live_scores: torch.Tensor  # [inputs, beams] without a length penalty
