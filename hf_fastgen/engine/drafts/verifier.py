"""`speculate`: a draft is a prefetch of logits. The loop steps as always, and a guessed token's step is free."""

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

_MOST_AHEAD = 32  # tokens of a row whose logits wait for the loop


class _Prefetched(NamedTuple):
    logits: torch.Tensor  # [vocabulary]
    best: int | None  # their argmax, where rows run ahead of each other


@dataclass
class DraftRow:
    tokens: list[int]  # the real ones, and then the guesses that were fed
    limit: int  # of the tokens that are ever fed
    known: int  # how many are real
    # What follows the last real token, and each guess. Empty if that token has yet to be fed.
    ahead: deque[_Prefetched] = field(default_factory=deque)
    has_ended: bool = False

    @property
    def fed(self) -> int:
        return self.known - 1 + len(self.ahead) if not self.has_ended else self.known

    def accept(self, token: int) -> None:
        if self.tokens[self.known : self.known + 1] == [token]:
            self.ahead.popleft()
        else:
            self.tokens[self.known :] = [token]
            self.ahead.clear()
        self.known += 1

    def rewind(self) -> None:
        """Forget the guesses, and feed the last real token again."""
        del self.tokens[self.known :]
        self.ahead.clear()

    def run_ahead(self, is_live: bool, allowed_length: Callable[[list[int]], int]) -> None:
        """Keep the guesses that are the model's best tokens, and take its next best token for one more.

        Where the row's constraint bans the best token, a guess that it allows stays.
        """

        def best_after(guesses: int) -> int | None:
            best, end = self.ahead[guesses].best, self.known + guesses
            return best if best is not None and allowed_length([*self.tokens[:end], best]) > end else None

        agreed, allowed = 0, min(len(self.ahead) - 1, allowed_length(self.tokens) - self.known)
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

    Where rows may run ahead, the others use that pass to get further. Otherwise all are fed again, and keep in step.
    """

    def __init__(
        self, feeder: DirectFeeder, proposer: Proposer, rows: list[DraftRow], pricing: Pricing, is_rowwise: bool
    ) -> None:
        super().__init__(feeder.build, feeder.forward)
        self._proposer, self._rows, self._pricing = proposer, rows, pricing
        self._runs_ahead, self._widths = pricing.runs_ahead, pricing.widths
        self._prompt_lengths = np.array([row.known for row in rows])
        self._is_rowwise, self._steps = is_rowwise, 0

    def logits(self, batch: Batch, steps_left: int) -> Steps[torch.Tensor]:
        """A row that has had its closing token gets the logits of any other."""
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
        return self._step_ahead(rows, 0)[1]

    def prefetched(self, batch: Batch) -> list[tuple[list[int], torch.Tensor]]:
        rows = [self._rows[number] for number in batch.rows]
        steps = min(len(row.ahead) for row in rows if not row.has_ended)
        return [self._step_ahead(rows, step) for step in range(1, steps)]

    def _step_ahead(self, rows: list[DraftRow], step: int) -> tuple[list[int], torch.Tensor]:
        """Each row's token before that step, and the step's logits."""
        spare = next(row for row in rows if not row.has_ended)
        rows = [spare if row.has_ended else row for row in rows]
        logits = [row.ahead[step].logits for row in rows]
        tokens = [row.tokens[row.known + step - 1] for row in rows]
        return tokens, logits[0][None] if len(rows) == 1 else torch.stack(logits)

    def _verify(self, batch: Batch, rows: list[DraftRow], steps_left: int) -> Steps[None]:
        """Drafts for each row, and feeds the drafts in one pass."""
        is_live = [batch.requests[number].is_live for number in batch.rows]
        for number, row, live in zip(batch.rows, rows, is_live, strict=True):
            if self._runs_ahead and row.ahead:
                row.run_ahead(live, partial(self._proposer.allowed_length, number))
            else:
                row.rewind()
        if self._runs_ahead:
            starts = np.array([row.fed for row in rows])
        else:
            starts = self._prompt_lengths[batch.rows] + self._steps - 1
        room = np.array([row.limit for row in rows]) - starts - 1
        room = room if self._runs_ahead else room.min()
        # Without a recording, steps of one token cannot share a pass.
        can_widen = self.forward.is_replaying or not self._is_rowwise
        most = self._widths[-1] - 1 if can_widen and not self.forward.is_crowded else 0
        may_draft = [live and row.fed < len(row.tokens) for row, live in zip(rows, is_live, strict=True)]
        room = np.where(may_draft, np.clip(room, 0, most), 0)
        drafts = self._proposer.propose(batch.rows, [row.tokens for row in rows], room.tolist())
        width = self._best_width([draft for draft, live in zip(drafts, is_live, strict=True) if live])
        if width > room.max() + 1:
            width = max(narrower for narrower in self._widths if narrower <= room.max() + 1)
        for row, draft, start, spare in zip(rows, drafts, starts, room, strict=True):
            row.tokens += draft.tokens[: width - 1]
            end = start + (min(width, spare + 1) if self._runs_ahead else width)
            if spare or not self._runs_ahead:  # a draft that is too short for the pass is filled up
                row.tokens += row.tokens[-1:] * (end - len(row.tokens))
        yield from self._feed(rows, starts, steps_left)

    def _feed(self, rows: list[DraftRow], starts: np.ndarray, steps_left: int) -> Steps[None]:
        cache, ends = self.cache, np.array([len(row.tokens) for row in rows])
        width = int((ends - starts).max())
        cache.trim(starts + cache.pads)
        cache.margin = 1 + max(len(row.ahead) for row in rows) + width
        tokens = last_tokens([row.tokens for row in rows], ends, width)
        logits = yield from self._logits_of(cache.upload(tokens), ends, steps_left)
        best = logits.argmax(2).tolist() if self._runs_ahead and len(rows) > 1 else [[None] * width] * len(rows)
        for i, row in enumerate(rows):
            columns = () if row.has_ended else range(width - ends[i] + starts[i], width)
            row.ahead += [_Prefetched(logits[i, column], best[i][column]) for column in columns]

    def _logits_of(self, tokens: torch.Tensor, ends: np.ndarray, steps_left: int) -> Steps[torch.Tensor]:
        """The logits [rows, width, vocabulary] of those tokens."""
        width = tokens.shape[1]
        if width == 1 or not self._is_rowwise:
            (logits,) = yield Passes([self.build(tokens, ends, width)], steps_left)
            return logits
        # Each token has the step that it would have alone, and so stock's bits.
        self.cache.reserve(width)
        inputs = [self.build(tokens[:, [i]], ends - width + i + 1, 1) for i in range(width)]
        return torch.cat((yield Passes(inputs, steps_left)), 1)

    def _best_width(self, drafts: list[Draft]) -> int:
        return self._pricing.best(drafts, len(self.cache.ends))[0]

    def release(self, batch: Batch, indices: list[int]) -> None:
        ends = self.cache.ends.copy()
        ends[indices] = [self._rows[batch.rows[i]].known for i in indices]
        self.cache.trim(ends + self.cache.pads)
