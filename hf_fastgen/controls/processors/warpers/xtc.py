"""XTC ("exclude top choices")."""

import torch
from transformers import LogitsProcessor

from hf_fastgen.controls.processors.rows import RowProcessor, checked
from hf_fastgen.options.values import COUNT

THRESHOLD = 0.1


class XTCLogitsWarper(LogitsProcessor, RowProcessor):
    """With `probability`, removes all but the least likely of the tokens whose probability reaches `threshold`.

    It tosses no coin. Its scores are the mixture of both outcomes, so the draw that follows tosses it, under that
    draw's seed. Put it after the other warpers. Both numbers may be tensors [rows, 1].
    """

    row_attributes = ("probability", "threshold")
    is_warper = True

    def __init__(
        self,
        probability: float | torch.Tensor,
        threshold: float | torch.Tensor = THRESHOLD,
        min_tokens_to_keep: int = 1,
    ) -> None:
        COUNT.require("min_tokens_to_keep", min_tokens_to_keep)
        self.probability, self.threshold = checked("xtc_probability", probability), checked("xtc_threshold", threshold)
        self.min_tokens_to_keep = min_tokens_to_keep

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        shares = scores.softmax(1, dtype=torch.float32)
        is_possible = shares > 0
        least = torch.where((shares >= self.threshold) & is_possible, shares, 1).amin(1, keepdim=True)
        is_top = shares > least
        if self.min_tokens_to_keep > 1:
            is_top &= (is_possible & ~is_top).sum(1, keepdim=True) >= self.min_tokens_to_keep
        # With p the probability and m the mass that a cut leaves, a token that stays has its share times
        # (1 - p) + p / m, and a top one times 1 - p. Only the ratio matters.
        spared = shares.masked_fill_(is_top, 0).sum(1, keepdim=True) * (1 - self.probability)
        return torch.where(is_top, scores + (spared / (spared + self.probability)).log().to(scores.dtype), scores)
