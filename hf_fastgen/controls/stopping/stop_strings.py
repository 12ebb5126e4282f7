"""Stopping on text."""

import reprlib
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, StopStringCriteria

from hf_fastgen.controls.stopping.stop_set import DeviceStopSets, StopSet, as_strings
from hf_fastgen.options.values import NATURAL
from hf_fastgen.text.thoughts import Thoughts
from hf_fastgen.text.token_text import TokenText
from hf_fastgen.utils.device import is_host


class FastStopStringCriteria(StopStringCriteria):
    """`StopStringCriteria` that reads the last tokens' bytes, so new stop strings need no pass over the vocabulary.

    A row stops when a stop string ends inside its last token. No match may begin in the first `prompt_length` tokens.
    """

    # With thinking options: where the thoughts are, and whether each row, or all, has those options.
    thoughts: Thoughts | None = None
    thinks: tuple[bool, ...] = ()

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_strings: str | list[str], prompt_length: int = 0
    ) -> None:
        self.stop_strings = as_strings(stop_strings)
        self._prepare(tokenizer, [self.stop_strings], prompt_length)
        if not self._can_match():
            raise ValueError(
                f"No token of the tokenizer can end any of the `stop_strings` {reprlib.repr(list(self.stop_strings))}. "
                "Give at least one string that it can write."
            )

    def _prepare(
        self, tokenizer: PreTrainedTokenizerBase, string_sets: list[tuple[str, ...]], prompt_length: int
    ) -> None:
        NATURAL.require("prompt_length", prompt_length)
        self.prompt_length = prompt_length
        self.token_text = TokenText(tokenizer)
        self._sets = [StopSet(strings) for strings in string_sets]
        # As in stock, a match spans at most this many tokens. It shows only where tokens have no text.
        if self.token_text.splits_characters:
            self.maximum_token_len = max(stops.longest for stops in self._sets)
        else:
            self.maximum_token_len = max((len(string) for strings in string_sets for string in strings), default=0)
        self._on_device: dict[torch.device, DeviceStopSets] = {}

    def _can_match(self) -> bool:
        """Whether some token can end one of the stop strings."""
        strings = self._sets[0].strings

        def can_end(texts: list[bytes], string: bytes) -> bool:
            heads = (text[:end] for text in texts for end in range(1, len(text) + 1))
            return any(string in text for text in texts) or any(map(string.endswith, heads))

        # A string's own tokens nearly always settle it.
        tokenizer = self.token_text.tokenizer
        for string in self.stop_strings:
            ids = tokenizer.convert_tokens_to_ids(tokenizer.tokenize(string))
            if not string or can_end([self.token_text[index] for index in ids], string.encode()):
                return True
        texts = self.token_text.of_all_tokens() if strings else []
        return any(can_end(texts, string) for string in strings)

    def set_of(self, row: int) -> StopSet:
        return self._sets[row % len(self._sets)]

    def skip_thoughts(self, thoughts: Thoughts, thinks: list[bool]) -> None:
        self.thoughts, self.thinks = thoughts, tuple(thinks)
        self._thinks = torch.tensor(thinks, device="cpu")[:, None]

    def thoughts_of(self, row: int) -> Thoughts | None:
        return self.thoughts if self.thinks and self.thinks[row % len(self.thinks)] else None

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        device = input_ids.device
        if self.thoughts is not None:  # nothing matches in an unknown token, or across one
            self._thinks = self._thinks.to(device)
            is_hidden = torch.arange(input_ids.shape[1], device=device) < self.thoughts.hidden(input_ids)
            input_ids = input_ids.masked_fill(is_hidden & self._thinks, -1)
        recent = input_ids[:, max(self.prompt_length, input_ids.shape[1] - max(self.maximum_token_len, 1)) :]
        if recent.shape[1] == 0:
            return torch.zeros(len(input_ids), dtype=torch.bool, device=device)
        if is_host(device):
            stopped = [self._stops(row, ids) for row, ids in enumerate(recent.tolist())]
            return torch.tensor(stopped, dtype=torch.bool, device=device)
        self._move_to(device)
        return self._on_device[device](recent)

    @torch.compiler.assume_constant_result  # so it runs outside a compiled graph, which cannot call the tokenizer
    def _move_to(self, device: torch.device) -> None:
        if device not in self._on_device:
            self._on_device[device] = DeviceStopSets(self._sets, self.token_text.on(device))

    def _stops(self, row: int, ids: list[int]) -> bool:
        text = self.token_text.join(ids)
        return self.set_of(row).find(text, len(text) - len(self.token_text[ids[-1]])) is not None


class RowStopStrings(FastStopStringCriteria):
    """`FastStopStringCriteria` with a set of stop strings for each row."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, string_sets: list[tuple[str, ...]], prompt_length: int
    ) -> None:
        self._prepare(tokenizer, string_sets, prompt_length)
