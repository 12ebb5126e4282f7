"""Checks a call's options, and picks the task that answers each of its texts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hf_fastgen.options.values import COUNT, FLAG
from hf_fastgen.tasks.fill_mask.modes import answers
from hf_fastgen.tasks.fill_mask.modes.candidates import token_candidates, whole_candidates
from hf_fastgen.tasks.fill_mask.modes.scoring import log_scores, relative_log_scores
from hf_fastgen.tasks.fill_mask.modes.whole_targets import TargetsByPlace
from hf_fastgen.tasks.fill_mask.reader import Reader, Task
from hf_fastgen.tasks.fill_mask.targets import TargetLists, first_tokens
from hf_fastgen.tasks.fill_mask.texts import Text

Mode = Callable[[Text], Task[Any]]
OPTIONS = {
    **dict.fromkeys(["whole_targets", "length_normalize", "joint", "fast_matmul", "exact"], FLAG),
    "num_beams": COUNT,
}
_LEAST_BEAMS = 5  # so that a small `top_k` gives the head of the default list


def answering(
    reader: Reader,
    resolve: Callable[[Any], np.ndarray],
    top_k: int = 5,
    targets: TargetLists | None = None,
    target_ids: np.ndarray | None = None,
    whole_targets: bool = False,
    length_normalize: bool = False,
    joint: bool = False,
    num_beams: int | None = None,
) -> Mode:
    """`resolve` is the pipeline's `get_target_ids`."""
    if length_normalize and (joint or not whole_targets):
        raise ValueError("`length_normalize` needs `whole_targets=True`, and does not work with `joint`.")
    if num_beams and not joint:
        raise ValueError("`num_beams` needs `joint=True`.")
    if whole_targets or joint:
        COUNT.require("top_k", top_k)
    tokenizer = reader.tokenizer
    beams = max(top_k, num_beams or _LEAST_BEAMS)

    if whole_targets:
        if targets is None:
            raise ValueError("`whole_targets=True` needs `targets`.")
        candidates = whole_candidates(reader, targets, length_normalize)
        answer: Callable = partial(answers.joint_answer, num_beams=beams) if joint else answers.whole_answer
        return lambda text: answer(tokenizer, text.without_spaces(tokenizer), top_k, candidates=candidates)

    has_id_per_word = targets is not None and (joint or targets.is_per_text)
    if targets is not None:
        target_ids = first_tokens(tokenizer, targets) if has_id_per_word else resolve(targets.words)

    def allowed_in(text: Text) -> np.ndarray | None:
        if targets is None or target_ids is None or not has_id_per_word:
            return target_ids
        return np.unique(target_ids[targets[text.position]])

    if joint:
        candidates = token_candidates(reader, allowed_in)
        return lambda text: answers.joint_answer(tokenizer, text, top_k, beams, candidates)
    return lambda text: answers.stock_answer(reader, text, top_k, allowed_in(text))


def scoring(reader: Reader, lists: TargetLists, normalize: str | None) -> Mode:
    if normalize not in (None, "targets"):
        raise ValueError(f'`normalize` has to be None or "targets", but is {normalize!r}.')
    by_place = TargetsByPlace(reader.tokenizer, lists)

    def task(text: Text) -> Task[np.ndarray]:
        text = text.without_spaces(reader.tokenizer)
        targets = by_place.at(text, 0, lists[text.position])
        return relative_log_scores(reader, text, targets) if normalize else log_scores(reader, text, 0, targets)

    return task
