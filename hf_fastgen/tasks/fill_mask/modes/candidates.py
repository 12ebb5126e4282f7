"""The best fillings of one mask: single tokens, or whole targets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.tasks.fill_mask.modes.scoring import log_scores
from hf_fastgen.tasks.fill_mask.modes.whole_targets import TargetsByPlace
from hf_fastgen.tasks.fill_mask.reader import Reader, Task
from hf_fastgen.tasks.fill_mask.targets import TargetLists
from hf_fastgen.tasks.fill_mask.texts import Text


class Candidate(NamedTuple):
    log_score: float
    tokens: list[int]
    text: str


# Its arguments are a text, the index of one of its masks, and the most candidates to give.
Candidates = Callable[[Text, int, int], Task[list[Candidate]]]


def best_tokens(scores: torch.Tensor, count: int, allowed: np.ndarray | None) -> list[list[tuple[float, int]]]:
    """For each row of `scores` [masks, vocabulary], its best (score, token) pairs."""
    if allowed is not None:
        scores, count = scores[:, torch.from_numpy(allowed).to(scores.device)], min(count, len(allowed))
    if not 0 <= count <= scores.shape[1]:  # a RuntimeError, as in stock
        raise RuntimeError(f"`top_k` has to be from 0 to the vocabulary's {scores.shape[1]} tokens, but is {count}.")
    # In half precision ties are common, and `topk` puts them in stock's order.
    values, columns = scores.topk(count) if scores.dtype.itemsize < 4 else largest(scores, count)
    tokens = columns.cpu().numpy() if allowed is None else allowed[columns.cpu().numpy()]
    return [list(zip(*row, strict=True)) for row in zip(values.tolist(), tokens.tolist(), strict=True)]


def token_candidates(reader: Reader, allowed_in: Callable[[Text], np.ndarray | None]) -> Candidates:
    """Finds single tokens. Unless it is a target, a special token is left out, since it would leave a gap."""
    tokenizer = reader.tokenizer
    special = set(tokenizer.all_special_ids)

    def candidates(text: Text, mask: int, count: int) -> Task[list[Candidate]]:
        allowed = allowed_in(text)
        barred = special if allowed is None else set()

        def reply(logits: torch.Tensor) -> Any:
            return best_tokens(logits.float().log_softmax(1), min(count + len(barred), logits.shape[1]), allowed)[0]

        (pairs,) = yield [reader.query(text, mask, reply)]
        best = [(score, token) for score, token in pairs if token not in barred][:count]
        return [Candidate(score, [token], tokenizer.decode([token])) for score, token in best]

    return candidates


def whole_candidates(reader: Reader, lists: TargetLists, by_mean: bool) -> Candidates:
    by_place = TargetsByPlace(reader.tokenizer, lists)
    shared = None if lists.is_per_text else lists.distinct(0)

    def candidates(text: Text, mask: int, count: int) -> Task[list[Candidate]]:
        indices = lists.distinct(text.position) if shared is None else shared
        targets = by_place.at(text, mask, indices)
        scores = yield from log_scores(reader, text, mask, targets, count, by_mean)
        best = np.argsort(-scores / targets.lengths if by_mean else -scores, kind="stable")[:count]
        return [Candidate(float(scores[index]), targets.ids(index), lists.words[indices[index]]) for index in best]

    return candidates
