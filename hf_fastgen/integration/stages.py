"""A pipeline's stages for one list: a prompt keeps its place, and results gain the outputs that were asked for."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import torch
from transformers import Pipeline

from hf_fastgen.engine.outputs import Record
from hf_fastgen.planning.call import CALL_MODE, CallMode, Prompts
from hf_fastgen.utils.options import OPTIONS, PerRow, entries_of

_PLACE, EXTRAS = "fastgen_place", "fastgen_extras"
# The options that add to a result, and the outputs that each adds.
OUTPUTS = {
    "output_logprobs": ("logprobs",),
    "top_logprobs": ("top_logprobs", "top_token_ids"),
    "prompt_logprobs": ("prompt_logprobs",),
    "prefix_cache": ("cached_tokens",),
}


def setting(pipeline: Pipeline, keywords: Mapping[str, Any], name: str) -> Any:
    """The value that `generate` will get for an option, ours or stock's."""
    configs = (
        keywords.get("generation_config"),
        getattr(pipeline, "_generate_kwargs", {}).get("generation_config"),
        vars(pipeline).get("generation_config"),
        pipeline.model.generation_config,
    )
    entries = (entries_of(config) if name in OPTIONS else getattr(config, "__dict__", {}) for config in configs)
    sources = keywords, getattr(pipeline, "_generate_kwargs", {}), *entries
    return next((source[name] for source in sources if source.get(name) is not None), None)


def is_set(pipeline: Pipeline, keywords: Mapping[str, Any], name: str) -> bool:
    return (value := setting(pipeline, keywords, name)) is not None and value is not False


class _Numbered:
    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, place: int) -> tuple[int, Any]:
        return place, self._inputs[place]


class Stages:
    """Stands in for the pipeline in stock's iterators, on `numbered` inputs."""

    def __init__(self, pipeline: Pipeline, params: Mapping[str, Any]) -> None:
        self.pipeline, self.per_row = pipeline, setting(pipeline, params, "per_row")
        OPTIONS["per_row"].check("per_row", self.per_row)
        self._outputs = [name for option in OUTPUTS if is_set(pipeline, params, option) for name in OUTPUTS[option]]
        self._seeds: dict[Any, int] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pipeline, name)

    def numbered(self, inputs: Any) -> _Numbered | Iterator[tuple[int, Any]]:
        """Each input with its place."""
        if not isinstance(inputs, Sized):
            return self._numbered_lazily(inputs)
        if self.per_row is not None:
            PerRow.require_prompts(self.per_row, len(inputs), "input")
        return _Numbered(inputs)

    def _numbered_lazily(self, inputs: Any) -> Iterator[tuple[int, Any]]:
        count = 0
        for count, item in enumerate(inputs, 1):
            if self.per_row is not None and count > len(self.per_row):
                raise ValueError(f"`per_row` has {len(self.per_row)} entries, but the input has more prompts.")
            yield count - 1, item
        if self.per_row is not None:
            PerRow.require_prompts(self.per_row, count, "input")

    def preprocess(self, numbered: tuple[int, Any], **params: Any) -> Any:
        model_inputs = self.pipeline.preprocess(numbered[1], **params)
        model_inputs[_PLACE] = numbered[0]
        return model_inputs

    def forward(self, model_inputs: Any, **params: Any) -> Any:
        places = model_inputs.pop(_PLACE)
        is_batched = isinstance(places, list)
        places = places if is_batched else [places]
        if self.per_row is not None:
            params["per_row"] = [self.per_row[place] for place in places]
        outputs, record = self.run(model_inputs, places, params)
        if extras := self.extras(record, len(places), model_inputs.get("attention_mask")):
            # In dicts, which stock takes apart by prompt if it has batched them, and leaves whole otherwise.
            outputs[EXTRAS] = extras if is_batched else extras[0]
        return outputs

    def run(self, model_inputs: Any, places: list[int], params: Mapping[str, Any]) -> tuple[Any, Record]:
        """The pipeline's `forward` on the prompts at those places."""
        prompts = Prompts(places, self._seeds)
        token = CALL_MODE.set(replace(CALL_MODE.get() or CallMode(), prompts=prompts))
        try:
            return self.pipeline.forward(model_inputs, **params), prompts.record
        finally:
            CALL_MODE.reset(token)

    def extras(self, record: Record | None, prompts: int, mask: torch.Tensor | None) -> list[dict[str, Any]]:
        """For each prompt, what its results gain. Nothing of the padding is left in it."""
        if record is None or not self._outputs:
            return []
        lengths = record.generated_lengths.tolist()
        samples = len(lengths) // prompts
        results: list[dict[str, Any]] = [{"finish_reason": reason} for reason in record.finish_reasons]
        for name in self._outputs:
            values = torch.as_tensor(getattr(record, name)).cpu()
            for row, result in enumerate(results):
                value = values[row * len(values) // len(results)]  # one for each sequence, or for each prompt
                if name == "prompt_logprobs" and mask is not None:
                    value = value[mask[row // samples].bool().cpu()]
                elif name not in ("prompt_logprobs", "cached_tokens"):
                    value = value[: lengths[row]]
                result[name] = value.tolist()
        return [{"results": results[first : first + samples]} for first in range(0, len(results), samples)]

    def postprocess(self, outputs: Any, **params: Any) -> Any:
        extras = outputs.pop(EXTRAS, None)
        results = self.pipeline.postprocess(outputs, **params)
        if extras is not None:
            for result, extra in zip(results, extras["results"], strict=True):
                result.update(extra)
        return results
