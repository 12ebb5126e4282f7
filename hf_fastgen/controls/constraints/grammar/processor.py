"""Limits the generated part to a JSON schema, a regular expression or a grammar."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hf_fastgen.controls.constraints.constraint import Constraint, eos_ids_of
from hf_fastgen.controls.constraints.grammar.source import Lead, explained, matcher_of, source_of, vocabulary_of
from hf_fastgen.controls.processors.columns import writable
from hf_fastgen.options.declarations import GRAMMARS
from hf_fastgen.options.per_row import Form
from hf_fastgen.options.values import NATURAL
from hf_fastgen.text.entries import require_tokenizer
from hf_fastgen.text.token_text import TokenText

if TYPE_CHECKING:
    from llguidance import LLMatcher

_UNSEEN = object()  # in place of the matcher of a state that the last step did not have


class State(NamedTuple):
    """Where a row is in its grammar."""

    number: int  # of the grammar
    lead: Lead
    tokens: tuple[int, ...]  # that it has matched


class _Memo(dict):
    """A dict of matchers. They cannot be pickled, so its deep copy or pickle is empty."""

    def __reduce__(self) -> tuple:
        return _Memo, ()


class GrammarLogitsProcessor(Constraint):
    """Lets a row follow its first `prompt_length` tokens with a text that matches, and then with EOS.

    Give one of `json_schema`, `regex` and `grammar` (Lark or GBNF). Matching runs on the host.
    """

    turn_end: int | None = None  # an EOS that the processors before this one do not know as one

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt_length: int,
        eos_token_id: int | Sequence[int] | torch.Tensor | None = None,
        *,
        json_schema: Mapping[str, Any] | str | type | None = None,
        regex: str | re.Pattern | None = None,
        grammar: str | None = None,
    ) -> None:
        values = zip(GRAMMARS, (json_schema, regex, grammar), strict=True)
        given = [Form(option, value) for option, value in values if value is not None]
        if len(given) != 1:
            raise ValueError(f"Give exactly one of `json_schema`, `regex` and `grammar`, not {len(given)}.")
        self._prepare(given, tokenizer, prompt_length, eos_token_id)

    def _prepare(self, grammars: list[Form], tokenizer: PreTrainedTokenizerBase, prompt_length: int, eos: Any) -> None:
        NATURAL.require("prompt_length", prompt_length)
        first_option, _ = grammars[0]
        require_tokenizer(tokenizer, f"`{first_option}`")
        self.prompt_length = prompt_length
        self.eos_ids = eos_ids_of(eos, tokenizer, f"`{first_option}`")
        self._token_text = token_text = TokenText(tokenizer)
        word = tokenizer.encode("a", add_special_tokens=False)[0]
        self._drops_space = token_text[word].startswith(b" ") and token_text.shown(word, True) != token_text[word]
        self._sources = [form if form.option == "tools" else Form(form.option, source_of(*form)) for form in grammars]
        self._firsts = _Memo()
        self._begun: list[list[int]] = [[] for _ in grammars]
        for number in range(len(grammars)):  # a grammar that does not compile raises now
            self._first(number)
        # The last step's matchers. One is taken out before it moves on, so threads may share them.
        self._known = _Memo()

    def resume(self, number: int, text: str) -> bool:
        """Lets a grammar go on from `text`, with which its prompts end, if a match can begin with that."""
        tokens = self._tokens_of(text)
        is_spelled = self._token_text.join(tokens) == text.encode()
        if is_spelled and self._takes(self._first(number), tuple(tokens)):
            self._begun[number] = tokens
        return bool(self._begun[number])

    def _tokens_of(self, text: str) -> list[int]:
        return vocabulary_of(self._token_text.tokenizer).greedy_tokenize(text)

    def _first(self, number: int, lead: Lead = Lead.NOTHING) -> "LLMatcher":
        """A new matcher of that grammar, at the point where the generated tokens begin."""
        if (number, lead) not in self._firsts:
            self._firsts[number, lead] = matcher_of(*self._sources[number], self._token_text.tokenizer, lead)
        matcher = self._firsts[number, lead].deep_copy()
        if self._begun[number]:
            matcher.consume_tokens(self._begun[number])
        return matcher

    def constrain(self, input_ids: torch.Tensor, scores: torch.Tensor, starts: torch.Tensor | None) -> torch.Tensor:
        if max(self.eos_ids) >= scores.shape[1]:
            raise ValueError(f"The model vocabulary size is {scores.shape[1]}, but EOS is {max(self.eos_ids)}.")
        states = self._states(input_ids, starts)
        matchers = self._matchers(set(filter(None, states)))
        masks = {state: self._banned(state, matcher, scores.shape[1]) for state, matcher in matchers.items()}
        self._known = _Memo(matchers)
        free = np.zeros(scores.shape[1], bool)
        return self._masked(scores, states, np.stack([masks[state] if state else free for state in states]))

    def _masked(self, scores: torch.Tensor, states: list[State | None], table: np.ndarray) -> torch.Tensor:
        """Applies the bans in `table` [rows, tokens], which has those of each row's state."""
        banned = torch.from_numpy(table).to(scores.device)
        scores = writable(scores)
        eos = self.eos_ids[0]
        if self.turn_end is not None:  # a minimum length holds for it too
            is_held = torch.from_numpy(np.array(list(map(bool, states)))).to(scores.device)
            scores[:, self.turn_end].masked_fill_(is_held & (scores[:, eos] == -torch.inf), -torch.inf)
        scores.masked_fill_(banned, -torch.inf)
        # A match that nothing can follow ends, whatever bans its EOS.
        is_finished = ~table[:, eos] & (table.shape[1] - table.sum(1) == len(self.eos_ids))
        if is_finished.any():
            is_stuck = torch.from_numpy(is_finished).to(scores.device) & (scores.amax(1) == -torch.inf)
            scores[:, eos].masked_fill_(is_stuck, 0)
        return scores

    def has_left(self, input_ids: torch.Tensor) -> torch.Tensor:
        states = self._states(input_ids, None)
        flags = [state is not None and not self._is_possible(state) for state in states]
        return torch.from_numpy(np.array(flags)).to(input_ids.device)[:, None]

    def _is_possible(self, state: State) -> bool:
        return self._takes(self._first(state.number, state.lead), state.tokens)

    def _states(self, input_ids: torch.Tensor, starts: torch.Tensor | None) -> list[State | None]:
        """Each row's state, or None for a row that has no grammar or has not begun its answer."""
        zeros = input_ids.new_zeros(len(input_ids), 1)
        columns = [zeros if self.numbers is None else self.numbers, zeros if starts is None else starts]
        first = 0 if self._drops_space else self.prompt_length  # the prompt only says whether a text begins here
        states: list[State | None] = []
        for number, start, *ids in torch.cat([*columns, input_ids[:, first:]], 1).tolist():  # the one read
            start = max(start, self.prompt_length) - first
            if number < 0 or start > len(ids):
                states.append(None)
            else:
                lead = self._lead(number, ids[:start], follows_thought=start + first > self.prompt_length)
                states.append(State(number, lead, tuple(ids[start:])))
        return states

    def _lead(self, number: int, before: list[int], follows_thought: bool) -> Lead:
        """What comes between the tokens `before` an answer and the grammar's own text."""
        shown = (self._token_text.shown(token, True) for token in reversed(before))
        if self._drops_space and before and all(text is None for text in shown):
            return Lead.SPACE
        return Lead.GAP if follows_thought and self._sources[number].option == "json_schema" else Lead.NOTHING

    def _matchers(self, states: set[State]) -> "dict[State, LLMatcher | None]":
        """Each state's matcher, or None for a row that has ended or left its grammar, as a padded one has."""
        parents = {state: state._replace(tokens=state.tokens[:-1]) for state in states}
        children = Counter(parents.values())
        known = {parent: self._known.pop(parent, _UNSEEN) for parent in children}
        matchers = {}
        for state, parent in parents.items():
            children[parent] -= 1
            matcher, new_tokens = known[parent], state.tokens[-1:]
            if matcher is _UNSEEN:
                matcher, new_tokens = self._first(state.number, state.lead), state.tokens
            elif matcher is not None and children[parent]:  # the last child takes the parent's own
                matcher = matcher.deep_copy()
            matchers[state] = matcher if matcher is not None and self._takes(matcher, new_tokens) else None
        return matchers

    def _is_text(self, token: int) -> bool:
        return token not in self.eos_ids and self._token_text.knows(token)

    def _takes(self, matcher: "LLMatcher", tokens: tuple[int, ...]) -> bool:
        """Moves the matcher on, and says whether it took all tokens. An error counts as yes, so `_banned` raises it."""
        is_text = all(map(self._is_text, tokens))
        return is_text and (not tokens or matcher.try_consume_tokens(list(tokens)) == len(tokens) or matcher.is_error())

    def _banned(self, state: State, matcher: "LLMatcher | None", width: int) -> np.ndarray:
        banned = np.ones(width, bool)
        if matcher is not None:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:-1][:width]  # less its own EOS
            if matcher.is_error():
                option = self._sources[state.number].option
                raise ValueError(f"Cannot go on with `{option}`: {explained(matcher.get_error())}")
            banned[: len(allowed)] = allowed == 0
        banned[list(self.eos_ids)] = matcher is not None and not matcher.is_accepting()
        return banned


class RowGrammars(GrammarLogitsProcessor):
    """Several grammars. `numbers` [rows, 1] picks each row's, or is -1 for none."""

    def __init__(
        self,
        grammars: list[Form],
        numbers: torch.Tensor | None,
        tokenizer: PreTrainedTokenizerBase,
        prompt_length: int,
        eos_token_id: Any,
    ) -> None:
        self._prepare(grammars, tokenizer, prompt_length, eos_token_id)
        self.numbers = numbers
