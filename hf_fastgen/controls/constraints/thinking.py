"""A budget for a model's thinking, and constraints that wait until it has ended."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from hf_fastgen.controls.constraints.constraint import Constraint
from hf_fastgen.controls.processors.rows import RowProcessor, checked
from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.options.values import NATURAL
from hf_fastgen.text.characters import byte_counts, finishers
from hf_fastgen.text.entries import require_tokenizer
from hf_fastgen.text.thoughts import Opening, Thoughts, spelled, through_first, through_last
from hf_fastgen.text.turns import TAGS
from hf_fastgen.utils.device import is_host

ENDLESS = 2**23  # the budget, in tokens, of a row that has none


class _Tables(NamedTuple):
    closing: torch.Tensor  # the tokens of the closing tag
    heads: torch.Tensor  # its first 0, 1, 2, ... tokens, padded on the left with -1
    eos_ids: torch.Tensor  # of the answers
    byte_counts: torch.Tensor


def _widened(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """A mask [rows, tokens] over the tokenizer's vocabulary, at the width of the model's."""
    return pad(tokens, (0, scores.shape[1] - tokens.shape[1]))


class ThinkingBudgetLogitsProcessor(LogitsProcessor, RowProcessor):
    """Forces the closing one of `tags` once a row has generated `budget` tokens after the opening one.

    The prompt may have opened it. `budget` is a number, a tensor [rows, 1], or None for no limit. A row with a budget
    has one thought, so no tag follows that. The processors in `answer`, for choices or a grammar, apply after the
    closing tag, or from the start in a row that does not think.
    `waits` [rows, 1] is False in the rows where they always apply from the start. `lead` is the white space that the
    model may write before the opening tag.
    """

    row_attributes = ("budget", "answer", "waits")

    def __init__(
        self,
        budget: int | torch.Tensor | None,
        tokenizer: PreTrainedTokenizerBase,
        prompt_length: int,
        tags: Sequence[str] = TAGS,
        answer: Sequence[Constraint] = (),
        waits: torch.Tensor | None = None,
        lead: str = "",
    ) -> None:
        NATURAL.require("prompt_length", prompt_length)
        OPTIONS["thinking_tags"].require(tags)
        require_tokenizer(tokenizer, "`thinking_tags`" if budget is None else "`thinking_budget`")
        if not all(isinstance(item, Constraint) for item in answer):
            raise ValueError("`answer` has to be a list of ChoicesLogitsProcessor or GrammarLogitsProcessor.")
        self.budget = ENDLESS if budget is None else checked("thinking_budget", budget)
        self.prompt_length = prompt_length
        self.answer = list(answer)
        self.waits = waits
        self._thoughts = Thoughts(tokenizer, tags, prompt_length)
        self._openings = [Opening(tokenizer, start + tags[0]) for start in {"", lead}]
        self._closing = spelled(tags[1], tokenizer)
        self._on_device: dict[torch.device, _Tables] = {}

    def _tables(self, device: torch.device) -> _Tables:
        if device not in self._on_device:
            ids = self._closing
            heads = [[-1] * (len(ids) - count) + ids[:count] for count in range(len(ids) + 1)]  # the last is whole
            eos_ids = [token for item in self.answer for token in item.eos_ids]
            starts, eos = (torch.from_numpy(np.array(array, np.int64)).to(device) for array in (heads, eos_ids))
            counts = byte_counts(self._thoughts.token_text.tokenizer, device)
            self._on_device[device] = _Tables(starts[-1], starts[:-1], eos, counts)
        return self._on_device[device]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        length, start = input_ids.shape[1], self.prompt_length
        if length < start:
            return scores.clone()
        closing, heads, eos_ids, counts = self._tables(scores.device)
        opens, closes = self._thoughts.ends(input_ids)
        # Another opening tag inside a thought does not renew the budget.
        opened = through_first(opens & (torch.arange(length, device=opens.device) >= through_last(closes)))
        is_due = length - opened.clamp(min=start) >= self.budget
        # A tag that the model has begun by itself is completed.
        recent = pad(input_ids, (len(closing), 0), value=-2)[:, None, -len(closing) :]
        written = through_last(((recent == heads) | (heads < 0)).all(2)) - 1
        # A character that it has begun comes before the tag.
        finishes = finishers(counts, input_ids, scores.shape[1]) & (scores > -torch.inf)
        is_finishing = is_due & (written == 0) & finishes.any(1, keepdim=True)
        forced = torch.where(is_due, closing[written], -1)
        # A row with a budget has one thought.
        is_over = closes[:, start:].any(1, keepdim=True) & (self.budget < ENDLESS)
        if self.answer:
            scores, answer_starts = self._answered(input_ids, scores, opens, closes, eos_ids)
            is_answering = answer_starts <= length
            # Tags are banned only where an answer could also end, so none that it needs is lost.
            can_end = (scores[:, eos_ids] > -torch.inf).any(1, keepdim=True)
            is_over &= can_end | ~is_answering
            # A thought within an answer's free text has the budget too.
            is_allowed = scores.gather(1, forced.clamp(min=0)) > -torch.inf
            can_close = can_end & is_allowed & (opened > answer_starts)
            forced = forced.masked_fill(is_answering & ~can_close, -1)
        if not is_host(scores.device) or is_over.any():
            ends_tag = self._thoughts.opener.next_ends(input_ids) | self._thoughts.closer.next_ends(input_ids)
            scores = scores.masked_fill(is_over & _widened(ends_tag, scores), -torch.inf)
        only = torch.full_like(scores, -torch.inf).scatter_(1, forced.clamp(min=0), 0)
        only = torch.where(is_finishing, scores.masked_fill(~finishes, -torch.inf), only)
        return torch.where(forced >= 0, only, scores)

    def _answered(
        self,
        input_ids: torch.Tensor,
        scores: torch.Tensor,
        opens: torch.Tensor,
        closes: torch.Tensor,
        eos_ids: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Holds each constrained row to one thought and then its answer.

        Returns the scores, and where each answer begins [rows, 1]: past the end in a row that is free or still thinks.
        """
        start, length = self.prompt_length, input_ids.shape[1]
        is_open = through_last(opens[:, :start]) > through_last(closes[:, :start])  # by the prompt
        is_held = torch.zeros_like(is_open)
        for item in self.answer:
            is_held |= True if item.numbers is None else item.numbers >= 0
        waits = is_held if self.waits is None else is_held & self.waits
        is_opened = reduce(or_, (opening.is_written(input_ids[:, start:]) for opening in self._openings))
        has_thought = waits & (is_open | is_opened)
        closed = start + through_first(closes[:, start:])  # not the last, since the answer may hold tags too
        starts = torch.where(has_thought, closed, start)
        for item in self.answer:
            starts = item.starts_in_thought(input_ids, starts)
        is_thinking = starts > length

        # A thought cannot end the row, and its last token cannot begin the answer.
        banned = _widened(self._thoughts.closer.overruns(input_ids), scores).index_fill(1, eos_ids, True)
        result = scores.masked_fill(banned & is_thinking, -torch.inf)
        for item in self.answer:
            result = item.constrain(input_ids, result, starts)
        if openings := [opening for opening in self._openings if length - start < opening.most_tokens]:
            leads_on = reduce(or_, (opening.next_tokens(input_ids[:, start:], scores.shape[1]) for opening in openings))
            result = self._with_opening(input_ids, scores, result, leads_on & waits & ~is_open)
        return result, starts.masked_fill(~is_held, length + 1)

    def _with_opening(
        self, input_ids: torch.Tensor, scores: torch.Tensor, answers: torch.Tensor, leads_on: torch.Tensor
    ) -> torch.Tensor:
        """The scores of the `answers`, and beside them those of the tokens that lead on to the opening tag."""
        result = torch.where(leads_on, scores, answers)
        if input_ids.shape[1] == self.prompt_length:
            return result
        # Once its first tokens can begin no answer, a row has to finish the tag, at no cost and despite bans.
        is_banned = (scores.masked_fill(~leads_on, -torch.inf) == -torch.inf).all(1, keepdim=True)
        only = scores.masked_fill(is_banned, 0).masked_fill(~leads_on, -torch.inf).log_softmax(1)
        for item in self.answer:
            result = torch.where(item.has_left(input_ids) & leads_on.any(1, keepdim=True), only, result)
        return result
