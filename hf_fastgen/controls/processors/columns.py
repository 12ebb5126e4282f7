"""Tensor operations that touch a few columns of the scores where the obvious ones touch them all."""

from collections.abc import Callable

import torch

from hf_fastgen.utils.device import is_host

_SCRATCH = "_hf_fastgen_is_scratch"


def on_scratch(processor: Callable, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Runs a processor on `scores` that nobody needs afterwards, so that it may do without a copy."""
    setattr(scores, _SCRATCH, True)
    result = processor(input_ids, scores)
    delattr(scores, _SCRATCH)
    return result


def writable(scores: torch.Tensor) -> torch.Tensor:
    """A copy of `scores`, or under `on_scratch` the tensor itself."""
    return scores if hasattr(scores, _SCRATCH) else scores.clone()


def rewrite(
    scores: torch.Tensor, columns: torch.Tensor, chosen: torch.Tensor, update: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """`writable(scores)` with `update` applied, once, at the `chosen` ones of `columns` [rows, n].

    Columns may repeat, and those outside the vocabulary are ignored.
    """
    if not is_host(scores.device):  # a copy costs less than the kernels below
        wider = torch.nn.functional.pad(scores, (1, 1))  # what is not chosen goes to a spare column
        columns = ((columns + 1) * chosen).clamp(0, scores.shape[1] + 1)
        return wider.scatter_(1, columns.long(), update(wider.gather(1, columns.long())))[:, 1:-1].contiguous()
    chosen = chosen & (columns >= 0) & (columns < scores.shape[1])
    # What is not chosen goes to column 0, and writes what a chosen one would there, or else what is there already.
    first_is_chosen = (chosen & (columns == 0)).any(1, keepdim=True)
    columns = (columns * chosen).long()
    old = scores.gather(1, columns)
    return writable(scores).scatter_(1, columns, torch.where(chosen | first_is_chosen, update(old), old))


def ban(scores: torch.Tensor, columns: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return rewrite(scores, columns, chosen, lambda old: torch.full_like(old, -torch.inf))


def largest(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`scores.topk(k)` for scores [rows, width]. Ties are in no particular order."""
    rows, width = scores.shape
    group_size = min(int((width / max(k, 1)) ** 0.5), 64)
    if not is_host(scores.device) or group_size < 8 or rows * width < 2**14:
        return scores.topk(k)
    # On a CPU `amax` is vectorised and `topk` is not. The k largest lie in the k groups with the largest maxima.
    groups = width // group_size
    covered = groups * group_size
    best_groups = scores[:, :covered].unflatten(1, (group_size, groups)).amax(1).topk(k, sorted=False).indices
    members = best_groups[:, :, None] + torch.arange(0, covered, groups, device=scores.device)
    rest = torch.arange(covered, width, device=scores.device).expand(rows, -1)
    columns = torch.cat([members.flatten(1), rest], 1)
    values, places = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, places)
