"""Beam search for hypotheses that hold forced words, by dynamic beam allocation (Post and Vilar, 2018)."""

from dataclasses import replace
from typing import Any, cast

import torch

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.controls.sampling import faults
from hf_fastgen.engine.beam.forced_words import ForcedWords
from hf_fastgen.engine.beam.scorer import LAST_RESORT, Candidates, FastBeamScorer
from hf_fastgen.engine.beam.state import BeamState, taken


class ForcingScorer(FastBeamScorer):
    """Candidates are put in banks by how far they are with the words, and the banks take turns, the furthest first."""

    def force(self, words: ForcedWords, reserved: int) -> None:
        """The last `reserved` tokens of a hypothesis are fixed, as a forced EOS is, so no word can take them."""
        self._words, self._reserved = words, reserved
        self._joining: torch.Tensor | None = None

    def start(self, prefixes: torch.Tensor, *args: Any, **kwargs: Any) -> BeamState:
        state = super().start(prefixes, *args, **kwargs)
        self._automaton = self._words.automaton(prefixes.device)
        return replace(state, word_states=self._automaton.roots.expand(*state.tokens.shape, -1))

    def _after(self, state: BeamState, parents: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return self._automaton.update(taken(cast(torch.Tensor, state.word_states), parents), tokens)

    def _advance(self, state: BeamState, log_probs: torch.Tensor, shortlist: torch.Tensor | None = None) -> BeamState:
        width = log_probs.shape[2]
        if (token := self._automaton.highest_token) >= width:
            raise ValueError(f"A forced word has the token {token}, but the model's vocabulary has {width} tokens.")
        if self._words.open_ended:
            if self._joining is None:
                self._joining = self._words.joining_tokens(width, log_probs.device)
            is_at_end = (cast(torch.Tensor, state.word_states) == self._automaton.JUST_FOUND).any(2, keepdim=True)
            log_probs = log_probs.masked_fill(is_at_end & self._joining, -torch.inf)
        new = super()._advance(state, log_probs)
        # An input whose words are banned is no fault: its hypotheses are empty.
        found = new.faults.masked_fill(new.faults == faults.ALL_BANNED, 0)
        return replace(new, faults=found, word_states=self._after(state, new.parents, new.tokens))

    def _offers(self, state: BeamState, log_probs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Total log-probabilities and tokens [inputs, beams, n] of each beam's best tokens and all forced ones."""
        forced, shape = self._automaton.tokens, state.tokens.shape
        best = largest(log_probs.flatten(0, 1), min(self._shortlist_length, log_probs.shape[2]))
        values, tokens = (part.unflatten(0, shape) for part in best)
        values = values.masked_fill(self._automaton.column(tokens) < len(forced), -torch.inf)  # those come below
        totals = torch.cat([values, log_probs[:, :, forced]], 2) + state.live.scores.clamp(min=LAST_RESORT)[:, :, None]
        return totals, torch.cat([tokens, forced.expand(*shape, -1)], 2)

    def _best_candidates(self, state: BeamState, log_probs: torch.Tensor, shortlist: torch.Tensor | None) -> Candidates:
        totals, tokens = self._offers(state, log_probs)
        states = self._automaton.update(cast(torch.Tensor, state.word_states)[:, :, None], tokens)
        banks, needed = self._automaton.progress(states)
        room = (state.max_lengths - (state.length + 1 + self._reserved)).clamp(min=0)[:, None, None]
        is_lost = needed > room * ~self._is_eos(tokens)  # it can no longer complete its words
        ranks, order = totals.add(is_lost, alpha=LAST_RESORT).flatten(1).sort(descending=True)

        # The best offer of each bank has its turn before any bank's second best. Lost offers come last.
        count, size = len(self._automaton.roots) * self._automaton.depth_limit + 1, ranks.shape[1]
        banks = banks.flatten(1).gather(1, order)
        is_in_bank = banks[:, None] == torch.arange(count, device=banks.device)[:, None]  # [inputs, banks, offers]
        turns = is_in_bank.cumsum(2).gather(1, banks[:, None])[:, 0] * count - banks
        last_turns = torch.arange(size * count + 1, size * (count + 1) + 1, device=banks.device)
        turns = torch.where(ranks <= LAST_RESORT / 2, last_turns, turns).float()
        places = turns.topk(min(self._candidates_per_input, size), largest=False).indices
        columns = order.gather(1, places)
        return Candidates(ranks.gather(1, places), columns // tokens.shape[2], tokens.flatten(1).gather(1, columns))

    def _endings(
        self, state: BeamState, found: Candidates, ends: torch.Tensor, is_at_limit: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        finishes, is_out = super()._endings(state, found, ends, is_at_limit)
        is_complete = (self._after(state, found.parents, found.tokens) <= self._automaton.JUST_FOUND).all(2)
        # The candidates that go on are those whose turn came first, and not those that score best.
        return finishes & is_complete[:, : finishes.shape[1]], is_out | ((~is_out).cumsum(1) > self.num_beams)
