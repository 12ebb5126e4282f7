"""From logits to tokens: the processors, then the warpers on as few columns as they need, then the draw."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import InfNanRemoveLogitsProcessor, LogitNormalization, TemperatureLogitsWarper

from hf_fastgen.controls.processors.columns import largest
from hf_fastgen.controls.processors.rows import for_rows, is_among, is_warper
from hf_fastgen.controls.processors.warpers.sigma import TopNSigmaLogitsWarper
from hf_fastgen.controls.processors.warpers.truncation import FastTopKLogitsWarper, RowTopK
from hf_fastgen.controls.sampling.draw import draw, draw_among
from hf_fastgen.controls.sampling.processing import Processing
from hf_fastgen.utils.rows import index_of

_TOP_K = (FastTopKLogitsWarper, RowTopK)


class Choice(NamedTuple):
    tokens: torch.Tensor  # [rows]
    peaks: torch.Tensor  # [rows] the highest scores in float32, by which the host tells a fault
    scores: torch.Tensor | None  # [rows, vocabulary]
    logprobs: torch.Tensor | None  # [rows]


def split_warpers(processors: list, custom: list) -> tuple[list, list]:
    """The processors, and the warpers that `generate` put after them."""
    start = len(processors)
    while start and is_warper(processors[start - 1]) and not is_among(processors[start - 1], custom):
        start -= 1
    return list(processors[:start]), list(processors[start:])


def narrowing_cut(warpers: list) -> FastTopKLogitsWarper | RowTopK | None:
    """The top-k warper, if only top-nσ and a temperature come before it. They keep the tokens' order."""
    first = next((item for item in warpers if type(item) not in (TopNSigmaLogitsWarper, TemperatureLogitsWarper)), None)
    return first if isinstance(first, _TOP_K) else None


@dataclass
class _Lane:
    """Rows that choose in the same way: greedily, by a draw after top-k, or by a draw from all tokens."""

    places: torch.Tensor | None  # among the fed rows, or None for all
    rows: torch.Tensor
    is_sampled: bool
    warpers: list


class Sampler:
    """Chooses the next token of each row that the model is fed."""

    def __init__(
        self,
        processors: list,
        warpers: list,
        is_sampled: list[bool],
        has_top_k: list[bool],
        device: torch.device,
        wants_scores: bool = False,
        wants_logprobs: bool = False,
    ) -> None:
        self._processing, self._warpers = Processing(processors, len(is_sampled)), warpers
        self._kinds = [(sampled, sampled and top_k) for sampled, top_k in zip(is_sampled, has_top_k, strict=True)]
        self._device, self._wants_scores, self._wants_logprobs = device, wants_scores, wants_logprobs
        # InfNanRemove turns bans into finite scores, which tie in great numbers, and stock's `scores` show them all.
        self._may_narrow = not (wants_scores and InfNanRemoveLogitsProcessor in map(type, processors))
        self._make_lanes(list(range(len(is_sampled))))

    def restrict(self, rows: list[int]) -> None:
        """From now on, only these rows of the batch are fed."""
        self._processing.restrict(index_of(rows, self._device))
        self._make_lanes(rows)

    def _make_lanes(self, rows: list[int]) -> None:
        kinds = [self._kinds[row] for row in rows]
        self._lanes = []
        for is_sampled, has_top_k in sorted(set(kinds)):
            places = [place for place, kind in enumerate(kinds) if kind == (is_sampled, has_top_k)]
            index = index_of([rows[place] for place in places], self._device)
            warpers = [
                for_rows(warper, index, len(self._kinds))
                for warper in self._warpers
                if type(warper) is LogitNormalization or (has_top_k if isinstance(warper, _TOP_K) else is_sampled)
            ]
            lane_places = None if len(places) == len(rows) else index_of(places, self._device)
            self._lanes.append(_Lane(lane_places, index, is_sampled, warpers))

    def __call__(self, input_ids: torch.Tensor, logits: torch.Tensor, uniforms: torch.Tensor | None) -> Choice:
        """`input_ids` and `uniforms` have the whole batch. `logits` and the result have the fed rows."""
        scores, _ = self._processing(input_ids, logits)
        if len(self._lanes) == 1:
            return self._choose(self._lanes[0], input_ids, scores, uniforms)
        choices = [self._choose(lane, input_ids, scores[lane.places], uniforms) for lane in self._lanes]
        order = torch.cat([lane.places for lane in self._lanes]).argsort()  # type: ignore[misc]
        fields: list = [None if parts[0] is None else torch.cat(parts)[order] for parts in zip(*choices, strict=True)]
        return Choice(*fields)

    def _choose(
        self, lane: _Lane, input_ids: torch.Tensor, scores: torch.Tensor, uniforms: torch.Tensor | None
    ) -> Choice:
        width, warpers = scores.shape[1], list(lane.warpers)
        tokens = None  # the token of each column, once the scores are narrowed
        cut = narrowing_cut(warpers) if self._may_narrow else None
        if warpers and type(warpers[0]) is TopNSigmaLogitsWarper:  # it measures all the scores
            scores = warpers.pop(0)(input_ids, scores)
        if cut is not None and 2 * cut.top_k < width:  # twice k, because top-k keeps what ties with its last token
            scores, tokens = largest(scores, 2 * cut.top_k)
        while warpers and type(warpers[0]) is TemperatureLogitsWarper:
            scores = warpers.pop(0)(input_ids, scores)
        # Faults show here: a temperature may overflow, and a later warper may turn -inf into NaN.
        if tokens is None:
            peaks = scores.amax(1) if warpers or lane.is_sampled else None
        else:
            peaks, scores = scores[:, 0], warpers.pop(0).cut_sorted(scores)
            tokens, order = tokens.sort()
            scores = scores.gather(1, order)
        for warper in warpers:
            scores = warper(input_ids, scores)

        if lane.is_sampled and uniforms is not None:
            probabilities = scores.softmax(1)
            if len(scores) != len(uniforms):
                uniforms = uniforms[lane.rows]
            places = draw(probabilities, uniforms) if tokens is None else draw_among(probabilities, tokens, uniforms)
        else:
            best, places = scores.max(1, keepdim=True)
            peaks = best[:, 0] if peaks is None else peaks
        logprobs = scores.log_softmax(1).gather(1, places)[:, 0] if self._wants_logprobs else None
        if tokens is not None:
            places = tokens.gather(1, places)
            if self._wants_scores:
                scores = scores.new_full((len(scores), width), -torch.inf).scatter_(1, tokens, scores)
        assert peaks is not None
        return Choice(places[:, 0], peaks.float(), scores if self._wants_scores else None, logprobs)
