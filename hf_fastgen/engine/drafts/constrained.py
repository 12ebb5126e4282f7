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
from hf_fastgen.engine.drafts.proposer import Draft, HitRate, Proposer


@dataclass
class _Answer:
    """One row's way through its constraint."""

    begin: Callable[[list[int]], Lookahead]  # after those tokens
    closing: list[int]  # the tag after which it begins anew, if the row may still think
    known: int  # the real tokens, with the prompt
    lookahead: Lookahead | None
    expected: list[int] = field(default_factory=list)  # after the real tokens
    rates: list[HitRate | None] = field(default_factory=list)  # of each of those that is fixed text


class ConstrainedProposer(Proposer):
    """The text is fixed, but not its tokens: the model may split it in any way, so these are guesses like any other."""

    def __init__(self, inner: Proposer, answers: dict[int, _Answer]) -> None:
        self._inner, self._answers = inner, answers
        # The last token of a fixed text often merges with what follows it.
        self._within, self._at_end = HitRate(0.92), HitRate(0.7)
        self._habits: dict[tuple[int, int], int] = {}  # after a token and in place of a guess, what the model chose

    def observe(self, row: int, text: list[int]) -> None:
        self._inner.observe(row, text)
        if (answer := self._answers.get(row)) is None:
            return
        answer.known, token = len(text), text[-1]
        if answer.expected:
            guess, rate = answer.expected.pop(0), answer.rates.pop(0)
            if rate is not None:
                rate.add(guess == token)
            if guess != token:
                answer.expected, answer.rates = [], []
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
            drafts[i], rates = max(options, key=lambda option: option[0].gain)
            answer.expected = text[answer.known :] + drafts[i].tokens
            answer.rates = [None] * (len(answer.expected) - len(rates)) + [*rates]
        return drafts

    def _continued(self, answer: _Answer, text: list[int], start: Draft, most: int) -> tuple[Draft, list[HitRate]]:
        """`start` and the fixed text after it, with the rate for each token of that."""
        tokens, chances, rates = list(start.tokens), list(start.chances), []
        for token, rate in self._fixed(answer, text + start.tokens, most - len(tokens)):
            tokens.append(token)
            chances.append(rate.value * (chances[-1] if chances else 1))
            rates.append(rate)
        return Draft(tokens, chances), rates

    def _fixed(self, answer: _Answer, text: list[int], most: int) -> Iterator[tuple[int, HitRate]]:
        """Where the model has split the text in its own way before, it is expected to again."""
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
            guesses.append(previous := token)


def _constraints(processors: list) -> Iterator[tuple[Any, list[int]]]:
    """Each with the closing tag of the thought that it waits for."""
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
    """`prompts` has each row's."""
    answers = {}
    for constraint, closing in _constraints(processors):
        numbers = [0] if constraint.numbers is None else constraint.numbers.flatten().tolist()
        for row, prompt in enumerate(prompts):
            if (number := numbers[row * len(numbers) // len(prompts)]) >= 0:
                begin = partial(_lookahead, constraint, number)
                answers[row] = _Answer(begin, closing, len(prompt), begin(prompt))
    return ConstrainedProposer(inner, answers) if answers else inner
