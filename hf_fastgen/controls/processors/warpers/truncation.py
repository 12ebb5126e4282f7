"""Warpers that cut the tail of the distribution."""

import torch
from transformers import LogitsProcessor, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, TypicalLogitsWarper

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.controls.processors.rows import RowProcessor
from hf_fastgen.controls.processors.warpers.mass_cut import find_cut, is_worthwhile


def _spare(removed: torch.Tensor, merits: torch.Tensor, count: int) -> torch.Tensor:
    """Where a cut leaves fewer than `count` tokens, leave the `count` of highest merit. A cut always leaves one."""
    if count > 1 and (too_few := removed.shape[1] - removed.count_nonzero(1) < count).any():
        _, best = largest(merits[too_few], min(count, removed.shape[1]))
        removed[too_few] = torch.ones_like(removed[too_few]).scatter_(1, best, False)
    return removed


def nucleus(
    scores: torch.Tensor, tail: float | torch.Tensor, filter_value: float, min_tokens_to_keep: int
) -> torch.Tensor | None:
    """`scores` without the least likely tokens that sum to at most `tail`, or None where a sort has to do that."""
    if not is_worthwhile(scores):
        return None
    probabilities = scores.softmax(-1)
    cut = find_cut(probabilities, probabilities, tail)
    if cut is None:
        return None
    removed = probabilities < cut.key
    del probabilities  # the result can take its pages
    removed[cut.tied_before] = True
    return torch.where(_spare(removed, scores, min_tokens_to_keep), filter_value, scores)


class FastTopKLogitsWarper(TopKLogitsWarper, RowProcessor):
    """`TopKLogitsWarper` that ranks only the parts of a row that can hold its k largest."""

    is_warper = True

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        values, _ = largest(scores.flatten(0, -2), min(self.top_k, scores.shape[-1]))
        return torch.where(scores < values[:, -1].view(*scores.shape[:-1], 1), self.filter_value, scores)

    def cut_sorted(self, values: torch.Tensor) -> torch.Tensor:
        """Makes the same cut in `values` [rows, more than k], which descend."""
        return values.masked_fill(values < values[:, self.top_k - 1, None], self.filter_value)


class FastTopPLogitsWarper(TopPLogitsWarper, RowProcessor):
    """`TopPLogitsWarper` that, on a CPU, does not sort the vocabulary."""

    row_attributes = ("top_p",)
    is_warper = True

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        kept = nucleus(scores, 1 - self.top_p, self.filter_value, self.min_tokens_to_keep)
        # On mps, `sort` is wrong on input that is not contiguous.
        return super().__call__(input_ids, scores.contiguous()) if kept is None else kept


class FastMinPLogitsWarper(MinPLogitsWarper, RowProcessor):
    """`MinPLogitsWarper` that ranks nothing unless more than the best token has to stay."""

    row_attributes = ("min_p",)
    is_warper = True

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        probabilities = scores.softmax(-1)
        removed = probabilities < probabilities.amax(-1, keepdim=True) * self.min_p
        if self.min_tokens_to_keep > 1:
            _, best = largest(scores.flatten(0, -2), min(self.min_tokens_to_keep, scores.shape[-1]))
            removed.scatter_(-1, best.view(*scores.shape[:-1], -1), False)
        return torch.where(removed, self.filter_value, scores)


class FastTypicalLogitsWarper(TypicalLogitsWarper, RowProcessor):
    """`TypicalLogitsWarper` that, on a CPU, does not sort the vocabulary."""

    is_warper = True

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if is_worthwhile(scores):
            log_probabilities = scores.log_softmax(-1)
            mean = (log_probabilities * log_probabilities.exp()).nansum(-1, keepdim=True)
            distances = (log_probabilities - mean).abs_()
            # The sum has to reach the mass, not exceed it.
            if (cut := find_cut(distances, scores.softmax(-1), self.mass * (1 - 1e-12))) is not None:
                removed = _spare(distances > cut.key, distances.neg_(), self.min_tokens_to_keep)
                return torch.where(removed, self.filter_value, scores)
        return super().__call__(input_ids, scores.contiguous())


class RowTopK(LogitsProcessor, RowProcessor):
    """Top-k with its own k [rows, 1] for each row. `top_k` is at least the largest of them."""

    row_attributes = ("ks",)
    is_warper = True

    def __init__(self, ks: torch.Tensor, top_k: int) -> None:
        self.ks, self.top_k = ks, top_k

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        values, _ = largest(scores, min(self.top_k, scores.shape[1]))
        return torch.where(scores < values.gather(1, self.ks.clamp(max=values.shape[1]) - 1), -torch.inf, scores)

    def cut_sorted(self, values: torch.Tensor) -> torch.Tensor:
        return values.masked_fill(values < values.gather(1, self.ks - 1), -torch.inf)
