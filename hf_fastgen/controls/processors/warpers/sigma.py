"""Top-nσ: a cut at a distance below the best score."""

import torch
from transformers import LogitsProcessor

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.controls.processors.rows import RowProcessor, checked
from hf_fastgen.options.values import COUNT
from hf_fastgen.utils.device import is_host


def _deviation(values: torch.Tensor, ban: float) -> torch.Tensor:
    """[rows, 1] the standard deviation of the values above `ban`."""
    if is_host(values.device) and values.amin() > ban:
        return (values - values.mean(1, keepdim=True)).square_().mean(1, keepdim=True).sqrt()
    is_banned = values <= ban
    count = values.shape[1] - is_banned.sum(1, keepdim=True, dtype=torch.int32)
    kept = values.masked_fill(is_banned, 0)
    deviations = kept.sub_(kept.sum(1, keepdim=True) / count).masked_fill_(is_banned, 0)
    return (deviations.square_().sum(1, keepdim=True) / count).sqrt()


class TopNSigmaLogitsWarper(LogitsProcessor, RowProcessor):
    """Keeps the tokens within `n` standard deviations of the best score. Banned tokens do not count.

    `n` may be a tensor [rows, 1]. With 0 or less, all tokens stay.
    """

    row_attributes = ("n",)
    is_warper = True

    def __init__(self, n: float | torch.Tensor, min_tokens_to_keep: int = 1) -> None:
        COUNT.require("min_tokens_to_keep", min_tokens_to_keep)
        self.n, self.min_tokens_to_keep = checked("top_n_sigma", n), min_tokens_to_keep

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        values = scores.float()
        sigma = _deviation(values, torch.finfo(scores.dtype).min)  # `remove_invalid_values` makes bans that number
        # Dividing by False sends the floor of a row without a cut to -inf, or to NaN. Nothing is below either.
        floor = values.amax(1, keepdim=True) - sigma * abs(self.n) / (self.n > 0)
        if self.min_tokens_to_keep > 1:
            floor = floor.minimum(largest(values, min(self.min_tokens_to_keep, scores.shape[1]))[0][:, -1:])
        return torch.where(values < floor, -torch.inf, scores)
