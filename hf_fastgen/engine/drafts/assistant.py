"""Drafts from an `assistant_model`, for as long as they pay. Costs are in passes of one token through the model."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from hf_fastgen.engine.drafts.assistant_runner import AssistantRunner
from hf_fastgen.engine.drafts.costs import LEAST_GAIN, Pricing
from hf_fastgen.engine.drafts.proposer import Draft, HitRate, Proposer
from hf_fastgen.utils.device import is_host

ALLOWANCE = 0.04  # of the model's own work so far, which the assistant may lose
_WINDOW = 32  # the last tokens, on which it starts until it can afford the whole text
_MOST_LAG = 64
_WORTH_OF_CONTEXT = 0.1  # of the steps that are left
# The assistant's probability for its guess, and how often one below, between and above those is right.
_CONFIDENCES = 0.15, 0.4, 0.7
_GREEDY_PRIORS, _SAMPLED_PRIORS = (0.3, 0.65, 0.8, 0.95), (0.1, 0.25, 0.5, 0.85)
_GREEDY_PRIOR, _SAMPLED_PRIOR = 0.75, 0.5  # of any guess
_DECAY = 0.97
_FADE = 0.99  # in each pass, so that an assistant that has failed gets another try


class _Reading(NamedTuple):
    """The pass that gives the first guess."""

    run: Callable[[], torch.Tensor]
    cost: float


@dataclass
class _Offer:
    """What one draft may use."""

    rows: int  # that are fed
    room: np.ndarray  # [rows that may draft]
    funds: float


class AssistantProposer(Proposer):
    """Runs the assistant where it beats the free drafts of `inner`.

    It keeps an account. Its passes and the wider pass of the model are paid from that, and the steps that they save are
    paid in. It never spends more than it has, so a call loses the `ALLOWANCE` at most.
    """

    def __init__(
        self,
        inner: Proposer,
        runner: AssistantRunner,
        pricing: Pricing,
        cost_of: Callable[[int], float],
        prompt_cost: float,
        limits: list[int],
        is_sampled: bool,
        longest: int,
    ) -> None:
        """`cost_of` prices a pass of the assistant, and `limits` has each row's most new tokens."""
        self._inner, self._runner, self._pricing, self._cost_of = inner, runner, pricing, cost_of
        self._limits, self._longest = limits, longest
        self._rate = HitRate(_SAMPLED_PRIOR if is_sampled else _GREEDY_PRIOR, _DECAY)
        self._rates = [HitRate(prior, _DECAY) for prior in (_SAMPLED_PRIORS if is_sampled else _GREEDY_PRIORS)]
        self._expected: dict[int, list[tuple[int, HitRate | None]]] = {}  # by row, after its real tokens
        self._known: dict[int, int] = {}  # by row, how many those are
        self._steps = [0] * len(limits)
        self._balance = ALLOWANCE * prompt_cost
        self._drafted_at: int | None = None  # the step of the last pass, if that had the assistant's drafts

    def observe(self, row: int, text: list[int]) -> None:
        self._inner.observe(row, text)
        self._steps[row] += 1
        self._known[row] = len(text)
        if expected := self._expected.get(row):
            guess, rate = expected.pop(0)
            if rate is not None:
                rate.add(guess == text[-1])
                self._rate.add(guess == text[-1])
            if guess != text[-1]:
                expected.clear()

    def allowed_length(self, row: int, text: list[int]) -> int:
        return self._inner.allowed_length(row, text)

    def propose(self, rows: list[int], texts: list[list[int]], most: list[int]) -> list[Draft]:
        drafts, step = self._inner.propose(rows, texts, most), self._pricing.cost_of(len(rows))
        self._settle(step)
        room = np.minimum(most, min(self._longest, self._runner.positions // 2))
        places = np.flatnonzero(room)
        if not len(places):
            return drafts
        width, gain = self._pricing.best([drafts[i] for i in places], len(rows))
        free_cost = self._pricing.cost_of(len(rows) * width)
        forgone = gain * step - free_cost  # what the free drafts were expected to save
        steps_left = max(self._limits[row] - self._steps[row] for row in rows)
        reading = self._reading(rows, texts, int(room.max()), steps_left * step)
        head_start = max(reading.cost - self._cost_of(len(rows)), 0)  # beyond a step, and due only once
        offer = _Offer(len(rows), room[places], self._balance - forgone - head_start)
        length, price = self._best_length(offer, np.ones((len(places), 0)))
        if not length or (free_cost / gain / LEAST_GAIN - price) * steps_left <= head_start:
            return drafts
        with self._runner.products():
            tokens, confidences = self._guess(reading.run(), offer, places, length)
        for i in places:
            own = self._draft(rows[i], texts[i], tokens[i, : room[i]].tolist(), confidences[i])
            drafts[i] = max(drafts[i], own, key=lambda draft: draft.gain)
        self._balance -= forgone + head_start + self._extra_cost(len(rows), tokens.shape[1])
        self._drafted_at = max(self._steps)
        return drafts

    def _settle(self, step: float) -> None:
        """Before a pass, which would cost `step` with no drafts."""
        self._balance += ALLOWANCE * step
        if self._drafted_at is None:
            self._rate.fade(_FADE)
        else:
            self._balance += (max(self._steps) - self._drafted_at - 1) * step
        self._drafted_at = None

    def _reading(self, rows: list[int], texts: list[list[int]], guesses: int, cost_left: float) -> _Reading:
        runner, lengths = self._runner, np.array([len(text) for text in texts])

        def start(context: int) -> _Reading:
            tokens = int(lengths.clip(max=context).sum())
            return _Reading(partial(runner.start, rows, texts, context), self._cost_of(tokens))

        lag, longest = runner.lag(rows, texts, guesses), int(lengths.max())
        is_behind = lag is None or lag > _MOST_LAG
        if (is_behind or not runner.has_whole_texts) and longest + guesses <= runner.positions:
            whole = start(longest)
            if whole.cost <= min(self._balance / 2, _WORTH_OF_CONTEXT * cost_left):
                return whole
        if lag is None or is_behind:
            return start(min(_WINDOW, runner.positions // 2))
        return _Reading(partial(runner.catch_up, rows, texts), self._cost_of(len(rows) * lag))

    def _extra_cost(self, rows: int, guesses: int) -> float:
        """Of making and feeding so many guesses."""
        pricing = self._pricing
        wider = pricing.cost_of(rows * pricing.width_for(guesses)) - pricing.cost_of(rows)
        return guesses * self._cost_of(rows) + wider

    def _best_length(self, offer: _Offer, rates: np.ndarray) -> tuple[int, float]:
        """Of a draft whose first guesses have these `rates` [rows, guesses], and the cost of a step with it."""
        made, most = rates.shape[1], int(offer.room.max())
        rates = np.concatenate([rates, np.full((len(rates), most - made), self._rate.value)], 1)
        gains = self._pricing.gains(rates.cumprod(1) * (np.arange(most) < offer.room[:, None]))
        step, prices = self._pricing.cost_of(offer.rows), {}
        for length in range(made, most + 1):
            extra = self._extra_cost(offer.rows, length)
            if length > made and extra > offer.funds:
                break
            prices[length] = (step + extra) / gains[length]
        return min(prices.items(), key=lambda item: item[1])

    def _guess(
        self, logits: torch.Tensor, offer: _Offer, places: np.ndarray, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and their probabilities [rows, guesses]. A CPU decides after each, and other devices are read once."""
        guesses: list[torch.Tensor] = []
        while True:
            confidence, tokens = logits.softmax(1).max(1, keepdim=True)
            guesses.append(torch.stack([tokens.float(), confidence]))
            if is_host(logits.device):
                confidences = torch.cat(guesses, 2)[1].numpy()[places]
                rates = np.array([[self._rate_at(one).value for one in row] for row in confidences])
                length, _ = self._best_length(offer, rates)
            if len(guesses) >= length:
                break
            logits = self._runner.step(tokens)
        ids, confidences = np.array(torch.cat(guesses, 2).tolist())
        self._runner.note(ids[:, :-1].astype(np.int64))
        return ids.astype(np.int64), confidences

    def _rate_at(self, confidence: float) -> HitRate:
        return self._rates[bisect(_CONFIDENCES, confidence)]

    def _draft(self, row: int, text: list[int], tokens: list[int], confidences: np.ndarray) -> Draft:
        rates = [self._rate_at(confidence) for confidence in confidences[: len(tokens)]]
        earlier = [(token, None) for token in text[self._known[row] :]]
        self._expected[row] = [*earlier, *zip(tokens, rates, strict=True)]
        draft = Draft(tokens, np.cumprod([rate.value for rate in rates]).tolist())
        return draft.cut(self.allowed_length(row, text + tokens) - len(text))
