"""Drafts from an `assistant_model`, for as long as they pay. A cost of 1 is the model's pass over one token."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from hf_fastgen.engine.drafts.assistant_runner import AssistantRunner
from hf_fastgen.engine.drafts.costs import LEAST_GAIN, Pricing
from hf_fastgen.engine.drafts.proposer import Draft, Guess, HitRate, Proposer
from hf_fastgen.utils.device import is_host

ALLOWANCE = 0.04  # the share of the model's work so far that the assistant may waste
_WINDOW = 32  # the assistant reads only so many last tokens, until it can afford the whole text
_MOST_LAG = 64  # an assistant that is more tokens behind starts anew instead of catching up
_WORTH_OF_CONTEXT = 0.1  # reading the whole text may cost this share of the steps that are left
# These bounds on the assistant's probability sort guesses into four classes. A prior is how often a class is right.
_CONFIDENCES = 0.15, 0.4, 0.7
_GREEDY_PRIORS, _SAMPLED_PRIORS = (0.3, 0.65, 0.8, 0.95), (0.1, 0.25, 0.5, 0.85)
_GREEDY_PRIOR, _SAMPLED_PRIOR = 0.75, 0.5  # for a guess that is not made yet, and so has no class
_DECAY = 0.97
_FADE = 0.99  # in each pass, so that an assistant that has failed gets another try


class _FirstPass(NamedTuple):
    """The assistant's pass that reads the texts and gives the logits of the first guess."""

    run: Callable[[], torch.Tensor]
    cost: float


@dataclass
class _Budget:
    """What the drafts of one pass may use."""

    rows: int  # the number of rows in the pass
    room: np.ndarray  # the most guesses for each row that may draft
    funds: float


