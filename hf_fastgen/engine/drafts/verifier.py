"""`Verifier`: feeds drafts and keeps their logits. The loop steps as always, but a right guess needs no pass."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from hf_fastgen.engine.drafts.costs import Pricing
from hf_fastgen.engine.drafts.proposer import Draft, Proposer
from hf_fastgen.runtime.runner.batch import Batch
from hf_fastgen.runtime.runner.feeders import DirectFeeder
from hf_fastgen.runtime.runner.inputs import last_tokens
from hf_fastgen.runtime.runner.runner import Passes, Steps

_MOST_AHEAD = 32  # the most tokens by which a row may be ahead of the loop


class _Prefetched(NamedTuple):
    logits: torch.Tensor  # [vocabulary]
    best: int | None  # their argmax, where rows run ahead of each other


@dataclass
class DraftRow:
    tokens: list[int]  # the real ones, and then the guesses that were fed
    limit: int  # the most tokens that are ever fed
    known: int  # the number of real tokens
    # The logits after the last real token, and after each guess. Empty if that token has yet to be fed.
    ahead: deque[_Prefetched] = field(default_factory=deque)
    has_ended: bool = False

    @property
    def fed(self) -> int:
        return self.known if self.has_ended else self.known - 1 + len(self.ahead)

    def accept(self, token: int) -> None:
        if self.tokens[self.known : self.known + 1] == [token]:
            self.ahead.popleft()
        else:
            self.tokens[self.known :] = [token]
            self.ahead.clear()
        self.known += 1

    def rewind(self) -> None:
        """Forgets the guesses, so that the last real token is fed again."""
        del self.tokens[self.known :]
        self.ahead.clear()

    def run_ahead(self, is_live: bool, allowed_length: Callable[[list[int]], int]) -> None:
        """Keeps the guesses that are the model's best tokens, and adds its best token after them as a further guess.

        Where the row's constraint bans the best token, a guess that it allows stays.
        """

        def best_after(guesses: int) -> int | None:
            best, end = self.ahead[guesses].best, self.known + guesses
            return best if best is not None and allowed_length([*self.tokens[:end], best]) > end else None

        allowed = min(len(self.ahead) - 1, allowed_length(self.tokens) - self.known)
        agreed = 0
        while agreed < allowed:
            guess = self.tokens[self.known + agreed]
            if guess != self.ahead[agreed].best and best_after(agreed) is not None:
                break
            agreed += 1
        del self.tokens[self.known + agreed :]
        self.ahead = deque(list(self.ahead)[: agreed + 1])
        best = best_after(agreed)
        if is_live and best is not None and agreed < _MOST_AHEAD and len(self.tokens) < self.limit:
            self.tokens.append(best)


class Verifier(DirectFeeder):
    """Feeds each row's new token together with a draft, whenever some row has no logits waiting.

    If rows may run ahead, the others use that pass to get further. Otherwise all are fed again, and keep in step.
    """

    def __init__(
        self, feeder: DirectFeeder, proposer: Proposer, rows: list[DraftRow], pricing: Pricing, is_rowwise: bool
    ) -> None:
        super().__init__(feeder.build, feeder.forward)
        self._proposer, self._rows, self._pricing = proposer, rows, pricing
        self._prompt_lengths = np.array([row.known for row in rows])
        self._is_rowwise = is_rowwise
        self._steps = 0

    def logits(self, batch: Batch, steps_left: int) -> Steps[torch.Tensor]:
        """A row that has ended borrows the logits of one that has not."""
        self._steps += 1
        rows = [self._rows[number] for number in batch.rows]
        for number, row in zip(batch.rows, rows, strict=True):
            generated = batch.requests[number].generated
            if len(generated) == self._steps:
                row.accept(generated[-1])
                self._proposer.observe(number, row.tokens[: row.known])
            elif not row.has_ended:
                row.rewind()
                row.has_ended = True
        if not all(row.ahead or row.has_ended for row in rows):
            yield from self._verify(batch, rows, steps_left)
        _, logits = self._step_ahead(rows, 0)
        return logits

    def prefetched(self, batch: Batch) -> list[tuple[list[int], torch.Tensor]]:
        rows = [self._rows[number] for number in batch.rows]
        steps = min(len(row.ahead) for row in rows if not row.has_ended)
        return [self._step_ahead(rows, step) for step in range(1, steps)]

    def _step_ahead(self, rows: list[DraftRow], step: int) -> tuple[list[int], torch.Tensor]:
        """Each row's token before that step, and the step's logits."""
        stand_in = next(row for row in rows if not row.has_ended)
        rows = [stand_in if row.has_ended else row for row in rows]
        logits = [row.ahead[step].logits for row in rows]
        tokens = [row.tokens[row.known + step - 1] for row in rows]
        return tokens, logits[0][None] if len(rows) == 1 else torch.stack(logits)

    def _verify(self, batch: Batch, rows: list[DraftRow], steps_left: int) -> Steps[None]:
        """Drafts for each row, and feeds the drafts in one pass."""
        runs_ahead = self._pricing.runs_ahead
        is_live = [batch.requests[number].is_live for number in batch.rows]
        for number, row, live in zip(batch.rows, rows, is_live, strict=True):
            if runs_ahead and row.ahead:
                row.run_ahead(live, partial(self._proposer.allowed_length, number))
            else:
                row.rewind()
        if runs_ahead:
            starts = np.array([row.fed for row in rows])
        else:
            starts = self._prompt_lengths[batch.rows] + self._steps - 1

        rooms = self._rooms(rows, starts, is_live)
        drafts = self._proposer.propose(batch.rows, [row.tokens for row in rows], rooms.tolist())
        width = self._best_width([draft for draft, live in zip(drafts, is_live, strict=True) if live])
        if width > rooms.max() + 1:
            width = max(narrower for narrower in self._pricing.widths if narrower <= rooms.max() + 1)
        for row, draft, start, room in zip(rows, drafts, starts, rooms, strict=True):
            row.tokens += draft.tokens[: width - 1]
            end = start + (min(width, room + 1) if runs_ahead else width)
            if room or not runs_ahead:  # a draft that is too short for the pass is filled up
                row.tokens += row.tokens[-1:] * (end - len(row.tokens))
        yield from self._feed(rows, starts, steps_left)

    def _rooms(self, rows: list[DraftRow], starts: np.ndarray, is_live: list[bool]) -> np.ndarray:
        """The most guesses for each row, in a pass that feeds it from its entry in `starts`."""
        rooms = np.array([row.limit for row in rows]) - starts - 1
        if not self._pricing.runs_ahead:
            rooms = rooms.min()
        # Without a recording, steps of one token cannot share a pass.
        can_widen = self.forward.is_replaying or not self._is_rowwise
        most = self._pricing.widths[-1] - 1 if can_widen and not self.forward.is_crowded else 0
        may_draft = [live and row.fed < len(row.tokens) for row, live in zip(rows, is_live, strict=True)]
        return np.where(may_draft, np.clip(rooms, 0, most), 0)

    def _feed(self, rows: list[DraftRow], starts: np.ndarray, steps_left: int) -> Steps[None]:
        cache, ends = self.cache, np.array([len(row.tokens) for row in rows])
        width = int((ends - starts).max())
        cache.trim(starts + cache.pads)
        cache.margin = 1 + max(len(row.ahead) for row in rows) + width
        tokens = last_tokens([row.tokens for row in rows], ends, width)
        logits = yield from self._logits_of(cache.upload(tokens), ends, steps_left)
        needs_best = self._pricing.runs_ahead and len(rows) > 1
        best = logits.argmax(2).tolist() if needs_best else [[None] * width] * len(rows)
        for i, row in enumerate(rows):
            if not row.has_ended:
                columns = range(width - ends[i] + starts[i], width)
                row.ahead += [_Prefetched(logits[i, column], best[i][column]) for column in columns]

    def _logits_of(self, tokens: torch.Tensor, ends: np.ndarray, steps_left: int) -> Steps[torch.Tensor]:
        """The logits [rows, width, vocabulary] of those tokens."""
        width = tokens.shape[1]
        if width == 1 or not self._is_rowwise:
            (logits,) = yield Passes([self.build(tokens, ends, width)], steps_left)
            return logits
        # Each token gets the pass that it would have had without drafts, which keeps stock's bits.
        self.cache.reserve(width)
        inputs = [self.build(tokens[:, [i]], ends - width + i + 1, 1) for i in range(width)]
        return torch.cat((yield Passes(inputs, steps_left)), 1)

    def _best_width(self, drafts: list[Draft]) -> int:
        return self._pricing.best(drafts, len(self.cache.ends))[0]

    def release(self, batch: Batch, indices: list[int]) -> None:
        ends = self.cache.ends.copy()
        ends[indices] = [self._rows[batch.rows[i]].known for i in indices]
        self.cache.trim(ends + self.cache.pads)
