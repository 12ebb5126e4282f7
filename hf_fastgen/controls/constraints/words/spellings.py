"""A tokenizer's tokens, sorted by their symbols. Those that complete a banned word are then a span of the list."""

import re
from bisect import bisect_left

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hf_fastgen.controls.constraints.words.alphabet import DOT, alphabet_of
from hf_fastgen.controls.constraints.words.device_text import DeviceText
from hf_fastgen.text.token_text import UNKNOWN, TokenText, fingerprint
from hf_fastgen.utils.bounded_cache import BoundedCache

_END_OF_CHARACTER = re.compile(b"[\x80-\xbf]{1,3}")


class SortedTexts:
    """Texts in sorted order, each with the token that it comes from."""

    def __init__(self, texts: list[str], tokens: list[int]) -> None:
        order = sorted(range(len(texts)), key=texts.__getitem__)
        self._texts = [texts[place] for place in order]
        self.tokens = np.array(tokens, np.int64)[order]

    def span(self, start: str, limit: str) -> tuple[int, int]:
        """The places of the texts that are `start`, or continue it with a symbol below `limit`."""
        first = bisect_left(self._texts, start)
        if first == len(self._texts) or not self._texts[first].startswith(start):
            return first, first
        return first, bisect_left(self._texts, start + limit, first)

    def tokens_of(self, start: str, limit: str) -> np.ndarray:
        return self.tokens[slice(*self.span(start, limit))]


class Spellings:
    """What a list of bad words needs to know of a tokenizer, under one way of matching."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, whole_words: bool, ignore_case: bool) -> None:
        self.whole_words, self.alphabet = whole_words, alphabet_of(ignore_case)
        token_text = TokenText(tokenizer)
        # Decoding skips special and unknown tokens, so a word may go on across them.
        self.encoded = [
            b"" if text == UNKNOWN or token in token_text.special_ids else text
            for token, text in enumerate(token_text.of_all_tokens())
        ]
        self.special_ids = {tokenizer.convert_ids_to_tokens(token): token for token in token_text.special_ids}
        self.spaces_all_words = token_text.spaces_all_words
        texts = list(map(self.alphabet.read, self.encoded))
        self.longest = max(map(len, texts))
        self.whole = SortedTexts(texts, list(range(len(texts))))
        # The bytes with which a token may end a character that an earlier one began.
        self.fragments = {
            token: found[0] for token, text in enumerate(self.encoded) if (found := _END_OF_CHARACTER.match(text))
        }
        rests = [texts[token][len(fragment) :] for token, fragment in self.fragments.items()]
        self.after_fragments = {rest[:length] for rest in rests for length in range(len(rest) + 1)}
        dot = self.alphabet.symbols_of(DOT)
        self.after_dots = {text[1:end] for text in texts if text[:1] == dot for end in range(1, len(text) + 1)}

        # The endings at which a match may start: in any text, or only if the fragment before them ends no letter.
        certain: tuple[list[str], list[int]] = [], []
        uncertain: tuple[list[str], list[int]] = [], []
        for token, text in enumerate(texts):
            fragment_length = len(self.fragments.get(token, b""))
            is_bounded = [whole_words and self.alphabet.is_letter(symbol) for symbol in text]
            for start in range(1, len(text)):
                if not (is_bounded[start] and is_bounded[start - 1]):
                    endings, tokens = uncertain if is_bounded[start] and start == fragment_length else certain
                    endings.append(text[start:])
                    tokens.append(token)
        self.inner, self.inner_after_fragment = SortedTexts(*certain), SortedTexts(*uncertain)
        self._on_device: dict[torch.device, DeviceText] = {}

    def on(self, device: torch.device) -> DeviceText:
        if device not in self._on_device:
            self._on_device[device] = DeviceText(self.encoded, self.alphabet, device)
        return self._on_device[device]


SPELLINGS: BoundedCache[Spellings] = BoundedCache(4)


def spellings_of(tokenizer: PreTrainedTokenizerBase, whole_words: bool, ignore_case: bool) -> Spellings:
    key = fingerprint(tokenizer), whole_words, ignore_case
    return SPELLINGS.get(key, lambda: Spellings(tokenizer, whole_words, ignore_case))
