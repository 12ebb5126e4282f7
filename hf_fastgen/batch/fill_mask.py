"""`FillMask`: the task that fills the masks of each text."""

import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hf_fastgen.batch.records import Entry, Result, isolating, prepared
from hf_fastgen.options.values import COUNT
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.tasks.fill_mask.pipeline import FastFillMaskPipeline
from hf_fastgen.utils.iterables import windows

_PARAMETERS = "top_k", "targets", "whole_targets", "length_normalize", "joint", "num_beams"
_TEXTS_AT_ONCE = 256


@dataclass(frozen=True)
class Job:
    entry: Entry
    text: str
    tokens: int


class FillMask:
    def __init__(self, model: Any, tokenizer: Any, name: str, options: dict[str, Any], exact: bool = True) -> None:
        if unknown := options.keys() - set(_PARAMETERS):
            raise ValueError(f"`{min(unknown)}` is unknown to fill-mask, which takes {', '.join(_PARAMETERS)}.")
        COUNT.check("top_k", options.get("top_k"))
        self.pipeline = FastFillMaskPipeline(model=model, tokenizer=tokenizer, device=model.device)
        self._name, self._options = name, {**options, "exact": exact}
        self.pipeline(tokenizer.mask_token, **self._options)  # bad options raise here, and not for each text
        # `joint` and `whole_targets` batch a list in any precision.
        self._size = 1 if exact and ModelFacts(model).half_precision else _TEXTS_AT_ONCE

    def __call__(self, entries: list[Entry]) -> Iterator[Result]:
        jobs, failed = prepared(entries, self._job)
        yield from failed
        for group in windows(iter(sorted(jobs, key=lambda job: -job.tokens)), self._size):
            yield from isolating(self._run, group, torch.ones(1, device=self.pipeline.device).item)

    def _job(self, entry: Entry) -> Job:
        body, tokenizer = json.loads(entry.body), self.pipeline.tokenizer
        if body.keys() != {"prompt"} or not isinstance(text := body["prompt"], str):
            raise ValueError(f"Fill-mask takes a text alone, but the request is {reprlib.repr(body)}.")
        ids = tokenizer(text, verbose=False).input_ids
        if tokenizer.mask_token_id not in ids:
            raise ValueError(f"The text has no {tokenizer.mask_token}.")
        return Job(entry, text, len(ids))

    def _run(self, jobs: list[Job]) -> Iterator[Result]:
        results = self.pipeline([job.text for job in jobs], squeeze=False, **self._options)
        for job, answers in zip(jobs, results, strict=True):
            usage = {"prompt_tokens": job.tokens, "total_tokens": job.tokens}
            body = {"object": "fill_mask", "model": self._name, "answers": answers, "usage": usage}
            yield Result(job.entry.position, job.entry.custom_id, body)
