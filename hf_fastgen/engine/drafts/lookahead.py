"""Follows one row through its grammar or its choices, and reads ahead as far as they leave no doubt."""

import re
from abc import ABC, abstractmethod
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_fastgen.controls.constraints.choices.processor import ChoicesLogitsProcessor
from hf_fastgen.controls.constraints.grammar.processor import GrammarLogitsProcessor
from hf_fastgen.controls.constraints.grammar.source import vocabulary_of
from hf_fastgen.controls.constraints.tools.processor import ToolCallLogitsProcessor
from hf_fastgen.text.trie import NOWHERE, ROOT

if TYPE_CHECKING:
    from llguidance import LLMatcher

_BYTES_OF_A_TOKEN = 6  # for each token that is wanted, at most so many bytes are read ahead
_MOST_ALLOWED = 2048  # more tokens mean free text. A fixed text allows a few, and optional white space some hundreds
_CONTEXT = 32  # bytes of a reply that are looked up in the template's sample of a call
_WHITE_SPACE = b" ", b"\t", b"\r", b"\n"
_GAP = re.compile(rb"([,:{[])(\s*)(?=[^\w\s])")  # as in JSON, and not in prose or a number


class Lookahead(ABC):
    """One row's state in its constraint. `guesses` follow the tokens that it has taken, and do not move it."""

    @abstractmethod
    def take(self, token: int) -> bool:
        """Advances by a real token. Returns False if the row has left its constraint."""

    @abstractmethod
    def allowed(self, guesses: list[int]) -> int:
        """The number of leading guesses that the constraint allows."""

    @abstractmethod
    def fixed(self, guesses: list[int], most: int) -> list[int]:
        """The likely tokens of the text that has to follow the guesses."""


class ChoicesLookahead(Lookahead):
    def __init__(self, processor: ChoicesLogitsProcessor, number: int) -> None:
        self._edges = next(iter(processor._tries.values())).edges
        # A choice may be written with a leading space or without. Both are followed until the first token tells.
        self._nodes = self._after([ROOT], [2 * number]) + self._after([ROOT], [2 * number + 1])

    def _after(self, nodes: list[int], tokens: list[int]) -> list[int]:
        for token in tokens:
            nodes = [child for node in nodes if (child := self._edges.child(node, token)) != NOWHERE]
        return nodes

    def take(self, token: int) -> bool:
        self._nodes = self._after(self._nodes, [token])
        return bool(self._nodes)

    def allowed(self, guesses: list[int]) -> int:
        nodes = self._nodes
        for count, token in enumerate(guesses):
            if not (nodes := self._after(nodes, [token])):
                return count
        return len(guesses)

    def fixed(self, guesses: list[int], most: int) -> list[int]:
        nodes, tokens = self._after(self._nodes, guesses), list[int]()
        while len(tokens) < most:
            # Two of a node's tokens are enough to show a doubt.
            following = {int(token) for node in nodes for token in self._edges.tokens_after(node)[:2]}
            if len(following) != 1:
                break
            tokens.append(following.pop())
            nodes = self._after(nodes, tokens[-1:])
        return tokens


