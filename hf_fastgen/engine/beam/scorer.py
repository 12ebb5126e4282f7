"""Beam search with no model in it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.controls.sampling import faults
from hf_fastgen.engine.beam.merging import PrefixMerger, merged
from hf_fastgen.engine.beam.state import BeamResult, Beams, BeamState
from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.utils import compat

# An empty beam still has to hold a token. It ranks at this score, above -inf, so that it takes an allowed token:
# a caller's constraint may fail on a sequence that it forbade. No such score is ever stored.
LAST_RESORT = -1e30
# Callers ban with -1e9 too. That is judged against the best candidate, since a low temperature lowers all of them.
_BANNED_BELOW_BEST = 1e9


class Candidates(NamedTuple):
    """The continuations [inputs, n] that a step chooses from, in the order in which they may finish."""

    ranks: torch.Tensor  # total log-probabilities, near `LAST_RESORT` for those of an empty beam
    parents: torch.Tensor
    tokens: torch.Tensor


class FastBeamScorer:
    """Beam search as a function from one `BeamState` to the next. A step makes no host read.

    `stopping_criteria` gets candidates [inputs * candidates, length], and says which of them end there, besides those
    that end with EOS or at `max_length`. The other arguments are `generate`'s options of the same names.
    """

    def __init__(
        self,
        num_beams: int,
        max_length: int,
        eos_token_id: int | Sequence[int] | torch.Tensor | None = None,
        pad_token_id: int = -1,
        *,
        length_penalty: float = 1.0,
        early_stopping: bool | str = False,
        brevity_penalty: str = "hf",
        beam_finish: str = "top_k",
        beam_merge: PrefixMerger | None = None,
        stopping_criteria: Callable[[torch.Tensor], torch.Tensor] | None = None,
        do_sample: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        for name, value in {"num_beams": num_beams, "max_length": max_length}.items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"`{name}` has to be a positive integer, but is {value!r}.")
        if early_stopping not in (True, False, "never"):
            raise ValueError(f'`early_stopping` has to be True, False or "never", but is {early_stopping!r}.')
        if not isinstance(beam_merge, PrefixMerger | None):
            raise ValueError(f"`beam_merge` has to be a PrefixMerger, but is {beam_merge!r}.")
        OPTIONS["brevity_penalty"].check(brevity_penalty)
        OPTIONS["beam_finish"].check(beam_finish)
        self.num_beams, self.max_length, self.pad_token_id = num_beams, max_length, pad_token_id
        self.eos_token_id = torch.as_tensor([] if eos_token_id is None else eos_token_id).long().reshape(-1)
        self.length_penalty, self.early_stopping, self.brevity_penalty = length_penalty, early_stopping, brevity_penalty
        self.beam_finish, self.beam_merge, self.stopping_criteria = beam_finish, beam_merge, stopping_criteria
        self.do_sample, self.generator = do_sample, generator

    def penalized(self, log_probs: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """The scores of finished hypotheses, from their summed log-probabilities and generated lengths."""
        lengths = lengths.to(log_probs.dtype)
        base = lengths if self.brevity_penalty == "hf" else (5 + lengths) / 6
        return log_probs / base**self.length_penalty

    def start(
        self,
        prefixes: torch.Tensor,
        start_positions: torch.Tensor | Sequence[int] | None = None,
        max_lengths: Sequence[int] | None = None,
    ) -> BeamState:
        """The state before the first step, whose `length` is that of the shortest prefix.

        Row i of `prefixes` [inputs, width] holds `start_positions[i]` tokens (all, by default), and then anything.
        The steps force each prefix at no cost. `max_lengths` lowers `max_length` for single inputs.
        """
        if prefixes.dim() != 2 or not len(prefixes):
            raise ValueError(f"`prefixes` has to have the shape [inputs, width], but has {list(prefixes.shape)}.")
        (inputs, width), beams, device = prefixes.shape, self.num_beams, prefixes.device
        starts = _per_input("start_positions", start_positions, inputs, width)
        limits = _per_input("max_lengths", max_lengths, inputs, self.max_length)
        limits = [min(limit, self.max_length) for limit in limits]
        for row, (start, limit) in enumerate(zip(starts, limits, strict=True)):
            if not 0 <= start <= width:
                raise ValueError(f"Row {row} starts at position {start}, but `prefixes` has {width} columns.")
            if start >= limit:
                raise ValueError(f"The prefix of row {row} has {start} tokens, but the maximum length is {limit}.")
        self.eos_token_id = self.eos_token_id.to(device)
        start_positions, length = torch.tensor(starts).to(device), min(starts)

        sequences = torch.full((inputs, beams, self.max_length), self.pad_token_id, device=device)
        is_prefix = torch.arange(max(starts), device=device) < start_positions[:, None]
        sequences[:, :, : max(starts)] = torch.where(is_prefix, prefixes[:, : max(starts)], self.pad_token_id)[:, None]
        nothing = torch.full((inputs, beams), -torch.inf, dtype=torch.float32, device=device)
        parents = torch.arange(beams, device=device).repeat(inputs, 1)
        merger_state = None if self.beam_merge is None else self.beam_merge.initial_state(sequences[..., :length])
        first_only = nothing.masked_fill(parents == 0, 0)  # the other beams start empty, or all would be the same
        live = Beams(first_only, sequences, torch.full_like(sequences, -1), merger_state)
        unpenalized = None if self.beam_merge is None else nothing
        return BeamState(
            length,
            live=live,
            finished=live._replace(scores=nothing, lengths=torch.zeros_like(parents), log_probs=unpenalized),
            tokens=sequences[:, :, length - 1],
            parents=parents,
            is_done=start_positions < 0,
            faults=torch.zeros_like(start_positions),
            start_positions=start_positions,
            max_lengths=torch.tensor(limits).to(device),
            forced_until=max(starts),
            last_live_sequences=sequences,
            last_live_scores=first_only,
        )

    def step(self, state: BeamState, log_probs: torch.Tensor) -> BeamState:
        """Extend the live beams, given their next token's `log_probs` [inputs * beams or inputs, beams, vocabulary]."""
        inputs, beams = state.tokens.shape
        if log_probs.shape[:-1] not in ((inputs, beams), (inputs * beams,)):
            raise ValueError(
                f"`log_probs` has the shape {list(log_probs.shape)}, but there are {inputs} inputs with {beams} beams."
            )
        if state.length >= self.max_length:
            raise ValueError(f"The sequences have reached `max_length` ({self.max_length}). Stop when `done` is true.")
        return self._advance(state, log_probs.float().reshape(inputs, beams, -1))

    @property
    def _candidates_per_input(self) -> int:
        """Enough that `num_beams` are left, even if every EOS of every beam is among them."""
        return max(2, 1 + len(self.eos_token_id)) * self.num_beams

    @property
    def _shortlist_length(self) -> int:
        """The most tokens of one beam that can be chosen. It is more where criteria or merging strike some out."""
        is_plain = self.stopping_criteria is None and self.beam_merge is None
        return self.num_beams + len(self.eos_token_id) if is_plain else self._candidates_per_input

    def done(self, state: BeamState) -> torch.Tensor:
        """Whether every input is done, as a scalar tensor. `state.is_done` has each one's answer."""
        return state.is_done.all()

    def finish(self, state: BeamState) -> BeamResult:
        finished, length, device = state.finished, state.length, state.tokens.device
        is_prefix = torch.arange(length, device=device) < state.start_positions[:, None, None]

        def shown(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            is_shown = is_prefix | (scores > -torch.inf)[:, :, None]
            return torch.where(is_shown, sequences[..., :length], self.pad_token_id)

        is_found, parents = finished.scores > -torch.inf, finished.parents[..., :length]
        rows = parents + torch.arange(len(parents), device=device)[:, None, None] * self.num_beams
        return BeamResult(
            shown(finished.sequences, finished.scores),
            finished.scores,
            cast(torch.Tensor, finished.lengths) * is_found,
            torch.where(is_found[:, :, None] & ~is_prefix & (parents >= 0), rows, -1).int(),
            shown(state.last_live_sequences, state.last_live_scores),
            state.last_live_scores,
        )

    def _advance(self, state: BeamState, log_probs: torch.Tensor, shortlist: torch.Tensor | None = None) -> BeamState:
        """One step. With a `shortlist` [inputs, beams, n] of each beam's best tokens, `log_probs` has only theirs."""
        position, is_open = state.length, ~state.is_done
        lengths = position + 1 - state.start_positions[:, None]  # the generated tokens, with this step's
        is_forced = None  # [inputs, 1] whether an input is still within its prefix
        if position < state.forced_until:
            is_forced, lengths = lengths < 1, lengths.clamp(min=1)
            tokens = torch.arange(log_probs.shape[2], device=lengths.device)
            is_next = tokens == state.live.sequences[..., position, None]
            log_probs = torch.where(is_forced[:, :, None], torch.where(is_next, 0.0, -torch.inf), log_probs)
        found = self._best_candidates(state, log_probs, shortlist)
        count = found.ranks.shape[1]
        if self.beam_finish == "all":
            found = self._with_every_eos(state, log_probs, found)
        best = found.ranks.amax(1)
        candidates = self._extended(state, found, best, is_forced)

        is_at_limit = state.max_lengths <= position + 1
        ends = self._ends(state, candidates, count, is_forced)
        finishes, is_out = self._endings(state, found, ends, is_at_limit)
        finished = self._best_finished(state.finished, candidates, finishes & is_open[:, None], lengths)
        live = self._best_live(candidates, found.ranks, is_out)
        horizons = (state.max_lengths - state.start_positions)[:, None] if self._is_patient else lengths
        is_settled = self._is_settled(self._best_in_reach(candidates, live), finished, horizons)
        if is_forced is not None:
            is_settled &= ~is_forced[:, 0]
        has_nothing = torch.maximum(best, finished.scores[:, 0]) <= LAST_RESORT / 2
        return replace(
            state,
            length=position + 1,
            live=live,
            finished=finished,
            tokens=live.sequences[:, :, position],
            parents=live.parents[:, :, position],
            is_done=state.is_done | is_at_limit | is_settled,
            faults=(has_nothing * faults.ALL_BANNED).masked_fill_(best.isnan(), faults.NAN) * is_open,
            last_live_sequences=torch.where(is_open[:, None, None], live.sequences, state.last_live_sequences),
            last_live_scores=torch.where(is_open[:, None], live.scores, state.last_live_scores),
            candidate_tokens=found.tokens,
            candidate_parents=found.parents,
        )

    def _best_candidates(self, state: BeamState, log_probs: torch.Tensor, shortlist: torch.Tensor | None) -> Candidates:
        width = log_probs.shape[2]
        totals = (log_probs + state.live.scores.clamp(min=LAST_RESORT)[:, :, None]).flatten(1)
        count = min(self._candidates_per_input, totals.shape[1])
        if not self.do_sample:
            ranks, columns = largest(totals, count)
        else:
            # The largest after adding Gumbel noise are a draw without replacement. The noise is finite, so bans hold.
            uniforms = torch.rand(totals.shape, generator=self.generator, dtype=totals.dtype, device=totals.device)
            noise = uniforms.clamp_(1e-30, 1 - 2**-24).log_().neg_().log_().neg_()
            _, columns = largest(noise.add_(totals), count)
            ranks = totals.gather(1, columns)
            if compat.SORTS_BEAM_SAMPLES:
                ranks, order = ranks.sort(descending=True)
                columns = columns.gather(1, order)
        tokens = columns % width if shortlist is None else shortlist.flatten(1).gather(1, columns)
        return Candidates(ranks, columns // width, tokens)

    def _with_every_eos(self, state: BeamState, log_probs: torch.Tensor, found: Candidates) -> Candidates:
        """Appends a candidate for each beam and each EOS id, however it ranks."""
        totals = state.live.scores[:, :, None] + log_probs[:, :, self.eos_token_id]
        parents = torch.arange(self.num_beams, device=totals.device)[:, None]
        more = (extra.expand(totals.shape).flatten(1) for extra in (totals, parents, self.eos_token_id))
        return Candidates(*(torch.cat(pair, 1) for pair in zip(found, more, strict=True)))

    def _extended(
        self, state: BeamState, found: Candidates, best: torch.Tensor, is_forced: torch.Tensor | None
    ) -> Beams:
        is_banned = best[:, None].clamp(min=LAST_RESORT / 2) - found.ranks >= _BANNED_BELOW_BEST
        beams = state.live.take(found.parents, found.ranks.masked_fill(is_banned, -torch.inf))
        beams.sequences[:, :, state.length] = found.tokens
        beams.parents[:, :, state.length] = found.parents
        if self.beam_merge is None or beams.merger_state is None:
            return beams
        updated = self.beam_merge.update(beams.merger_state, found.tokens)
        if is_forced is not None:
            updated = torch.where(is_forced.view(-1, *[1] * (updated.dim() - 1)), beams.merger_state, updated)
        return beams._replace(merger_state=updated)

    def _is_eos(self, tokens: torch.Tensor) -> torch.Tensor:
        eos = self.eos_token_id
        return tokens == eos if len(eos) == 1 else (tokens[..., None] == eos).any(-1)

    def _ends(self, state: BeamState, candidates: Beams, count: int, is_forced: torch.Tensor | None) -> torch.Tensor:
        """Whether each candidate [inputs, n] ends here. The criteria are asked only about the first `count`."""
        ends = self._is_eos(candidates.sequences[:, :, state.length])
        if self.stopping_criteria is not None:
            ranked = candidates.sequences[:, :count, : state.length + 1].flatten(0, 1)
            ends[:, :count].bitwise_or_(self.stopping_criteria(ranked).view(-1, count))
        return ends if is_forced is None else ends & ~is_forced

    def _endings(
        self, state: BeamState, found: Candidates, ends: torch.Tensor, is_at_limit: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Two masks: which of the first candidates become finished hypotheses, and which of all cannot stay live."""
        if self.beam_finish != "all":
            return ends[:, : self.num_beams] | is_at_limit[:, None], ends
        places = torch.arange(ends.shape[1], device=ends.device)
        is_extra = places >= len(places) - self.num_beams * len(self.eos_token_id)
        is_cut = (ends | is_at_limit[:, None]) & (places < self.num_beams) & ~self._is_eos(found.tokens)
        return torch.where(is_extra, ends, is_cut), ends | is_extra

    def _best_live(self, candidates: Beams, ranks: torch.Tensor, is_out: torch.Tensor) -> Beams:
        scores = candidates.scores.masked_fill(is_out, -torch.inf)
        ranks = ranks.add(is_out, alpha=2 * LAST_RESORT)
        if self.beam_merge is not None and candidates.merger_state is not None:
            scores = merged(scores, scores, self.beam_merge.equivalent(candidates.merger_state))
            ranks = torch.where(scores > -torch.inf, scores, ranks + LAST_RESORT)
        return candidates._replace(scores=scores).take(ranks.topk(self.num_beams).indices)

    def _best_finished(
        self, finished: Beams, candidates: Beams, finishes: torch.Tensor, lengths: torch.Tensor
    ) -> Beams:
        new = candidates.first(finishes.shape[1])
        log_probs, lengths = new.scores.masked_fill(~finishes, -torch.inf), lengths.expand_as(finishes)
        new = new._replace(scores=self._scored(log_probs, lengths), lengths=lengths, log_probs=log_probs)
        pool = finished.join(new)
        if self.beam_merge is not None:
            assert pool.merger_state is not None and pool.log_probs is not None and pool.lengths is not None
            log_probs = merged(pool.log_probs, pool.scores, self.beam_merge.equivalent(pool.merger_state))
            pool = pool._replace(scores=self._scored(log_probs, pool.lengths.clamp(min=1)), log_probs=log_probs)
        scores, places = pool.scores.topk(self.num_beams)
        return pool.take(places, scores)

    def _scored(self, log_probs: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Applies `penalized`, but an empty beam stays empty, whatever a subclass makes of -inf."""
        return self.penalized(log_probs, lengths).masked_fill(log_probs == -torch.inf, -torch.inf)

    def _best_in_reach(self, candidates: Beams, live: Beams) -> torch.Tensor:
        """[inputs, 1] the log-probability that no later hypothesis can exceed."""
        return live.scores[:, :1]

    @property
    def _is_patient(self) -> bool:
        """Whether a live beam is judged at the greatest length that it may reach."""
        return self.early_stopping == "never" and self.length_penalty > 0

    def _is_settled(self, best: torch.Tensor, finished: Beams, lengths: torch.Tensor) -> torch.Tensor:
        """Whether each input's search may stop, by stock's rules for `early_stopping`."""
        worst = finished.scores[:, -1]
        is_hopeless = ~(self.penalized(best, lengths)[:, 0] > worst)
        return is_hopeless | (worst > -torch.inf) if self.early_stopping is True else is_hopeless


def _per_input(name: str, values: torch.Tensor | Sequence[int] | None, inputs: int, default: int) -> list[int]:
    if values is None:
        return [default] * inputs
    array = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    if array.shape != (inputs,) or array.dtype.kind not in "iu":
        raise ValueError(
            f"`{name}` has to hold an integer for each of {inputs} inputs, but has the shape {list(array.shape)}."
        )
    return array.tolist()
