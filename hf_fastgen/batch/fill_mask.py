"""`FillMask`: the task that fills the masks of each text."""

import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hf_fastgen.batch.records import Entry, Result, answer
from hf_fastgen.options.values import COUNT
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.tasks.fill_mask.pipeline import FastFillMaskPipeline
from hf_fastgen.utils.iterables import windows

_PARAMETERS = "top_k", "targets", "whole_targets", "length_normalize", "joint", "num_beams"
_TEXTS_AT_ONCE = 256


@dataclass(frozen=True)
class MaskedText:
    entry: Entry
    text: str
    tokens: int


class FillMask:
    def __init__(self, model: Any, tokenizer: Any, name: str, options: dict[str, Any], exact: bool = True) -> None:
        if unknown := options.keys() - set(_PARAMETERS):
            raise ValueError(f"`{min(unknown)}` is unknown to fill-mask, which takes {', '.join(_PARAMETERS)}.")
        COUNT.check("top_k", options.get("top_k"))
        self.pipeline = FastFillMaskPipeline(model=model, tokenizer=tokenizer, device=model.device)
        self._name = name
        self._options = {**options, "exact": exact}
        self.pipeline(tokenizer.mask_token, **self._options)  # bad options raise here, and not for each text
        # The pipeline batches `joint` and `whole_targets` even in half precision, so exact answers need single texts.
        self._group_size = 1 if exact and ModelFacts(model).half_precision else _TEXTS_AT_ONCE

    def __call__(self, entries: list[Entry]) -> Iterator[Result]:
        return answer(entries, self._prepare, self._groups, self._run, self.pipeline.device)

    def _groups(self, requests: list[MaskedText]) -> Iterator[list[MaskedText]]:
        return windows(iter(sorted(requests, key=lambda request: -request.tokens)), self._group_size)

    def _prepare(self, entry: Entry) -> MaskedText:
        tokenizer = self.pipeline.tokenizer
        body = json.loads(entry.body)
        if body.keys() != {"prompt"} or not isinstance(text := body["prompt"], str):
            raise ValueError(f"Fill-mask takes a text alone, but the request is {reprlib.repr(body)}.")
        ids = tokenizer(text, verbose=False).input_ids
        if tokenizer.mask_token_id not in ids:
            raise ValueError(f"The text has no {tokenizer.mask_token}.")
        return MaskedText(entry, text, len(ids))

    def _run(self, requests: list[MaskedText]) -> Iterator[tuple[MaskedText, dict[str, Any]]]:
        results = self.pipeline([request.text for request in requests], squeeze=False, **self._options)
        for request, answers in zip(requests, results, strict=True):
            usage = {"prompt_tokens": request.tokens, "total_tokens": request.tokens}
            yield request, {"object": "fill_mask", "model": self._name, "answers": answers, "usage": usage}
