"""A budget for a model's thinking, and constraints that wait until it has ended."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from hf_fastgen.constraints.constraint import Constraint
from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.options.values import NATURAL
from hf_fastgen.processors.rows import RowProcessor, checked
from hf_fastgen.text.characters import byte_counts, finishers
from hf_fastgen.text.entries import require_tokenizer
from hf_fastgen.text.thoughts import TAGS, Thoughts, through_first, through_last
from hf_fastgen.text.token_text import TokenText

ENDLESS = 2**23  # tokens


def _spelled(tag: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    ids = tokenizer.encode(tag, add_special_tokens=False)
    if not b"".join(map(TokenText(tokenizer).__getitem__, ids)).endswith(tag.encode()):
        raise ValueError(f"The tokenizer cannot write the tag {tag!r}. Set `thinking_tags` to the model's own.")
    return ids


class ThinkingBudgetLogitsProcessor(LogitsProcessor, RowProcessor):
    """Forces the closing one of `tags` once a row has generated `budget` tokens after the opening one.

    The prompt may have opened it. `budget` is a number, a tensor [rows, 1], or None for no limit. The processors in
    `answer`, for choices or a grammar, apply after the closing tag, or from the start in a row that does not think.
    `waits` [rows, 1] is False in the rows where they always apply from the start.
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
    ) -> None:
        NATURAL.require("prompt_length", prompt_length)
        OPTIONS["thinking_tags"].require(tags)
        require_tokenizer(tokenizer, "`thinking_tags`" if budget is None else "`thinking_budget`")
        if not all(isinstance(item, Constraint) for item in answer):
            raise ValueError("`answer` has to be a list of ChoicesLogitsProcessor or GrammarLogitsProcessor.")
        self.budget = ENDLESS if budget is None else checked("thinking_budget", budget)
        self.prompt_length, self.answer, self.waits = prompt_length, list(answer), waits
        self._thoughts = Thoughts(tokenizer, tags, prompt_length)
        self._opening, self._closing = (_spelled(tag, tokenizer) for tag in tags)
        self._on_device: dict[torch.device, list[torch.Tensor]] = {}

    def _tables(self, device: torch.device) -> list[torch.Tensor]:
        """The closing tag's tokens, its first 0, 1, 2, ... tokens after -1, the answers' EOS ids, and `byte_counts`."""
        if device not in self._on_device:
            ids = self._closing
            heads = [[-1] * (len(ids) - count) + ids[:count] for count in range(len(ids))]
            arrays = ids, heads, [token for item in self.answer for token in item.eos_ids]
            self._on_device[device] = [torch.from_numpy(np.array(array, np.int64)).to(device) for array in arrays]
            self._on_device[device].append(byte_counts(self._thoughts.token_text.tokenizer, device))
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
        if self.answer:
            scores, forced = self._answered(input_ids, scores, forced, opens, closes, eos_ids)
        only = torch.full_like(scores, -torch.inf).scatter_(1, forced.clamp(min=0), 0)
        only = torch.where(is_finishing, scores.masked_fill(~finishes, -torch.inf), only)
        return torch.where(forced >= 0, only, scores)

    def _answered(
        self,
        input_ids: torch.Tensor,
        scores: torch.Tensor,
        forced: torch.Tensor,
        opens: torch.Tensor,
        closes: torch.Tensor,
        eos_ids: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The scores and the forced tokens, with each constrained row held to one thought and then its answer."""
        start, step, opener = self.prompt_length, input_ids.shape[1] - self.prompt_length, self._opening[0]
        is_open = through_last(opens[:, :start]) > through_last(closes[:, :start])  # by the prompt
        is_held = torch.zeros_like(is_open)
        for item in self.answer:
            is_held |= True if item.numbers is None else item.numbers >= 0
        waits = is_held if self.waits is None else is_held & self.waits
        has_opened = ~is_open & (input_ids[:, start : start + 1] == opener).any(1, keepdim=True)
        closed = start + through_first(closes[:, start:])  # not the last, since the answer may hold tags too
        starts = torch.where(waits & (is_open | has_opened), closed, start)
        is_thinking = starts > input_ids.shape[1]

        forced = forced.masked_fill(is_held & ~is_thinking, -1)
        if 0 < step < len(self._opening):
            forced = forced.masked_fill(waits & has_opened, self._opening[step])
        # A thought cannot end the row, and its last token cannot begin the answer.
        banned = self._thoughts.closer.overruns(input_ids)
        banned = pad(banned, (0, scores.shape[1] - banned.shape[1])).index_fill(1, eos_ids, True)
        result = scores.masked_fill(banned & is_thinking, -torch.inf)
        for item in self.answer:
            result = item.constrain(input_ids, result, starts)
        if step == 0:
            result[:, opener] = torch.where((waits & ~is_open)[:, 0], scores[:, opener], result[:, opener])
        return result, forced
