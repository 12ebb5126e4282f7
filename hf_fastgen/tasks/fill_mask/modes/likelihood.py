"""Pseudo-log-likelihoods of whole texts (Salazar et al., 2020; Kauf and Ivanova, 2023)."""

import reprlib
from collections.abc import Iterable
from functools import partial
from itertools import starmap
from typing import Any

import torch

from hf_fastgen.tasks.fill_mask.reader import Query, Reader, Task, together
from hf_fastgen.tasks.fill_mask.texts import Text
from hf_fastgen.utils.iterables import entries_of, windows

_TEXTS_AT_ONCE, _TOKENS_AT_ONCE = 128, 128  # each token of a text needs a copy of it


def likelihoods(reader: Reader, texts: Any, method: str) -> torch.Tensor:
    if method not in ("word-l2r", "original"):
        raise ValueError(f'`method` has to be "word-l2r" or "original", but is {method!r}.')
    if method == "word-l2r" and not getattr(reader.tokenizer, "is_fast", False):
        raise ValueError(
            f'The method "word-l2r" needs words, which a {type(reader.tokenizer).__name__} does not mark. '
            'Use a fast tokenizer, or `method="original"`.'
        )
    if not isinstance(texts, Iterable | torch.utils.data.Dataset):
        raise TypeError(f"`texts` has to be a string or a list of strings, but is {reprlib.repr(texts)}.")
    checked: Any = starmap(partial(_checked, reader.tokenizer.mask_token), enumerate(entries_of(texts)))
    scores: list[float] = []
    if isinstance(texts, list):  # all of its texts are checked before any is scored
        checked = iter(list(checked))
    for window in windows(checked, _TEXTS_AT_ONCE):
        tasks = (_likelihood(reader, position, text, method == "word-l2r") for position, text in window)
        scores += reader.run(together(tasks))
    return torch.tensor(scores, dtype=torch.float32, device="cpu")


def _checked(mask: str, position: int, given: Any) -> tuple[int, str]:
    if not isinstance(given, str):
        raise TypeError(f"The text at position {position} is no string, but {reprlib.repr(given)}.")
    if mask in given:
        raise ValueError(
            f"`pseudo_log_likelihood` takes whole texts, but the text at position {position} has a {mask}."
        )
    return position, given


def _log_prob(token: int, logits: torch.Tensor) -> torch.Tensor:
    return logits[0].float().log_softmax(0)[token].clone()  # a view would keep the whole row


def _likelihood(reader: Reader, position: int, given: str, by_words: bool) -> Task[float]:
    tokenizer = reader.tokenizer
    encoding = tokenizer(given, return_tensors="pt", return_special_tokens_mask=True, verbose=False)
    is_added = encoding.pop("special_tokens_mask")[0].tolist()
    ids = encoding["input_ids"][0].tolist()
    framing = {tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id} - {tokenizer.unk_token_id}
    scored = [place for place, token in enumerate(ids) if not (is_added[place] or token in framing)]
    words = encoding.word_ids() if by_words else range(len(ids))
    word_ends = {words[place]: place + 1 for place in scored}

    def query(place: int) -> Query:
        end = place + 1 if words[place] is None else word_ends[words[place]]
        masked = encoding["input_ids"].clone()
        masked[0, place:end] = tokenizer.mask_token_id
        # A window goes around the token, not its word, which in an unspaced script may be longer than the model takes.
        text = Text(position, given, {**encoding, "input_ids": masked}, ids, [place])
        return reader.query(text, 0, partial(_log_prob, ids[place]))

    total = 0.0
    for places in windows(iter(scored), _TOKENS_AT_ONCE):
        log_probs = yield list(map(query, places))
        total += sum(torch.stack(log_probs).tolist())
    return total
