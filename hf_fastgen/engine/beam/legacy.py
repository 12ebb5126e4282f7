"""`BeamSearchScorer`, for loops that were written against transformers 4."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.nn.functional import pad

from hf_fastgen.engine.beam.scorer import FastBeamScorer
from hf_fastgen.engine.beam.state import Beams
from hf_fastgen.options.values import COUNT

TokenIds = int | Sequence[int] | torch.Tensor | None
BeamIndices = Sequence[Sequence[Any]] | torch.Tensor | None


class BeamSearchScorer:
    """The class that transformers 5 removed. The caller keeps the live beams, and `FastBeamScorer` ranks and judges."""

    def __init__(
        self,
        batch_size: int,
        num_beams: int,
        device: torch.device | str,
        length_penalty: float = 1.0,
        do_early_stopping: bool | str = False,
        num_beam_hyps_to_keep: int = 1,
        num_beam_groups: int = 1,
        max_length: int | None = None,
    ) -> None:
        counts = {"batch_size": batch_size, "num_beams": num_beams, "num_beam_groups": num_beam_groups}
        for name, value in {**counts, "num_beam_hyps_to_keep": num_beam_hyps_to_keep}.items():
            COUNT.require(name, value)
        if num_beams == 1 or num_beams % num_beam_groups or num_beam_hyps_to_keep > num_beams:
            raise ValueError(
                f"`num_beams` is {num_beams}, but has to be above 1, a multiple of `num_beam_groups` "
                f"({num_beam_groups}), and at least `num_beam_hyps_to_keep` ({num_beam_hyps_to_keep})."
            )
        if do_early_stopping == "never" and max_length is None:
            raise ValueError('`do_early_stopping="never"` needs `max_length`.')
        self.num_beams, self.num_beam_groups, self.group_size = num_beams, num_beam_groups, num_beams // num_beam_groups
        self.device, self.length_penalty, self.do_early_stopping = device, length_penalty, do_early_stopping
        self.num_beam_hyps_to_keep = num_beam_hyps_to_keep
        self._scorer = FastBeamScorer(
            self.group_size, max_length or 1, length_penalty=length_penalty, early_stopping=do_early_stopping
        )
        nothing = torch.full((batch_size, self.group_size), -torch.inf, device=device)
        no_tokens = torch.zeros(*nothing.shape, 0, dtype=torch.long, device=device)
        # The `lengths` of these beams count whole sequences, without the EOS.
        self._finished = [Beams(nothing, no_tokens, no_tokens, lengths=no_tokens.sum(2))] * num_beam_groups
        self._done = torch.zeros(batch_size, num_beam_groups, dtype=torch.bool, device=device)

    @property
    def is_done(self) -> bool:
        return bool(self._done.all())

    def process(
        self,
        input_ids: torch.Tensor,
        next_scores: torch.Tensor,
        next_tokens: torch.Tensor,
        next_indices: torch.Tensor,
        pad_token_id: int | torch.Tensor | None = None,
        eos_token_id: TokenIds = None,
        beam_indices: BeamIndices = None,
        group_index: int = 0,
        decoder_prompt_len: int = 0,
    ) -> dict[str, torch.Tensor]:
        """Chooses one group's next beams from its candidates [batch_size, n], which come best first."""
        size, scorer = self.group_size, self._scorer
        was_done = self._done[:, group_index, None].clone()
        if len(input_ids) != len(was_done) * size:
            raise ValueError(f"`input_ids` has {len(input_ids)} rows, but there are {len(was_done)} × {size} beams.")
        rows = next_indices + torch.arange(0, len(input_ids), size, device=next_indices.device)[:, None]
        is_eos = (next_tokens[:, :, None] == _ids(eos_token_id, next_tokens.device)).any(2)
        if (((~is_eos).sum(1, keepdim=True) < size) & ~was_done).any():
            raise ValueError(f"Fewer than {size} candidates of an input are not EOS. Pass more candidates.")
        paths = _paths(beam_indices, input_ids)[rows]
        if beam_indices is not None:
            paths = torch.cat([paths, rows[:, :, None]], 2)
        generated = input_ids.shape[1] + 1 - decoder_prompt_len
        self._add(group_index, Beams(next_scores, input_ids[rows], paths), is_eos[:, :size] & ~was_done, generated)

        horizon = scorer.max_length - decoder_prompt_len if scorer._is_patient else generated
        best, finished = next_scores.amax(1, keepdim=True).float(), self._finished[group_index]
        self._done[:, group_index] |= scorer._is_settled(best, finished, torch.full_like(best, horizon))
        chosen = is_eos.int().argsort(dim=1, stable=True)[:, :size]
        if pad_token_id is None and was_done.any():
            raise ValueError("An input is done before the others. Pass `pad_token_id`.")
        return {
            "next_beam_scores": next_scores.gather(1, chosen).masked_fill(was_done, 0).flatten(),
            "next_beam_tokens": next_tokens.gather(1, chosen).masked_fill(was_done, int(pad_token_id or 0)).flatten(),
            "next_beam_indices": rows.gather(1, chosen).masked_fill(was_done, 0).flatten(),
        }

    def finalize(
        self,
        input_ids: torch.Tensor,
        final_beam_scores: torch.Tensor,
        final_beam_tokens: torch.Tensor,
        final_beam_indices: torch.Tensor,
        max_length: int | None,
        pad_token_id: int | torch.Tensor | None = None,
        eos_token_id: TokenIds = None,
        beam_indices: BeamIndices = None,
        decoder_prompt_len: int = 0,
    ) -> dict[str, Any]:
        """Returns each input's best hypotheses. The live beams of groups that are not done compete too."""
        by_row = final_beam_scores, input_ids, _paths(beam_indices, input_ids)
        scores, sequences, paths = (part.unflatten(0, (*self._done.shape, -1)) for part in by_row)
        for group in range(self.num_beam_groups):
            live = Beams(scores[:, group], sequences[:, group], paths[:, group])
            is_open = ~self._done[:, group, None].expand_as(live.scores)
            self._add(group, live, is_open, input_ids.shape[1] - decoder_prompt_len)
        pool = functools.reduce(Beams.join, self._finished)
        best = pool.take(pool.scores.topk(self.num_beam_hyps_to_keep).indices)

        lengths, eos = cast(torch.Tensor, best.lengths).view(-1, 1), _ids(eos_token_id, input_ids.device)
        if pad_token_id is None and lengths.min() != lengths.max():
            raise ValueError("The hypotheses differ in length. Pass `pad_token_id`.")
        width = int(lengths.max()) + (len(eos) > 0)
        best = _widened(best, width if max_length is None else min(width, max_length))
        places = torch.arange(best.sequences.shape[2], device=lengths.device)
        sequences = best.sequences.flatten(0, 1).masked_fill(places >= lengths, int(pad_token_id or 0))
        return {
            "sequences": torch.where(places == lengths, eos[0], sequences) if len(eos) else sequences,
            "sequence_scores": best.scores.flatten(),
            "beam_indices": None if beam_indices is None else best.parents.flatten(0, 1),
        }

    def _add(self, group: int, beams: Beams, finishes: torch.Tensor, generated: int) -> None:
        length, first = beams.sequences.shape[2], beams.first(self.group_size)
        log_probs = first.scores.float().masked_fill(~finishes, -torch.inf)
        new = first._replace(
            scores=self._scorer.penalized(log_probs, torch.full_like(log_probs, generated)),
            lengths=torch.full_like(finishes, length, dtype=torch.long),
        )
        pool = _widened(self._finished[group], length + 1).join(_widened(new, length + 1))
        self._finished[group] = pool.take(pool.scores.topk(self.group_size).indices)


def _ids(ids: TokenIds, device: torch.device) -> torch.Tensor:
    return torch.as_tensor([] if ids is None else ids, device=device).long().reshape(-1)


def _paths(beam_indices: BeamIndices, input_ids: torch.Tensor) -> torch.Tensor:
    """A tensor [rows, steps] of the tuples of integers or scalar tensors that old loops keep."""
    if beam_indices is None:
        return input_ids[:, :0]
    return torch.tensor([list(map(int, path)) for path in beam_indices], dtype=torch.long, device=input_ids.device)


def _widened(beams: Beams, width: int) -> Beams:
    """Cuts or pads the beams to that many tokens."""
    sequences, parents = (pad(part, (0, width - part.shape[2]), value=-1) for part in (beams.sequences, beams.parents))
    return beams._replace(sequences=sequences, parents=parents)