class AssistantProposer(Proposer):
    """Runs the assistant where it beats the free drafts of `inner`.

    It keeps a balance, which pays for the assistant's passes and for the model's wider pass, and earns the steps that
    they save. It never spends more than it has, so a call loses the `ALLOWANCE` at most.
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
        self._expected: dict[int, list[Guess]] = {}  # by row, the guesses that follow its real tokens
        self._known: dict[int, int] = {}  # by row, the number of real tokens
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
        drafts = self._inner.propose(rows, texts, most)
        step_cost = self._pricing.cost_of(len(rows))
        self._earn(step_cost)
        room = np.minimum(most, min(self._longest, self._runner.positions // 2))
        places = np.flatnonzero(room)
        if not len(places):
            return drafts

        free_width, free_gain = self._pricing.best([drafts[i] for i in places], len(rows))
        free_cost = self._pricing.cost_of(len(rows) * free_width)
        forgone = free_gain * step_cost - free_cost  # what the free drafts were expected to save
        steps_left = max(self._limits[row] - self._steps[row] for row in rows)
        first_pass = self._first_pass(rows, texts, int(room.max()), steps_left * step_cost)
        setup_cost = max(first_pass.cost - self._cost_of(len(rows)), 0)  # it is paid once, and serves all later drafts
        budget = _Budget(len(rows), room[places], self._balance - forgone - setup_cost)
        length, price = self._best_length(budget, np.ones((len(places), 0)))
        saving_per_step = free_cost / free_gain / LEAST_GAIN - price
        if not length or saving_per_step * steps_left <= setup_cost:
            return drafts

        with self._runner.products():
            tokens, confidences = self._guess(first_pass.run(), budget, places, length)
        for i in places:
            assisted = self._draft(rows[i], texts[i], tokens[i, : room[i]].tolist(), confidences[i])
            drafts[i] = max(drafts[i], assisted, key=lambda draft: draft.gain)
        self._balance -= forgone + setup_cost + self._extra_cost(len(rows), tokens.shape[1])
        self._drafted_at = max(self._steps)
        return drafts

    def _earn(self, step_cost: float) -> None:
        """Adds the allowance for the coming pass to the balance, and the steps that the last drafts have saved."""
        self._balance += ALLOWANCE * step_cost
        if self._drafted_at is None:
            self._rate.fade(_FADE)
        else:
            self._balance += (max(self._steps) - self._drafted_at - 1) * step_cost
        self._drafted_at = None

    def _first_pass(self, rows: list[int], texts: list[list[int]], guesses: int, cost_left: float) -> _FirstPass:
        """Chooses between reading the whole texts, reading their last tokens, and catching up."""
        runner, lengths = self._runner, np.array([len(text) for text in texts])

        def start(context: int) -> _FirstPass:
            tokens = int(lengths.clip(max=context).sum())
            return _FirstPass(partial(runner.start, rows, texts, context), self._cost_of(tokens))

        lag, longest = runner.lag(rows, texts, guesses), int(lengths.max())
        is_behind = lag is None or lag > _MOST_LAG
        if (is_behind or not runner.has_whole_texts) and longest + guesses <= runner.positions:
            whole = start(longest)
            if whole.cost <= min(self._balance / 2, _WORTH_OF_CONTEXT * cost_left):
                return whole
        if lag is None or is_behind:
            return start(min(_WINDOW, runner.positions // 2))
        return _FirstPass(partial(runner.catch_up, rows, texts), self._cost_of(len(rows) * lag))

    def _extra_cost(self, rows: int, guesses: int) -> float:
        """What it costs to make so many guesses, and to widen the model's pass for them."""
        pricing = self._pricing
        wider = pricing.cost_of(rows * pricing.width_for(guesses)) - pricing.cost_of(rows)
        return guesses * self._cost_of(rows) + wider

    def _best_length(self, budget: _Budget, rates: np.ndarray) -> tuple[int, float]:
        """The draft length with the lowest cost per step, and that cost. `rates` [rows, n] are for the guesses made."""
        made, most = rates.shape[1], int(budget.room.max())
        rates = np.concatenate([rates, np.full((len(rates), most - made), self._rate.value)], 1)
        gains = self._pricing.gains(rates.cumprod(1) * (np.arange(most) < budget.room[:, None]))
        prices = {}
        for length in range(made, most + 1):
            extra = self._extra_cost(budget.rows, length)
            if length > made and extra > budget.funds:
                break
            prices[length] = (self._pricing.cost_of(budget.rows) + extra) / gains[length]
        best = min(prices, key=prices.__getitem__)
        return best, prices[best]

    def _guess(
        self, logits: torch.Tensor, budget: _Budget, places: np.ndarray, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the guesses and their probabilities [rows, guesses]. Only a CPU reconsiders `length` after each."""
        guesses: list[torch.Tensor] = []
        while True:
            confidence, tokens = logits.softmax(1).max(1, keepdim=True)
            guesses.append(torch.stack([tokens.float(), confidence]))
            if is_host(logits.device):
                confidences = torch.cat(guesses, 2)[1].numpy()[places]
                rates = np.array([[self._rate_at(value).value for value in row] for row in confidences])
                length, _ = self._best_length(budget, rates)
            if len(guesses) >= length:
                break
            logits = self._runner.step(tokens)
        ids, confidences = np.array(torch.cat(guesses, 2).tolist())
        self._runner.note_fed(ids[:, :-1].astype(np.int64))
        return ids.astype(np.int64), confidences

    def _rate_at(self, confidence: float) -> HitRate:
        return self._rates[bisect(_CONFIDENCES, confidence)]

    def _draft(self, row: int, text: list[int], tokens: list[int], confidences: np.ndarray) -> Draft:
        rates = [self._rate_at(confidence) for confidence in confidences[: len(tokens)]]
        earlier = [(token, None) for token in text[self._known[row] :]]
        self._expected[row] = [*earlier, *zip(tokens, rates, strict=True)]
        draft = Draft(tokens, np.cumprod([rate.value for rate in rates]).tolist())
        return draft.cut(self.allowed_length(row, text + tokens) - len(text))
