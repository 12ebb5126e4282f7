"""The records that `FastBeamScorer` takes and gives."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


def taken(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Selects each input's beams at `places` [inputs, n] from `tensor` [inputs, beams, ...], in one launch."""
    if rest := tensor.shape[2:]:
        places = places.view(*places.shape, *[1] * len(rest)).expand(-1, -1, *rest)
    return tensor.gather(1, places)


class Beams(NamedTuple):
    """Some hypotheses for each input. One with a score of -inf is empty. Unused fields are None, to save launches."""

    scores: torch.Tensor  # [inputs, beams] summed log-probabilities, and once finished, after the length penalty
    sequences: torch.Tensor  # [inputs, beams, max_length], padded
    parents: torch.Tensor  # [inputs, beams, max_length] for each token, the beam of its input that it continued, or -1
    merger_state: torch.Tensor | None = None  # [inputs, beams, ...]
    lengths: torch.Tensor | None = None  # [inputs, beams] of the generated part, once finished
    log_probs: torch.Tensor | None = None  # [inputs, beams] before the length penalty, if finished ones may merge

    def take(self, places: torch.Tensor, scores: torch.Tensor | None = None) -> "Beams":
        """Each input's beams at `places` [inputs, n], with their `scores` if those are at hand."""
        rest: list[Any] = [None if part is None else taken(part, places) for part in self[1:]]
        return Beams(taken(self.scores, places) if scores is None else scores, *rest)

    def first(self, count: int) -> "Beams":
        parts: list[Any] = [None if part is None else part[:, :count] for part in self]
        return Beams(*parts)

    def join(self, other: "Beams") -> "Beams":
        pairs: Any = zip(self, other, strict=True)
        parts: list[Any] = [None if pair[0] is None else torch.cat(pair, 1) for pair in pairs]
        return Beams(*parts)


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
    word_states: torch.Tensor | None = None  # [inputs, beams, words] how far each live beam is with forced words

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
