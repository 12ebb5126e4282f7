"""Text that a grammar or a list of choices fixes becomes a draft, and no draft holds what they ban."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hf_fastgen.controls.constraints.choices.processor import ChoicesLogitsProcessor
from hf_fastgen.controls.constraints.grammar.processor import GrammarLogitsProcessor
from hf_fastgen.controls.constraints.thinking import ThinkingBudgetLogitsProcessor
from hf_fastgen.controls.processors.rows import is_fastgen
from hf_fastgen.engine.drafts.lookahead import ChoicesLookahead, GrammarLookahead, Lookahead
from hf_fastgen.engine.drafts.proposer import Draft, Guess, HitRate, Proposer


@dataclass
class _Answer:
    """One row's way through its constraint."""

    begin: Callable[[list[int]], Lookahead]  # makes the lookahead for an answer that follows the given tokens
    closing: list[int]  # the tag after which the answer begins anew, if the row may still think
    known: int  # the number of real tokens, with the prompt
    lookahead: Lookahead | None  # None once the row has left its constraint
    expected: list[Guess] = field(default_factory=list)  # they follow the real tokens. Only fixed text has a rate


class ConstrainedProposer(Proposer):
    """A constraint fixes text, but the model may split that into any tokens. So these are guesses like any other."""

    def __init__(self, inner: Proposer, answers: dict[int, _Answer]) -> None:
        self._inner, self._answers = inner, answers
        # The last token of a fixed text often merges with what follows it.
        self._within, self._at_end = HitRate(0.92), HitRate(0.7)
        self._habits: dict[tuple[int, int], int] = {}  # from a token and a wrong guess after it, to the model's choice

    def observe(self, row: int, text: list[int]) -> None:
        self._inner.observe(row, text)
        if (answer := self._answers.get(row)) is None:
            return
        answer.known, token = len(text), text[-1]
        if answer.expected:
            guess, rate = answer.expected.pop(0)
            if rate is not None:
                rate.add(guess == token)
            if guess != token:
                answer.expected.clear()
                if rate is self._within:
                    self._habits[text[-2], guess] = token
        if answer.closing and text[-len(answer.closing) :] == answer.closing:
            answer.closing, answer.lookahead = [], answer.begin(text)
        elif answer.lookahead is not None and not answer.lookahead.take(token):
            answer.lookahead = None

    def allowed_length(self, row: int, text: list[int]) -> int:
        answer = self._answers.get(row)
        if answer is None or answer.lookahead is None:
            return len(text)
        return answer.known + answer.lookahead.allowed(text[answer.known :])

    def propose(self, rows: list[int], texts: list[list[int]], most: list[int]) -> list[Draft]:
        drafts = self._inner.propose(rows, texts, most)
        for i, (row, text, room) in enumerate(zip(rows, texts, most, strict=True)):
            answer = self._answers.get(row)
            if answer is None or answer.lookahead is None or not room:
                continue
            allowed = drafts[i].cut(self.allowed_length(row, text + drafts[i].tokens) - len(text))
            starts = [allowed, allowed.cut(0)] if allowed.tokens else [allowed]
            options = [self._continued(answer, text, start, room) for start in starts]
            drafts[i], fixed = max(options, key=lambda option: option[0].gain)
            guesses = text[answer.known :] + drafts[i].tokens
            answer.expected = [(token, None) for token in guesses[: len(guesses) - len(fixed)]]
            answer.expected += fixed
        return drafts

    def _continued(self, answer: _Answer, text: list[int], start: Draft, most: int) -> tuple[Draft, list[Guess]]:
        """Extends `start` by the fixed text after it. Returns the whole draft, and the guesses that were added."""
        tokens, chances = list(start.tokens), list(start.chances)
        fixed = list(self._fixed(answer, text + start.tokens, most - len(tokens)))
        for token, rate in fixed:
            tokens.append(token)
            chances.append(rate.value * (chances[-1] if chances else 1))
        return Draft(tokens, chances), [*fixed]

    def _fixed(self, answer: _Answer, text: list[int], most: int) -> Iterator[tuple[int, HitRate]]:
        """Yields the tokens of the fixed text. Where the model has split it in its own way before, so do we."""
        assert answer.lookahead is not None
        guesses, previous = text[answer.known :], text[-1]
        fixed = answer.lookahead.fixed(guesses, most + 1) if most else []
        for count, token in enumerate(fixed[:most], 1):
            habit = self._habits.get((previous, token))
            if habit is not None and answer.lookahead.allowed([*guesses, habit]) > len(guesses):
                yield habit, self._within
                yield from self._fixed(answer, [*text[: answer.known], *guesses, habit], most - count)
                return
            yield token, self._within if count < len(fixed) else self._at_end
            guesses.append(token)
            previous = token


def _constraints(processors: list) -> Iterator[tuple[Any, list[int]]]:
    """Yields each grammar and list of choices, with the closing tag of the thought that it waits for, if any."""
    for processor in filter(is_fastgen, processors):
        if isinstance(processor, ThinkingBudgetLogitsProcessor):
            yield from ((inner, processor._closing) for inner, _ in _constraints(processor.answer))
        elif isinstance(processor, GrammarLogitsProcessor | ChoicesLogitsProcessor):
            yield processor, []


def _lookahead(constraint: Any, number: int, before: list[int]) -> Lookahead:
    if isinstance(constraint, ChoicesLogitsProcessor):
        return ChoicesLookahead(constraint, number)
    return GrammarLookahead(constraint, number, before)


def with_constraints(inner: Proposer, processors: list, prompts: list[list[int]]) -> Proposer:
    """Wraps `inner` if any row has a constraint. `prompts` has an entry for each row."""
    answers = {}
    for constraint, closing in _constraints(processors):
        numbers = [0] if constraint.numbers is None else constraint.numbers.flatten().tolist()
        for row, prompt in enumerate(prompts):
            if (number := numbers[row * len(numbers) // len(prompts)]) >= 0:
                begin = partial(_lookahead, constraint, number)
                answers[row] = _Answer(begin, closing, len(prompt), begin(prompt))
    return ConstrainedProposer(inner, answers) if answers else inner
