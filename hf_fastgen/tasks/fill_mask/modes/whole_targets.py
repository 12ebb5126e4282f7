"""Tokenizes targets as they are written at a mask, and finds the forward passes that they share."""

import reprlib
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import chain

import numpy as np
import regex
from transformers import PreTrainedTokenizerBase

from hf_fastgen.controls.constraints.choices.tokens import adds_own_space
from hf_fastgen.tasks.fill_mask.targets import TargetLists, tokenizer_key
from hf_fastgen.tasks.fill_mask.texts import Text
from hf_fastgen.text.entries import cleaned
from hf_fastgen.utils.bounded_cache import BoundedCache


class Place(Enum):
    """What comes before a mask. That is all that a target's tokens depend on, since it never merges with the text."""

    START = auto()
    SPACE = auto()
    WORD = auto()
    SIGN = auto()


# WordPiece starts a new word after these.
_SIGN = regex.compile(r"[\p{P}\p{Han}$+<=>^`|~]")
# A target that follows no space is tokenized after the first of these characters that stays apart from it.
_ANCHORS = {Place.WORD: "ŋʔжωqxzjvkbdfghlmprtn9", Place.SIGN: "§|~。;:,."}


def place_of(text: Text, mask: int, tokenizer: PreTrainedTokenizerBase) -> Place:
    parts = text.given.split(tokenizer.mask_token) if isinstance(text.given, str) else []
    if len(parts) <= mask + 1:
        return Place.SPACE
    before = parts[mask][-1:]
    if not before:  # the mask begins the text, or follows another mask
        return Place.SIGN if mask else Place.START
    if before.isspace():
        return Place.SPACE if before == " " else Place.START
    return Place.SIGN if _SIGN.match(before) else Place.WORD


@dataclass(frozen=True)
class WholeTargets:
    """The targets' tokens. Targets of equal length share a forward pass for as long as their tokens agree."""

    tokens: np.ndarray  # of all targets, in one array
    passes: np.ndarray  # for each token, the forward pass that scores it
    starts: np.ndarray  # [targets]
    lengths: np.ndarray  # [targets]

    @classmethod
    def of(cls, sequences: list[list[int]]) -> "WholeTargets":
        known: dict[tuple[int, ...], int] = {}
        passes = [known.setdefault((len(ids), *ids[:end]), len(known)) for ids in sequences for end in range(len(ids))]
        lengths = np.array([len(ids) for ids in sequences])
        return cls(np.fromiter(chain(*sequences), np.int64), np.array(passes), np.cumsum(lengths) - lengths, lengths)

    def take(self, indices: np.ndarray) -> "WholeTargets":
        return replace(self, starts=self.starts[indices], lengths=self.lengths[indices])

    def ids(self, target: int) -> list[int]:
        return self.tokens[self.starts[target] : self.starts[target] + self.lengths[target]].tolist()


WHOLE_TARGETS: BoundedCache[WholeTargets] = BoundedCache(16)


class TargetsByPlace(dict[Place, WholeTargets]):
    """A call's `lists.words`, tokenized for each kind of place when it is first met."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, lists: TargetLists) -> None:
        self._tokenizer, self._lists = tokenizer, lists
        self.__missing__(Place.SPACE)  # so that a faulty target raises before any work is done

    def __missing__(self, place: Place) -> WholeTargets:
        key = tokenizer_key(self._tokenizer), self._lists.words, place
        self[place] = WHOLE_TARGETS.get(key, lambda: WholeTargets.of(self._tokenized(place)))
        return self[place]

    def at(self, text: Text, mask: int, indices: np.ndarray) -> WholeTargets:
        return self[place_of(text, mask, self._tokenizer)].take(indices)

    def _tokenized(self, place: Place) -> list[list[int]]:
        tokenizer, words = self._tokenizer, [cleaned("targets", word) for word in self._lists.words]

        def encoded(texts: list[str]) -> list[list[int]]:
            return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

        space = " " if place is Place.SPACE and not adds_own_space(tokenizer) else ""
        sequences = encoded([space + word for word in words])
        unwritable = {tokenizer.unk_token_id, tokenizer.mask_token_id}
        for index, (word, ids) in enumerate(zip(words, sequences, strict=True)):
            if not word or not ids:
                raise ValueError(f"{self._lists.name(index)} is empty.")
            if not unwritable.isdisjoint(ids):
                tokens = reprlib.repr(tokenizer.convert_ids_to_tokens(ids))
                raise ValueError(f"{self._lists.name(index)} is unknown to the tokenizer, which writes it as {tokens}.")

        waiting = set(range(len(words)))
        for anchor in _ANCHORS.get(place, ""):
            if waiting and (anchor_ids := encoded([anchor])[0]) and unwritable.isdisjoint(anchor_ids):
                indices = sorted(waiting)
                for index, ids in zip(indices, encoded([anchor + words[index] for index in indices]), strict=True):
                    start, rest = ids[: len(anchor_ids)], ids[len(anchor_ids) :]
                    if start == anchor_ids and rest and unwritable.isdisjoint(ids):
                        sequences[index] = rest
                        waiting.remove(index)
        return sequences
