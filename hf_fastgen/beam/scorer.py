"""Beam search with no model in it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from hf_fastgen.beam.merging import PrefixMerger, merged
from hf_fastgen.beam.state import BeamResult, Beams, BeamState
from hf_fastgen.processors.columns import largest
from hf_fastgen.sampling import faults
from hf_fastgen.utils import compat
from hf_fastgen.utils.options import OPTIONS

# An empty place still has to hold a token. It ranks at this score, above -inf, so that it takes an allowed one:
# a caller's constraint may fail on a sequence that it forbade. No such score is ever stored.
_LAST_RESORT = -1e30
# Callers ban with -1e9 too. That is judged against the best candidate, since a low temperature lowers all of them.
_BANNED_BELOW_BEST = 1e9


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
        OPTIONS["brevity_penalty"].check("brevity_penalty", brevity_penalty)
        OPTIONS["beam_finish"].check("beam_finish", beam_finish)
        self.num_beams, self.max_length, self.pad_token_id = num_beams, max_length, pad_token_id
        self.eos_token_id = torch.as_tensor([] if eos_token_id is None else eos_token_id).long().reshape(-1)
        self.length_penalty, self.early_stopping, self.brevity_penalty = length_penalty, early_stopping, brevity_penalty
        self.beam_finish, self.beam_merge, self.stopping_criteria = beam_finish, beam_merge, stopping_criteria
        self.do_sample, self.generator = do_sample, generator

    def penalized(self, log_probs: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """The scores of finished hypotheses, from their summed log-probabilities and generated lengths."""
        lengths = lengths.to(log_probs.dtype)
        return log_probs / (lengths if self.brevity_penalty == "hf" else (5 + lengths) / 6) ** self.length_penalty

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
        limits = [
            min(limit, self.max_length) for limit in _per_input("max_lengths", max_lengths, inputs, self.max_length)
        ]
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
        empty = Beams(
            sequences,
            log_probs=nothing,
            scores=nothing,
            lengths=torch.zeros_like(parents),
            beam_indices=torch.full_like(sequences, -1, dtype=torch.int32),
            merger_state=None if self.beam_merge is None else self.beam_merge.initial_state(sequences[..., :length]),
        )
        first_only = nothing.masked_fill(parents == 0, 0)  # the others would find the same tokens
        return BeamState(
            length,
            live=replace(empty, log_probs=first_only, scores=first_only),
            finished=empty,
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
        """So many that `num_beams` are left if each beam's every EOS is one."""
        return max(2, 1 + len(self.eos_token_id)) * self.num_beams

    def _advance(self, state: BeamState, log_probs: torch.Tensor, shortlist: torch.Tensor | None = None) -> BeamState:
        """`log_probs` may be those of a `shortlist` of each beam's best tokens, if no other token is looked up."""
        inputs, beams = state.tokens.shape
        is_forced = (state.start_positions > state.length)[:, None]
        ranks, parents, tokens = self._best_candidates(state, log_probs, is_forced)
        if shortlist is not None:
            tokens = shortlist.flatten(1).gather(1, parents * shortlist.shape[2] + tokens)
        count = ranks.shape[1]
        if self.beam_finish == "all":
            ranks, parents, tokens = self._with_every_eos(state, log_probs, ranks, parents, tokens)
        candidates = self._extended(state, ranks, parents, tokens, is_forced)

        is_eos = (tokens[:, :, None] == self.eos_token_id).any(2)
        ends = is_eos.clone()
        if self.stopping_criteria is not None:
            ranked = candidates.sequences[:, :count, : state.length + 1].flatten(0, 1)
            ends[:, :count] |= self.stopping_criteria(ranked).view(inputs, count)
        ends &= ~is_forced
        is_at_limit = state.max_lengths <= state.length + 1
        places = torch.arange(ranks.shape[1], device=ranks.device)
        finishes = (ends | is_at_limit[:, None]) & (places < beams)
        if self.beam_finish == "all":
            finishes = torch.where(places < count, finishes & ~is_eos, ends)
        finished = self._best_finished(state.finished, candidates, finishes & ~state.is_done[:, None])
        live, chosen = self._best_live(candidates, ranks, ends | (places >= count))

        is_open = ~state.is_done
        has_nothing = (candidates.log_probs.amax(1) == -torch.inf) & (finished.scores[:, 0] == -torch.inf)
        found = torch.where(ranks.isnan().any(1), faults.NAN, has_nothing * faults.ALL_BANNED)
        is_settled = self._is_settled(state, live, finished) & ~is_forced[:, 0]
        return replace(
            state,
            length=state.length + 1,
            live=live,
            finished=finished,
            tokens=tokens.gather(1, chosen),
            parents=parents.gather(1, chosen),
            is_done=state.is_done | is_at_limit | is_settled,
            faults=found * is_open,
            last_live_sequences=torch.where(is_open[:, None, None], live.sequences, state.last_live_sequences),
            last_live_scores=torch.where(is_open[:, None], live.scores, state.last_live_scores),
            candidate_tokens=tokens,
            candidate_parents=parents,
        )

    def done(self, state: BeamState) -> torch.Tensor:
        """Whether every input is done, as a scalar tensor. `state.is_done` has each one's answer."""
        return state.is_done.all()

    def finish(self, state: BeamState) -> BeamResult:
        finished, length = state.finished, state.length
        positions = torch.arange(length, device=state.tokens.device)
        is_prefix = positions < state.start_positions[:, None, None]

        def shown(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return torch.where(
                is_prefix | (scores > -torch.inf)[:, :, None], sequences[..., :length], self.pad_token_id
            )

        is_found = finished.scores > -torch.inf
        return BeamResult(
            shown(finished.sequences, finished.scores),
            finished.scores,
            finished.lengths * is_found,
            torch.where(is_found[:, :, None] & ~is_prefix, finished.beam_indices[..., :length], -1),
            shown(state.last_live_sequences, state.last_live_scores),
            state.last_live_scores,
        )

    def _best_candidates(
        self, state: BeamState, log_probs: torch.Tensor, is_forced: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Totals, parents and tokens [inputs, candidates]."""
        width = log_probs.shape[2]
        if state.length < state.forced_until:
            is_next = torch.arange(width, device=log_probs.device) == state.live.sequences[:, :, state.length, None]
            log_probs = torch.where(is_forced[:, :, None], torch.where(is_next, 0.0, -torch.inf), log_probs)
        totals = (log_probs + state.live.log_probs.clamp(min=_LAST_RESORT)[:, :, None]).flatten(1)
        count = min(self._candidates_per_input, totals.shape[1])
        if not self.do_sample:
            ranks, columns = largest(totals, count)
        else:
            # The largest after adding Gumbel noise are a draw without replacement. The noise is finite, so bans hold.
            uniforms = torch.rand(totals.shape, generator=self.generator, dtype=totals.dtype, device=totals.device)
            _, columns = largest(uniforms.clamp_(1e-30, 1 - 2**-24).log_().neg_().log_().neg_().add_(totals), count)
            ranks = totals.gather(1, columns)
            if compat.SORTS_BEAM_SAMPLES:
                ranks, order = ranks.sort(descending=True)
                columns = columns.gather(1, order)
        return ranks, columns // width, columns % width

    def _with_every_eos(
        self, state: BeamState, log_probs: torch.Tensor, *candidates: torch.Tensor
    ) -> list[torch.Tensor]:
        totals = state.live.log_probs[:, :, None] + log_probs[:, :, self.eos_token_id]
        parents = torch.arange(self.num_beams, device=totals.device)[:, None]
        more = (extra.expand(totals.shape).flatten(1) for extra in (totals, parents, self.eos_token_id))
        return [torch.cat(pair, 1) for pair in zip(candidates, more, strict=True)]

    def _extended(
        self,
        state: BeamState,
        ranks: torch.Tensor,
        parents: torch.Tensor,
        tokens: torch.Tensor,
        is_forced: torch.Tensor,
    ) -> Beams:
        beams = state.live.take(parents)
        beams.sequences[:, :, state.length] = tokens
        first_rows = torch.arange(len(parents), device=parents.device)[:, None] * self.num_beams
        beams.beam_indices[:, :, state.length] = first_rows + parents
        floor = ranks.amax(1, keepdim=True).clamp(min=_LAST_RESORT / 2)
        log_probs = ranks.masked_fill(floor - ranks >= _BANNED_BELOW_BEST, -torch.inf)
        merger_state = beams.merger_state
        if self.beam_merge is not None and merger_state is not None:
            updated = self.beam_merge.update(merger_state, tokens)
            merger_state = torch.where(is_forced.view(-1, *[1] * (updated.dim() - 1)), merger_state, updated)
        lengths = beams.lengths + ~is_forced
        return replace(beams, log_probs=log_probs, scores=log_probs, lengths=lengths, merger_state=merger_state)

    def _merged(self, beams: Beams, log_probs: torch.Tensor, ranking: torch.Tensor) -> torch.Tensor:
        if self.beam_merge is None or beams.merger_state is None:
            return log_probs
        return merged(log_probs, ranking, self.beam_merge.equivalent(beams.merger_state))

    def _best_live(self, candidates: Beams, ranks: torch.Tensor, ends: torch.Tensor) -> tuple[Beams, torch.Tensor]:
        log_probs = candidates.log_probs.masked_fill(ends, -torch.inf)
        log_probs = self._merged(candidates, log_probs, log_probs)
        chosen = torch.where(log_probs > -torch.inf, log_probs, ranks + _LAST_RESORT * (1 + ends)).topk(self.num_beams)
        return replace(candidates, log_probs=log_probs, scores=log_probs).take(chosen.indices), chosen.indices

    def _best_finished(self, finished: Beams, candidates: Beams, finishes: torch.Tensor) -> Beams:
        pool = finished.join(replace(candidates, log_probs=candidates.log_probs.masked_fill(~finishes, -torch.inf)))

        def scored(log_probs: torch.Tensor) -> torch.Tensor:
            return torch.where(log_probs > -torch.inf, self.penalized(log_probs, pool.lengths.clamp(min=1)), -torch.inf)

        log_probs, scores = pool.log_probs, scored(pool.log_probs)
        if self.beam_merge is not None:
            log_probs = self._merged(pool, log_probs, scores)
            scores = scored(log_probs)
        return replace(pool, log_probs=log_probs, scores=scores).take(scores.topk(self.num_beams).indices)

    def _is_settled(self, state: BeamState, live: Beams, finished: Beams) -> torch.Tensor:
        """[inputs] by stock's rules for `early_stopping`."""
        worst = finished.scores[:, -1]
        is_patient = self.early_stopping == "never" and self.length_penalty > 0
        lengths = (state.max_lengths if is_patient else state.length + 1) - state.start_positions
        is_hopeless = ~(self.penalized(live.log_probs[:, :1], lengths[:, None].clamp(min=1))[:, 0] > worst)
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
