"""A text's answer: stock's, that for whole targets, or that for all masks together."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hf_fastgen.engine.beam.scorer import FastBeamScorer
from hf_fastgen.tasks.fill_mask.modes.candidates import Candidate, Candidates, best_tokens
from hf_fastgen.tasks.fill_mask.reader import Query, Reader, Task, together
from hf_fastgen.tasks.fill_mask.texts import Text


class _Beam(NamedTuple):
    log_score: float
    text: Text  # with the masks so far filled in
    fillings: list[Candidate]


def _per_mask(
    tokenizer: PreTrainedTokenizerBase, text: Text, fillings: list[list[tuple[list[int], dict[str, Any]]]]
) -> list[Any]:
    """Stock's structure, from each mask's candidates: their tokens, and their entries without `sequence`."""
    pad_id = tokenizer.pad_token_id
    is_single = len(text.masks) == 1

    def sequence(mask: int, tokens: list[int]) -> str:
        ids = [token for token in text.ids_with(mask, tokens) if token != pad_id]
        return tokenizer.decode(ids, skip_special_tokens=is_single)

    answers = [
        [{**entry, "sequence": sequence(mask, tokens)} for tokens, entry in candidates]
        for mask, candidates in enumerate(fillings)
    ]
    return answers[0] if is_single else answers


def stock_answer(reader: Reader, text: Text, top_k: int, allowed: np.ndarray | None) -> Task[list[Any]]:
    def reply(logits: torch.Tensor) -> Any:
        logits = logits.cpu() if reader.ranks_on_cpu else logits
        return best_tokens(logits.softmax(-1), top_k, allowed)

    def entry(score: float, token: int) -> tuple[list[int], dict[str, Any]]:
        return [token], {"score": score, "token": token, "token_str": reader.tokenizer.decode([token])}

    if window := reader.window(text, text.masks[0], text.masks[-1] + 1):
        queries = [Query(window.encoded, [place - window.shift for place in text.masks], reply)]
    else:  # the masks are too far apart for one window
        queries = [reader.query(text, mask, reply) for mask in range(len(text.masks))]
    replies = yield queries
    return _per_mask(reader.tokenizer, text, [[entry(*pair) for pair in best] for masks in replies for best in masks])


def whole_answer(tokenizer: PreTrainedTokenizerBase, text: Text, top_k: int, candidates: Candidates) -> Task[list[Any]]:
    def entry(log_score: float, tokens: list[int], word: str) -> tuple[list[int], dict[str, Any]]:
        scores = {"score": math.exp(log_score), "log_score": log_score}
        return tokens, {**scores, "token": tokens[0], "tokens": tokens, "token_str": word}

    found = yield from together(candidates(text, mask, top_k) for mask in range(len(text.masks)))
    return _per_mask(tokenizer, text, [[entry(*candidate) for candidate in best] for best in found])


def joint_answer(
    tokenizer: PreTrainedTokenizerBase, text: Text, top_k: int, num_beams: int, candidates: Candidates
) -> Task[list[Any]]:
    """Beam search, in which a step fills one mask. The scorer's tokens are the ranks of each beam's candidates."""
    scorer = FastBeamScorer(num_beams, len(text.masks))
    state = scorer.start(torch.zeros(1, 0, dtype=torch.long))
    beams = [_Beam(0.0, text, [])]
    for mask in range(len(text.masks)):
        found = yield from together(candidates(beam.text, mask, num_beams) for beam in beams)
        log_probs = torch.full((num_beams, num_beams), -torch.inf)
        for row, best in zip(log_probs, found, strict=False):
            row[: len(best)] = torch.tensor(_scores_without_repeats(best))
        state = scorer.step(state, log_probs)
        chosen = zip(state.live_scores[0].tolist(), state.parents[0].tolist(), state.tokens[0].tolist(), strict=True)
        parents, beams = beams, []
        for score, index, rank in chosen:
            if score > -math.inf:
                parent, filling = parents[index], found[index][rank]
                beams.append(_Beam(score, parent.text.filled(mask, filling.tokens), [*parent.fillings, filling]))
    return [
        {
            "score": math.exp(log_score),
            "log_score": log_score,
            "tokens": [token for filling in fillings for token in filling.tokens],
            "token_strs": [filling.text for filling in fillings],
            "sequence": tokenizer.decode(filled.ids, skip_special_tokens=True),
        }
        for log_score, filled, fillings in beams[:top_k]
    ]


def _scores_without_repeats(candidates: list[Candidate]) -> list[float]:
    """Of candidates with the same tokens, as "Tea" and "tea" may have, all but the first get -inf."""
    first = {tuple(candidate.tokens): candidate for candidate in reversed(candidates)}
    return [found.log_score if first[tuple(found.tokens)] is found else -math.inf for found in candidates]
