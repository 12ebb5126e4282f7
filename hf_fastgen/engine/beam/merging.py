"""Merging beams that are equivalent."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hf_fastgen.text.token_text import TokenText, fingerprint
from hf_fastgen.utils.bounded_cache import BoundedCache


class PrefixMerger(ABC):
    """Says which beams are equivalent. Those merge into the best-ranked one, and their probabilities add.

    A state is one tensor [inputs, beams, ...] whose further dimensions never change. The scorer reorders and joins
    states along the beams, so their number varies from call to call.
    """

    @abstractmethod
    def initial_state(self, sequences: torch.Tensor) -> torch.Tensor:
        """The state of beams [inputs, beams, length] that have generated nothing."""

    @abstractmethod
    def update(self, state: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """The state after each beam has generated its one of `tokens` [inputs, beams]."""

    @abstractmethod
    def equivalent(self, state: torch.Tensor) -> torch.Tensor:
        """[inputs, beams, beams] of bool, an equivalence relation."""


def merged(log_probs: torch.Tensor, ranking: torch.Tensor, is_equivalent: torch.Tensor) -> torch.Tensor:
    """Moves the total of each class of beams [inputs, beams] to its best beam by `ranking`. The others get -inf."""
    places = torch.arange(log_probs.shape[1], device=log_probs.device)
    is_equivalent = is_equivalent | (places[:, None] == places)
    mine, theirs = ranking[:, :, None], ranking[:, None]
    is_better = (theirs > mine) | ((theirs == mine) & (places < places[:, None]))  # the earlier beam wins a tie
    is_beaten = (is_equivalent & is_better).any(2)
    totals = torch.where(is_equivalent, log_probs[:, None], -torch.inf).logsumexp(2)
    return totals.masked_fill(is_beaten, -torch.inf)


# A text is known by eight polynomial hashes, about 96 bits. Each is small enough that a product stays below 2**24,
# above which some integer ops are wrong on mps.
_PRIMES = np.array([4093, 4091, 4079, 4073, 4057, 4051, 4049, 4027])
_BASES = np.array([1543, 2711, 389, 3203, 977, 1861, 3539, 661])
_TABLES: BoundedCache[torch.Tensor] = BoundedCache(4)


def _hash_table(token_text: TokenText) -> np.ndarray:
    """What each token multiplies a state by, and then adds: [first or later in a text, tokens + 1, factor or term, 9].

    A state has eight hashes, and a ninth number that says whether the text has begun. The last token is any unknown id.
    """
    ids = range(len(token_text.of_all_tokens()) + 1)
    texts = [token_text.shown(index, is_first) for is_first in (True, False) for index in ids]
    lengths = np.array([len(text or b"") for text in texts])
    data = np.frombuffer(b"".join(text or b"" for text in texts), np.uint8)
    starts = np.cumsum(lengths) - lengths
    table = np.zeros((len(texts), 2, len(_PRIMES) + 1), np.int32)
    table[:, 0] = 1
    factors, terms = table[:, 0, :-1], table[:, 1, :-1]
    for place in range(lengths.max()):
        rows = np.flatnonzero(lengths > place)
        factors[rows] = factors[rows] * _BASES % _PRIMES
        terms[rows] = (terms[rows] * _BASES + data[starts[rows] + place, None] + 1) % _PRIMES
    table[[text is not None for text in texts], :, -1] = (0, 1)
    return table.reshape(2, len(ids), 2, -1)


class TextMerger(PrefixMerger):
    """Beams are equivalent if their generated text is the same."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, device: torch.device) -> None:
        token_text = TokenText(tokenizer)
        key = fingerprint(tokenizer), device
        self._table = _TABLES.get(key, lambda: torch.from_numpy(_hash_table(token_text)).to(device))
        self._moduli = torch.tensor([*_PRIMES, 2], dtype=torch.int32).to(device)

    def initial_state(self, sequences: torch.Tensor) -> torch.Tensor:
        # After a prompt's text, "▁a" and "a" differ. A prompt without ids was given as embeddings.
        is_shown = self._table[0, :, 1, -1][sequences.clamp(-1, self._table.shape[1] - 1)].bool()
        has_begun = is_shown.any(2, keepdim=True) | (sequences.shape[2] == 0)
        return torch.nn.functional.pad(has_begun.int(), (len(_PRIMES), 0))

    def update(self, state: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        factors, terms = self._table[state[..., -1].long(), tokens.clamp(max=self._table.shape[1] - 1)].unbind(2)
        return (state * factors + terms) % self._moduli

    def equivalent(self, state: torch.Tensor) -> torch.Tensor:
        return (state[:, :, None, :-1] == state[:, None, :, :-1]).all(3)
