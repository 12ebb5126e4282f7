"""Keeps a few log-probabilities of each step, and afterwards picks those on the returned hypotheses' paths."""

from typing import Any

import torch

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.engine.beam.state import BeamState
from hf_fastgen.runtime.runner.batch import Batch


class BeamLogprobs:
    def __init__(self, options: dict[str, Any], batch: Batch) -> None:
        self._batch, self._count = batch, options.get("top_logprobs")
        self.kind: str | None = options.get("output_logprobs")
        # For each step, the candidates' rows, tokens and log-probabilities [searches, n].
        self._candidates: list[tuple[torch.Tensor, ...]] = []
        self._tops: list[list[torch.Tensor]] = []  # for each step, log-probabilities and tokens [rows, count]

    def note_top(self, log_probs: torch.Tensor, kind: str) -> None:
        """Keeps the fed rows' best tokens, if the call wants them of this `kind`: "raw" or "processed"."""
        if not self._count or kind != (self.kind or "raw"):
            return
        if self._count > log_probs.shape[1]:
            raise ValueError(f"`top_logprobs` is {self._count}, but the vocabulary has {log_probs.shape[1]} tokens.")
        self._tops.append([self._batch.spread(part) for part in largest(log_probs, self._count)])

    def note_candidates(self, state: BeamState, whole: torch.Tensor) -> None:
        if self.kind and state.candidate_parents is not None and state.candidate_tokens is not None:
            firsts = torch.arange(0, len(whole), state.tokens.shape[1], device=whole.device)
            rows = firsts[:, None] + state.candidate_parents
            self._candidates.append((rows, state.candidate_tokens, whole[rows, state.candidate_tokens]))

    def fields(self, generated: torch.Tensor, beam_indices: torch.Tensor, beams: int) -> dict[str, Any]:
        """The output's fields, given the hypotheses' tokens and rows [sequences, steps] and the `beams` of a search."""
        fields = {}
        steps = torch.arange(generated.shape[1], device=generated.device)
        is_after_end, path = beam_indices < 0, beam_indices.clamp(min=0).long()
        if self._candidates:
            stacked = map(torch.stack, zip(*self._candidates, strict=True))
            rows, tokens, values = (part[steps, path // beams] for part in stacked)
            is_taken = (rows == path[:, :, None]) & (tokens == generated[:, :, None])
            fields["logprobs"] = values.masked_fill(~is_taken, -torch.inf).amax(2).masked_fill(is_after_end, 0)
        for name, parts in zip(("top_logprobs", "top_token_ids"), zip(*self._tops, strict=True), strict=False):
            fields[name] = torch.stack(parts)[steps, path].masked_fill(is_after_end[:, :, None], 0)
        return fields
