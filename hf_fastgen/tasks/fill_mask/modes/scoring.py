"""The log-probabilities of whole targets at one mask. A target of k tokens gets k masks, revealed left to right."""

from functools import partial

import numpy as np
import torch

from hf_fastgen.tasks.fill_mask.modes.whole_targets import WholeTargets
from hf_fastgen.tasks.fill_mask.reader import Reader, Task
from hf_fastgen.tasks.fill_mask.texts import Text

# The forward passes in a round. The first rounds are small, so that finished targets soon rule out others.
_FIRST_ROUND, _LARGEST_ROUND = 4, 128


def _log_probs(tokens: np.ndarray, logits: torch.Tensor) -> np.ndarray:
    return logits[0].float().log_softmax(0)[torch.from_numpy(tokens).to(logits.device)].cpu().numpy()


def log_scores(
    reader: Reader, text: Text, mask: int, targets: WholeTargets, top_k: int | None = None, by_mean: bool = False
) -> Task[np.ndarray]:
    """With `top_k`, a target that cannot be among the best is left at -inf: further tokens only lower a score."""
    lengths, count = targets.lengths, len(targets.lengths)
    mask_id = reader.tokenizer.mask_token_id
    totals = np.zeros(count)
    depths = np.zeros(count, np.int64)  # how many tokens of each target are scored
    size = _LARGEST_ROUND if top_k is None or top_k >= count else _FIRST_ROUND
    while True:
        bounds = totals / lengths if by_mean else totals  # the best score that each target may still reach
        is_done = depths == lengths
        to_beat = np.partition(bounds[is_done], -top_k)[-top_k] if top_k and is_done.sum() >= top_k else -np.inf
        waiting = np.flatnonzero(~is_done & ~(bounds < to_beat))
        if not len(waiting):
            return np.where(is_done, totals, -np.inf)
        passes = targets.passes[targets.starts[waiting] + depths[waiting]]
        order = np.lexsort((passes, -bounds[waiting]))  # targets that share a pass have the same bound
        ends = np.flatnonzero(np.diff(passes[order], append=-1))[:size] + 1
        groups = np.split(waiting[order], ends)[:-1]  # the targets of each of the `size` most promising passes
        queries = []
        for group in groups:
            known, length = depths[group[0]], lengths[group[0]]
            revealed = text.filled(mask, targets.ids(group[0])[:known] + [mask_id] * (length - known))
            reply = partial(_log_probs, targets.tokens[targets.starts[group] + known])
            queries.append(reader.query(revealed, mask, reply, int(length), int(known)))
        replies = yield queries
        for group, log_probs in zip(groups, replies, strict=True):
            totals[group] += log_probs
            depths[group] += 1
        size = min(2 * size, _LARGEST_ROUND)


def relative_log_scores(reader: Reader, text: Text, targets: WholeTargets) -> Task[np.ndarray]:
    """Log-probabilities that add up to 1 over the targets. Targets of one token need only their own logits."""
    if (targets.lengths == 1).all():
        tokens = targets.tokens[targets.starts]
        (scores,) = yield [reader.query(text, 0, lambda logits: logits[0].float().cpu().numpy(), tokens=tokens)]
    else:
        scores = yield from log_scores(reader, text, 0, targets)
    return torch.from_numpy(scores).log_softmax(0).numpy()
