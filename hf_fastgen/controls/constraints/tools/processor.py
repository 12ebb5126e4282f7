"""The processor for a call in which some rows have tools."""

import bisect
import re
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hf_fastgen.controls.constraints.grammar.processor import RowGrammars, State
from hf_fastgen.controls.constraints.grammar.source import Lead
from hf_fastgen.options.per_row import Form
from hf_fastgen.text.calls.call_format import CallFormat


class ToolCallLogitsProcessor(RowGrammars):
    """`RowGrammars` in which the value of each form "tools" is the result of `tool_source`."""

    def __init__(
        self,
        grammars: list[Form],
        numbers: torch.Tensor | None,
        tokenizer: PreTrainedTokenizerBase,
        prompt_length: int,
        eos_token_id: Any,
        call_format: CallFormat,
        closing_tag: str,
    ) -> None:
        super().__init__(grammars, numbers, tokenizer, prompt_length, eos_token_id)
        self._format = call_format
        self._closing_tag = closing_tag.encode()

    def _has_tools(self, number: int) -> bool:
        return number >= 0 and self._sources[number].option == "tools"

    def sample_of(self, number: int) -> bytes:
        """How the chat template lays out calls, if that grammar has any."""
        return self._format.sample.encode() if self._has_tools(number) else b""

    def next_of_closing(self, before: bytes) -> int | None:
        """The token that goes on with the tag which closes a string, if the text `before` has begun that."""
        for quote in self._format.argument_list.quotes if self._format.argument_list else ():
            closing = quote.closing.lstrip()
            for length in reversed(range(2, len(closing))):
                if before.endswith(closing[:length].encode()):
                    return next(iter(self._tokens_of(closing[length:])), None)
        return None

    def _tokens_of(self, text: str) -> list[int]:
        added, spelled = self._format.tokens, super()._tokens_of
        return [
            token for word in self._format.words(text) for token in ([added[word]] if word in added else spelled(word))
        ]

    def _lead(self, number: int, before: list[int], follows_thought: bool) -> Lead:
        if follows_thought and self._has_tools(number):
            ending = self._token_text.join(before[-len(self._closing_tag) :])
            if not ending.endswith(self._closing_tag):
                return Lead.OPEN_THOUGHT
        return super()._lead(number, before, follows_thought)

    def _masked(self, scores: torch.Tensor, states: list[State | None], table: np.ndarray) -> torch.Tensor:
        """Gives EOS the probability of the banned tokens, in a row that has made its calls and may end.

        Otherwise the model would make a call that it never meant in place of a text, or write a call too many as text.
        """
        eos = self.eos_ids[0]
        if table[:, eos].all():  # as in every step of a call
            return super()._masked(scores, states, table)
        opener = self._format.tokens.get(self._format.tag or "")
        is_ending = np.zeros(len(states), bool)
        for row, (state, banned) in enumerate(zip(states, table, strict=True)):
            if state and self._has_tools(state.number) and not banned[eos]:
                has_no_call_left = opener in state.tokens and banned[opener]
                allows_no_text = 2 * np.count_nonzero(banned) > len(banned)
                is_ending[row] = has_no_call_left or allows_no_text
        if is_ending.any():
            goes_on = torch.from_numpy(~table).to(scores.device)
            goes_on[:, eos] = False
            ending = scores.masked_fill(goes_on, -torch.inf).logsumexp(1)
            may_end = torch.from_numpy(is_ending).to(scores.device) & (scores[:, eos] > -torch.inf)
            scores = scores.clone()
            scores[:, eos] = torch.where(may_end, ending, scores[:, eos])
        return super()._masked(scores, states, table)

    def starts_in_thought(self, input_ids: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        """Lets the answer start at a call that is made inside a thought which is still open."""
        if not self._format.tag:
            return starts
        numbers = torch.zeros_like(starts) if self.numbers is None else self.numbers
        found = []
        for number, start, *ids in torch.cat([numbers, starts, input_ids[:, self.prompt_length :]], 1).tolist():
            is_thinking = start > input_ids.shape[1] and self._has_tools(number)
            place = self._call_start(number, ids) if is_thinking else None
            found.append(start if place is None else self.prompt_length + place)
        return torch.from_numpy(np.array(found, np.int64)).to(starts.device)[:, None]

    def _call_start(self, number: int, thought: list[int]) -> int | None:
        """The place of the token with which a call begins, if any does. A tag before other text was only mentioned."""
        pieces = list(map(self._token_text.__getitem__, thought))
        for tag in re.finditer(re.escape(self._format.opening.encode()) + rb"\s*(?=\S)", b"".join(pieces)):
            place = bisect.bisect_right(list(accumulate(map(len, pieces))), tag.start())
            if self._is_possible(State(number, Lead.OPEN_THOUGHT, tuple(thought[place:]))):
                return place
        return None
