"""Pipelines that generate: a prompt keeps its place in the whole list, and results gain their log-probabilities."""

from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

from transformers import Pipeline

from hf_fastgen.planning.call import CALL_MODE, CallMode, Defaults, Prompts
from hf_fastgen.utils.options import OPTIONS, WORD_LISTS, PerRow, entries_of

_PLACE, _EXTRAS = "fastgen_place", "fastgen_extras"


def _setting(pipeline: Pipeline, keywords: Mapping[str, Any], name: str) -> Any:
    """The value that `generate` will get for an option, ours or stock's."""
    configs = (
        keywords.get("generation_config"),
        vars(pipeline).get("generation_config"),
        pipeline.model.generation_config,
    )
    entries = (entries_of(config) if name in OPTIONS else getattr(config, "__dict__", {}) for config in configs)
    sources = keywords, getattr(pipeline, "_generate_kwargs", {}), *entries
    return next((source[name] for source in sources if source.get(name) is not None), None)


def forward(stock: Callable, pipeline: Pipeline, model_inputs: Any, **kwargs: Any) -> Any:
    """The text-generation pipeline supplies its tokenizer to a call that works on text."""
    ours = any(_setting(pipeline, kwargs, name) is not None for name in ("per_row", *WORD_LISTS))
    stops = Defaults.level and _setting(pipeline, kwargs, "stop_strings") is not None
    if ours or stops or _setting(pipeline, kwargs, "beam_merge") == "text":
        kwargs.setdefault("tokenizer", pipeline.tokenizer)
    return stock(pipeline, model_inputs, **kwargs)


class _Numbered:
    """A pipeline's inputs, each with its place."""

    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, place: int) -> tuple[int, Any]:
        return place, self._inputs[place]


class _Stages:
    """A pipeline whose stages hand on each prompt's place, for one list."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._seeds: dict[Any, int] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pipeline, name)

    def preprocess(self, numbered: tuple[int, Any], **params: Any) -> Any:
        model_inputs = self._pipeline.preprocess(numbered[1], **params)
        model_inputs[_PLACE] = numbered[0]
        return model_inputs

    def forward(self, model_inputs: Any, **params: Any) -> Any:
        places = model_inputs.pop(_PLACE)
        prompts = Prompts(places if isinstance(places, list) else [places], self._seeds)
        if (per_row := params.get("per_row")) is not None:
            params["per_row"] = [per_row[place] for place in prompts.places]
        token = CALL_MODE.set(replace(CALL_MODE.get() or CallMode(), prompts=prompts))
        try:
            outputs = self._pipeline.forward(model_inputs, **params)
        finally:
            CALL_MODE.reset(token)
        if (record := prompts.record) is not None and record.logprobs is not None:
            rows = zip(record.logprobs.tolist(), record.generated_lengths.tolist(), record.finish_reasons, strict=True)
            extras = [{"logprobs": values[:length], "finish_reason": reason} for values, length, reason in rows]
            count = len(extras) // len(prompts.places)
            # In dicts, which stock takes apart by prompt if it has batched them, and leaves whole otherwise.
            by_prompt = [{"results": extras[first : first + count]} for first in range(0, len(extras), count)]
            outputs[_EXTRAS] = by_prompt if isinstance(places, list) else by_prompt[0]
        return outputs

    def postprocess(self, outputs: Any, **params: Any) -> Any:
        extras = outputs.pop(_EXTRAS, None)
        results = self._pipeline.postprocess(outputs, **params)
        if extras is not None:
            for result, extra in zip(results, extras["results"], strict=True):
                result.update(extra)
        return results


def _needs_places(pipeline: Pipeline, params: dict[str, Any]) -> bool:
    return getattr(pipeline, "_pipeline_calls_generate", False) and any(
        _setting(pipeline, params, name) is not None for name in ("seed", "per_row", "output_logprobs")
    )


def _numbered(inputs: Any, per_row: Any) -> _Numbered | Iterator[tuple[int, Any]]:
    def lazily() -> Iterator[tuple[int, Any]]:
        count = 0
        for count, item in enumerate(inputs, 1):
            if per_row is not None and count > len(per_row):
                raise ValueError(f"`per_row` has {len(per_row)} entries, but the input has more prompts.")
            yield count - 1, item
        if per_row is not None:
            PerRow.require_prompts(per_row, count, "input")

    OPTIONS["per_row"].check("per_row", per_row)
    if per_row is not None and isinstance(inputs, Sized):
        PerRow.require_prompts(per_row, len(inputs), "input")
    return _Numbered(inputs) if isinstance(inputs, Sized) else lazily()


def run_single(stock: Callable, pipeline: Pipeline, inputs: Any, *params: dict[str, Any]) -> Any:
    if not _needs_places(pipeline, params[1]):
        return stock(pipeline, inputs, *params)
    _numbered([inputs], params[1].get("per_row"))
    return stock(_Stages(pipeline), (0, inputs), *params)


def get_iterator(
    stock: Callable, pipeline: Pipeline, inputs: Any, num_workers: int, batch_size: int, *params: dict[str, Any]
) -> Any:
    if not _needs_places(pipeline, params[1]):
        return stock(pipeline, inputs, num_workers, batch_size, *params)
    seed, beams, do_sample = (_setting(pipeline, params[1], name) for name in ("seed", "num_beams", "do_sample"))
    if seed is not None and do_sample and (beams or 1) > 1:
        batch_size = 1  # beam sampling draws for a whole batch from one stream
    return stock(_Stages(pipeline), _numbered(inputs, params[1].get("per_row")), num_workers, batch_size, *params)