class GrammarLookahead(Lookahead):
    """Reads ahead with a matcher of its own, since llguidance's forcing never returns from a grammar with no end.

    Where only white space is in doubt, it expects what the reply has had so far. Around a tool's arguments, it expects
    the chat template's layout.
    """

    def __init__(self, processor: GrammarLogitsProcessor, number: int, before: list[int]) -> None:
        self._processor: Any = processor
        self._token_text = processor._token_text
        follows_thought = len(before) > processor.prompt_length
        self._matcher = processor._first(number, processor._lead(number, before, follows_thought))
        self._sample = processor.sample_of(number) if isinstance(processor, ToolCallLogitsProcessor) else b""
        self._vocabulary = vocabulary_of(self._token_text.tokenizer)
        self._letters = [self._vocabulary.greedy_tokenize(letter) for letter in "qz"]
        self._gaps = {b",": b" ", b":": b" "} | dict(
            _GAP.findall(self._sample)
        )  # the white space that last followed each mark
        self._tail = b""  # the last bytes of the reply

    def take(self, token: int) -> bool:
        text = self._tail + self._token_text[token]
        self._gaps.update(_GAP.findall(text))
        self._tail = text[max(len(text.rstrip()) - _CONTEXT, 0) :]
        return self._processor._takes(self._matcher, (token,)) and not self._matcher.is_error()

    def allowed(self, guesses: list[int]) -> int:
        tokens = list(takewhile(self._processor._is_text, guesses))
        return self._matcher.validate_tokens(tokens) if tokens else 0

    def fixed(self, guesses: list[int], most: int) -> list[int]:
        matcher = self._matcher.deep_copy()
        if not self._processor._takes(matcher, tuple(guesses)):
            return []
        before = self._tail + b"".join(map(self._token_text.__getitem__, guesses))
        tokens, text = list[int](), b""
        for _ in range(most * _BYTES_OF_A_TOKEN):
            token = self._next_piece(matcher, before + text)
            if token is None or not self._processor._takes(matcher, (token,)):
                break
            if token in self._token_text.special_ids:
                tokens += [*self._tokenized(text), token]
                before, text = before + text + self._token_text[token], b""
            else:
                text += self._token_text[token]
        tokens = (tokens + self._tokenized(text))[:most]
        return tokens[: max(self.allowed(guesses + tokens) - len(guesses), 0)]

    def _next_piece(self, matcher: "LLMatcher", before: bytes) -> int | None:
        """The shortest token that begins the only possible continuation, or None if there are several."""
        if matcher.is_accepting() or all(matcher.validate_tokens(letter) for letter in self._letters):
            # Free text has the most expensive mask, so it is recognized without one.
            return self._processor.next_of_closing(before) if self._sample and not matcher.is_accepting() else None
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits.view(bool))
        if len(allowed) > _MOST_ALLOWED:
            return None
        texts, special_ids = self._token_text, self._token_text.special_ids
        # By first byte, the shortest token that begins with it. Each special token is a way of its own.
        longest_first = sorted(allowed.tolist(), key=lambda token: -len(texts[token]))
        ways = {token if token in special_ids else texts[token][:1]: token for token in longest_first}
        if len(ways) > 1:
            for expected in (self._next_space(before), self._next_in_sample(before)):
                if expected in ways:
                    return ways[expected]
            ways = {first: token for first, token in ways.items() if first not in _WHITE_SPACE}
        return next(iter(ways.values())) if len(ways) == 1 else None

    def _next_space(self, before: bytes) -> bytes:
        """The next byte of the white space that usually follows this text, or nothing if all of that is written."""
        end = len(before.rstrip())
        gap, written = self._gaps.get(before[end - 1 : end], b""), before[end:]
        return gap[len(written) :][:1] if gap.startswith(written) else b""

    def _next_in_sample(self, before: bytes) -> bytes:
        """The byte that follows the longest end of that text in the sample. One byte alone says too little."""
        for length in range(min(len(before), _CONTEXT), 1, -1):
            if (place := self._sample.find(before[-length:])) >= 0:
                return self._sample[place + length :][:1]
        return b""

    def _tokenized(self, fixed: bytes) -> list[int]:
        """The tokens of that text in the middle of a reply. Some tokenizers put a space before a text's first word."""
        text = fixed.decode(errors="ignore")
        for start in ("", "\n") if text else ():
            tokens, rest = self._encoded(start + text), text.encode()
            for place in reversed(range(len(tokens))):  # looks for last tokens that spell just the text
                if not rest.endswith(piece := self._token_text[tokens[place]]):
                    break
                if not (rest := rest.removesuffix(piece)):
                    return tokens[place:]
        return self._vocabulary.greedy_tokenize(text)

    def _encoded(self, text: str) -> list[int]:
        """A fast tokenizer's own `encode` resets its padding, which another thread may be using."""
        tokenizer = self._token_text.tokenizer
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
            return tokenizer.encode(text, add_special_tokens=False)
        return backend.encode(text, add_special_tokens=False).ids
