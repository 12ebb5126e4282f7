"""Finds where a running sum of probabilities passes a limit, without sorting the vocabulary. For the CPU."""

from dataclasses import dataclass

import torch

from hf_fastgen.utils.device import is_host

# A bin is a float's exponent and the first 5 bits of its fraction. For floats from 0 up, bins are in their order.
_SHIFT = 18
_BINS = 2 ** (31 - _SHIFT)


@dataclass(frozen=True)
class MassCut:
    """The first token, in ascending order of keys, at which the sum exceeds the limit."""

    key: torch.Tensor  # [rows, 1]
    tied_before: tuple[torch.Tensor, torch.Tensor]  # rows and columns that have that key, but come before the token


def is_worthwhile(scores: torch.Tensor) -> bool:
    """Whether `find_cut` beats a sort. Its shapes depend on the data, so it needs a CPU, and a long row."""
    return is_host(scores.device) and scores.dtype == torch.float32 and scores.dim() == 2 and scores.shape[1] >= 4096


def find_cut(keys: torch.Tensor, probabilities: torch.Tensor, limit: float | torch.Tensor) -> MassCut | None:
    """A histogram finds the cut's bin, and only that bin is sorted. `keys` [rows, width] are not negative.

    Gives None if a row is NaN or never exceeds the limit.
    """
    if probabilities[:, 0].isnan().any():  # softmax spreads a NaN over its row
        return None
    bins = keys.detach().view(torch.int32) >> _SHIFT
    masses = keys.new_zeros(len(keys), _BINS + 1, dtype=torch.float64)
    # A few rows at a time, so that the 8-byte copies stay in the cache and need no fresh pages.
    parts = (tensor.split(2 * torch.get_num_threads()) for tensor in (masses[:, 1:], bins, probabilities.detach()))
    for some_masses, some_bins, some_probabilities in zip(*parts, strict=True):
        some_masses.scatter_add_(1, some_bins.long(), some_probabilities.double())
    mass_before = masses.cumsum(1)
    cut_bin = (mass_before[:, 1:] <= limit).sum(1, keepdim=True)
    if (cut_bin == _BINS).any():
        return None

    # NumPy compares and finds several times sooner than torch.
    found = torch.from_numpy((bins.numpy() == cut_bin.int().numpy()).ravel().nonzero()[0])
    rows, columns = found // keys.shape[1], found % keys.shape[1]
    counts = rows.bincount(minlength=len(keys))
    places = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
    members = rows.new_zeros(len(keys), int(counts.max())).index_put_((rows, places), columns)
    ranks = torch.arange(members.shape[1], device=rows.device)
    is_filler = ranks >= counts[:, None]
    member_keys, order = keys.gather(1, members).masked_fill(is_filler, torch.inf).sort(stable=True)
    members = members.gather(1, order)
    sums = mass_before.gather(1, cut_bin) + probabilities.gather(1, members).double().cumsum(1)
    cut_rank = torch.minimum((sums <= limit).sum(1), counts - 1)[:, None]
    key = member_keys.gather(1, cut_rank)
    tied_rows, tied_ranks = ((member_keys == key) & (ranks < cut_rank)).nonzero(as_tuple=True)
    return MassCut(key, (tied_rows, members[tied_rows, tied_ranks]))
