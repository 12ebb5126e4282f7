"""A tokenized text with masks, and the model's inputs for it once some are filled or it is cut to length."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from hf_fastgen.tasks.fill_mask.batching import Encoded

_SPACE_TOKENS = ("Ġ", "▁", " ")
_MOST_FRAMING_TOKENS = 2  # the most special tokens at either end, such as [CLS], or </s> and a language code


class Window(NamedTuple):
    """The part of a text that the model sees."""

    encoded: Encoded
    shift: int  # a token's place in the text, less its place in the window


@dataclass(frozen=True)
class Text:
    position: int  # among the call's texts
    given: Any  # as the caller passed it
    encoded: Encoded
    ids: list[int]
    masks: list[int]  # places in `ids`. A filled mask keeps its entry, which points at its first token

    @classmethod
    def of(cls, position: int, given: Any, encoded: Encoded, mask_id: int) -> "Text":
        ids = encoded["input_ids"][0].tolist()
        return cls(position, given, dict(encoded), ids, [place for place, token in enumerate(ids) if token == mask_id])

    def filled(self, mask: int, tokens: Sequence[int]) -> "Text":
        """The text with `tokens` in place of the mask of that index."""
        return self._spliced(self.masks[mask], tokens)

    def ids_with(self, mask: int, tokens: Sequence[int]) -> list[int]:
        return [*self.ids[: self.masks[mask]], *tokens, *self.ids[self.masks[mask] + 1 :]]

    def without_spaces(self, tokenizer: PreTrainedTokenizerBase) -> "Text":
        """The text with the white space that it has once its masks are filled, less the space that a target brings.

        A tokenizer may have let a mask swallow all the white space before it, or none.
        """
        parts = self.given.split(tokenizer.mask_token)[:-1] if isinstance(self.given, str) else []
        if len(parts) != len(self.masks):
            parts = [""] * len(self.masks)
        gaps = [part[len(part.rstrip()) :] for part in parts]
        text = self
        for place, gap in zip(reversed(self.masks), reversed(gaps), strict=True):
            if gap not in ("", " "):
                starts = range(max(place - len(gap.encode()) - 1, 0), place)
                start = next((at for at in starts if not tokenizer.decode(self.ids[at:place]).strip()), place)
                # A gap that has merged with the text, as in ":\n", is left as it is.
                if not start or not tokenizer.decode(self.ids[start - 1])[-1:].isspace():
                    text = text._spliced(start, _gap_tokens(gap, tokenizer), place - start)
                    continue
            if place and tokenizer.convert_ids_to_tokens(self.ids[place - 1]) in _SPACE_TOKENS:
                text = text._spliced(place - 1, [])
        return text

    def _spliced(self, place: int, tokens: Sequence[int], count: int = 1) -> "Text":
        """The text with `tokens` in place of the `count` tokens from `place` on."""
        ids = [*self.ids[:place], *tokens, *self.ids[place + count :]]
        columns = [*range(place), *[place] * len(tokens), *range(place + count, len(self.ids))]
        encoded = {**_columns(self.encoded, columns), "input_ids": torch.tensor([ids], device="cpu")}
        masks = [mask + len(tokens) - count if mask >= place + count else mask for mask in self.masks]
        return Text(self.position, self.given, encoded, ids, masks)

    def window(self, first: int, end: int, size: int, tokenizer: PreTrainedTokenizerBase) -> Window | None:
        """Cuts the text to `size` tokens around those from `first` to `end`. Returns None if these do not fit."""
        framing = set(tokenizer.all_special_ids) - {tokenizer.mask_token_id, tokenizer.unk_token_id}
        head = _count_leading(self.ids[:first], framing)
        tail = _count_leading(self.ids[end:][::-1], framing)
        room, length = size - head - tail, len(self.ids)
        if end - first > room:
            return None
        start = min(max((first + end - room) // 2, head), length - tail - room)
        columns = [*range(head), *range(start, start + room), *range(length - tail, length)]
        return Window(_columns(self.encoded, columns), start - head)


def _count_leading(ids: list[int], framing: set[int]) -> int:
    return len(list(takewhile(framing.__contains__, ids[:_MOST_FRAMING_TOKENS])))


def _gap_tokens(gap: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens of white space between two words, less the one with which the second word begins."""
    texts = ["a", "a a", f"a{gap}a"]
    word, spaced, gapped = tokenizer(texts, add_special_tokens=False)["input_ids"]
    space, tokens = spaced[len(word) : -1], gapped[len(word) : -1]
    return tokens[:-1] if space and tokens[-1:] == space else tokens


def _columns(encoded: Encoded, columns: list[int]) -> Encoded:
    index = torch.tensor(columns, device="cpu")
    return {key: value[:, index] for key, value in encoded.items()}
