"""Finds strings in the text of tokens, however they are tokenized."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hf_fastgen.text.pieces import Joined, Pieces
from hf_fastgen.text.token_text import UNKNOWN, TokenText, fingerprint
from hf_fastgen.utils.bounded_cache import BoundedCache
from hf_fastgen.utils.device import is_host


class Finder:
    """Finds a few short strings in the tokens' own bytes, those of special tokens included."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, strings: tuple[bytes, ...]) -> None:
        self._token_text = TokenText(tokenizer)
        self._strings = strings
        self.longest = max(map(len, strings))
        # A split is one way to cut a string in two: a head in the text before a token, and a rest in that token.
        self._splits = [(string[:cut], string[cut:]) for string in strings for cut in range(1, len(string))]
        self._tables: dict[tuple[str, torch.device], torch.Tensor] = {}
        self._pieces: dict[torch.device, Pieces] = {}

    @cached_property
    def _texts(self) -> list[bytes]:
        return [*self._token_text.of_all_tokens(), UNKNOWN]

    def _table(self, name: str, device: torch.device, build: Callable[[], np.ndarray]) -> torch.Tensor:
        if (name, device) not in self._tables:
            self._tables[name, device] = torch.from_numpy(build()).to(device)
        return self._tables[name, device]

    def _joined(self, input_ids: torch.Tensor) -> Joined:
        if input_ids.device not in self._pieces:
            self._pieces[input_ids.device] = self._token_text.on(input_ids.device)
        pieces = self._pieces[input_ids.device]
        return Joined(pieces, pieces.known(input_ids))

    def _holds_string(self, margin: int) -> np.ndarray:
        """[tokens] whether each token holds a whole string, and at least `margin` bytes after it."""
        cropped = [text[: len(text) - margin] for text in self._texts]
        return np.any([[string in text for text in cropped] for string in self._strings], 0)

    def _begins_with_rest(self, margin: int) -> np.ndarray:
        """[tokens, splits] whether each token begins with each split's rest, and at least `margin` more bytes."""
        table = np.zeros((len(self._texts), len(self._splits)), bool)
        rests = tuple(rest for _, rest in self._splits)
        for token, text in enumerate(self._texts):
            if text.startswith(rests):
                table[token] = [text.startswith(rest) and len(text) >= len(rest) + margin for rest in rests]
        return table

    def _heads(self) -> np.ndarray:
        """[splits, longest - 1] the bytes of each split's head, padded on the left with -1."""
        return np.array([[-1] * (self.longest - 1 - len(head)) + list(head) for head, _ in self._splits], np.int32)

    def _is_begun(self, text: Joined, bounds: torch.Tensor) -> torch.Tensor:
        """[rows, bounds, splits] whether the text before each of `bounds` ends with each split's head."""
        heads = self._table("heads", bounds.device, self._heads)
        places = bounds[:, :, None] + torch.arange(1 - self.longest, 0, device=bounds.device)
        before = text.at(places.flatten(1)).view_as(places)
        return ((before[:, :, None] == heads) | (heads < 0)).all(3)

    def held_by(self, ids: torch.Tensor) -> torch.Tensor:
        """Whether each token holds a whole string."""
        holds = self._table("holds 0", ids.device, lambda: self._holds_string(0))
        return holds[ids.clamp(-1, len(holds) - 1)]

    def ends(self, input_ids: torch.Tensor) -> torch.Tensor:
        """[rows, length] whether a string ends inside each token."""
        device = input_ids.device
        if not self._splits or not input_ids.shape[1]:
            return self.held_by(input_ids)
        if is_host(device):
            return torch.from_numpy(np.stack([self._ends_of(ids) for ids in input_ids.tolist()]))
        text = self._joined(input_ids)
        has_rest = self._table("rests 0", device, lambda: self._begins_with_rest(0))
        ids = input_ids.clamp(-1, len(has_rest) - 1)
        return self.held_by(ids) | (self._is_begun(text, text.reaches - text.lengths) & has_rest[ids]).any(2)

    def _ends_of(self, ids: list[int]) -> np.ndarray:
        parts = list(map(self._token_text.__getitem__, ids))
        text = b"".join(parts)
        ends = []
        for string in self._strings:
            start = -1
            while (start := text.find(string, start + 1)) >= 0:
                ends.append(start + len(string))
        found = np.zeros(len(ids), bool)
        if ends:
            found[np.searchsorted(np.cumsum(list(map(len, parts))), ends)] = True
        return found

    def next_ends(self, input_ids: torch.Tensor) -> torch.Tensor:
        """[rows, tokens] which next tokens would end a string."""
        return self._next_ends(input_ids, margin=0)

    def overruns(self, input_ids: torch.Tensor) -> torch.Tensor:
        """[rows, tokens] which next tokens would end a string, and go on after it."""
        return self._next_ends(input_ids, margin=1)

    def _next_ends(self, input_ids: torch.Tensor, margin: int) -> torch.Tensor:
        device = input_ids.device
        holds = self._table(f"holds {margin}", device, lambda: self._holds_string(margin))
        if not self._splits or not input_ids.shape[1]:
            return holds.expand(len(input_ids), -1)
        text = self._joined(input_ids[:, -self.longest :])
        key = f"rests as floats {margin}", device
        if key not in self._tables:
            self._tables[key] = self._table(f"rests {margin}", device, lambda: self._begins_with_rest(margin)).T.float()
        is_begun = self._is_begun(text, text.reaches[:, -1:])[:, 0]
        return holds | (is_begun.float() @ self._tables[key] > 0)

    def advances(self, device: torch.device) -> torch.Tensor:
        """[bytes + 2, tokens] the next state of a machine that checks whether a text begins with the only string.

        State n has matched n bytes. The last two are never left: one has the whole string, and one has failed.
        """

        def build() -> np.ndarray:
            table = np.full((self.longest + 2, len(self._texts)), self.longest + 1, np.int16)
            table[self.longest] = self.longest
            for token, text in enumerate(self._texts):
                for count in _places(self._strings[0], text[:1]):
                    if text.startswith(rest := self._strings[0][count:]) or rest.startswith(text):
                        table[count, token] = min(count + len(text), self.longest)
            return table

        return self._table("advances", device, build)


def _places(string: bytes, byte: bytes) -> list[int]:
    return [place for place in range(len(string)) if string[place] == byte[0]] if byte and byte in string else []


FINDERS: BoundedCache[Finder] = BoundedCache(8)


def finder_of(tokenizer: PreTrainedTokenizerBase, strings: Iterable[str]) -> Finder:
    encoded = tuple(sorted({string.encode() for string in strings}))
    return FINDERS.get((fingerprint(tokenizer), encoded), lambda: Finder(tokenizer, encoded))
