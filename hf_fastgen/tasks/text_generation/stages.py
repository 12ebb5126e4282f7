"""A pipeline's stages for one list: a prompt keeps its place, and results gain the outputs that were asked for."""

import inspect
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import Pipeline, TextGenerationPipeline

from hf_fastgen.options.declarations import GRAMMARS, OPTIONS
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.options.settings import check
from hf_fastgen.planning.call import Prompts, mode_with
from hf_fastgen.tasks.text_generation import tools
from hf_fastgen.tasks.text_generation.settings import is_set, setting
from hf_fastgen.text.calls.reply import Reply
from hf_fastgen.utils.failures import Failure, attempts, raised

_PLACE, EXTRAS = "fastgen_place", "fastgen_extras"
# The options that add to a result, and the outputs that each adds.
OUTPUTS = {name: option.outputs for name, option in OPTIONS.items() if option.outputs}
_FORMS = "choices", *GRAMMARS  # they fix an answer's very text
# A result that was cut short does not meet these, so it says why it ended.
CONSTRAINTS = *_FORMS, "tool_choice", "thinking_budget", "force_words"
_CLEAN_UP = "clean_up_tokenization_spaces"


def constraints_of(pipeline: Pipeline, keywords: Mapping[str, Any]) -> set[str]:
    keywords = {**keywords, **(keywords.get("generate_kwargs") or {})}  # where the pipelines for images keep them
    return {name for name in CONSTRAINTS if is_set(pipeline, keywords, name)}


def _is_valid(entry: Any) -> bool:
    try:
        check({"per_row": [entry]})
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class _Extras:
    """What one prompt's results gain. The lists have an entry for each sequence, or none."""

    results: list[dict[str, Any]] = field(default_factory=list)
    is_verbatim: bool = False
    tools: Any = None
    replies: list[Reply] = field(default_factory=list)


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
        OPTIONS["per_row"].check(self.per_row)
        # A bad entry is set aside until its prompt's turn.
        self._bad_entries = {place: entry for place, entry in enumerate(self.per_row or ()) if not _is_valid(entry)}
        if self._bad_entries:
            self.per_row = [None if place in self._bad_entries else entry for place, entry in enumerate(self.per_row)]
        self._constraints = constraints_of(pipeline, params)
        self._outputs = [name for option in OUTPUTS if is_set(pipeline, params, option) for name in OUTPUTS[option]]
        self._tools = setting(pipeline, params, "tools")
        self._seeds: dict[Any, int] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pipeline, name)

    def numbered(self, inputs: Any) -> _Numbered | Iterator[tuple[int, Any]]:
        """Pairs each input with its place in the list."""
        if not isinstance(inputs, Sized):
            return raised(self._numbered_lazily(inputs))
        if self.per_row is not None:
            PerRow.require_prompts(self.per_row, len(inputs), "input")
        return _Numbered(inputs)

    def _numbered_lazily(self, inputs: Any) -> Iterator[tuple[int, Any] | Failure]:
        count = 0
        for count, item in enumerate(attempts(iter(inputs)), 1):
            if self.per_row is not None and count > len(self.per_row):
                yield Failure(ValueError(f"`per_row` has {len(self.per_row)} entries, but the input has more prompts."))
                return
            yield item if isinstance(item, Failure) else (count - 1, item)
        if self.per_row is not None:
            PerRow.require_prompts(self.per_row, count, "input")

    def preprocess(self, numbered: tuple[int, Any], **params: Any) -> Any:
        place, given = numbered
        if place in self._bad_entries:
            check({"per_row": [None] * place + [self._bad_entries[place]]})  # so that the error has the entry's index
        params = tools.for_template(self.pipeline, given, params, self._tools_at(place))
        model_inputs = self.pipeline.preprocess(given, **params)
        ids = model_inputs.get("input_ids")
        if "prompt_logprobs" in self._outputs and ids is not None and not ids.shape[-1]:
            raise ValueError(f"Cannot use `prompt_logprobs`: the prompt at position {place} is empty.")
        model_inputs[_PLACE] = place
        return model_inputs

    def forward(self, model_inputs: Any, **params: Any) -> Any:
        places = model_inputs.pop(_PLACE)
        is_batched = isinstance(places, list)
        places = places if is_batched else [places]
        if self.per_row is not None:
            params["per_row"] = [self.per_row[place] for place in places]
        outputs, prompts = self.run(model_inputs, places, params)
        if any(extras := self.extras(prompts, model_inputs.get("attention_mask"))):
            # Stock takes a list apart by prompt if it has batched them.
            outputs[EXTRAS] = extras if is_batched else extras[0]
        return outputs

    def run(
        self,
        model_inputs: Any,
        places: list[int],
        params: Mapping[str, Any],
        are_separate: bool = False,
        has_company: bool = False,
    ) -> tuple[Any, Prompts]:
        """The pipeline's `forward` on the prompts at those places."""
        prompts = Prompts(places, self._seeds, are_separate, has_company, wants_reasons=bool(self._constraints))
        with mode_with(prompts=prompts):
            return self.pipeline.forward(model_inputs, **tools.for_generate(self.pipeline, params)), prompts

    def extras(self, prompts: Prompts, mask: torch.Tensor | None) -> list[_Extras | None]:
        """What the results of each prompt gain."""
        constraints = [self._constraints_at(place) for place in prompts.list_indices]
        results = self._additions(prompts, mask) if self._outputs or any(constraints) else []
        samples = len(results) // len(constraints)
        extras: list[_Extras | None] = []
        for row, (place, names) in enumerate(zip(prompts.list_indices, constraints, strict=True)):
            own = slice(row * samples, (row + 1) * samples)
            replies = (prompts.record or prompts).replies[own] if "tool_choice" in names else []
            extra = _Extras(
                results[own] if self._outputs or names else [],
                is_verbatim=not names.isdisjoint(_FORMS) or any(reply.tool_calls for reply in replies),
                tools=self._tools_at(place),
                replies=replies,
            )
            extras.append(extra if self._outputs or names or extra.tools else None)
        return extras

    def _tools_at(self, place: int) -> Any:
        tools = self._entry_at(place).get("tools")
        return self._tools if tools is None else tools

    def _entry_at(self, place: int) -> Mapping[str, Any]:
        return (self.per_row[place] or {}) if self.per_row else {}

    def _constraints_at(self, place: int) -> set[str]:
        entry = self._entry_at(place)
        return self._constraints | {name for name in CONSTRAINTS if entry.get(name) is not None}

    def _additions(self, prompts: Prompts, mask: torch.Tensor | None) -> list[dict[str, Any]]:
        """The further keys of each sequence's result, with nothing of the padding left in them."""
        if (record := prompts.record) is None:
            return [{"finish_reason": reason} for reason in prompts.finish_reasons or ()]
        lengths = record.generated_lengths.tolist()
        samples = len(lengths) // len(prompts.list_indices)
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
        return results

    def postprocess(self, outputs: Any, **params: Any) -> Any:
        extras = outputs.pop(EXTRAS, None) or _Extras()
        if extras.is_verbatim and self._takes_clean_up():
            params.setdefault(_CLEAN_UP, False)  # it drops spaces before punctuation, which the match may need
        results = tools.postprocessed(self.pipeline, outputs, params, extras.tools, are_held=bool(extras.replies))
        # A subclass, or the pipeline of another task, need not give a dict for each sequence.
        records = results if isinstance(results, list) else [results]
        if len(records) == len(extras.results) and all(isinstance(record, dict) for record in records):
            for record, extra in zip(records, extras.results, strict=True):
                record.update(extra)
            for record, reply in zip(records, extras.replies, strict=False):
                record.update(tool_calls=reply.tool_calls, invalid_tool_calls=reply.invalid_tool_calls)
                tools.put_in_chat(record, outputs.get("prompt_text"), reply)
        return results

    def _takes_clean_up(self) -> bool:
        parameters = inspect.signature(self.pipeline.postprocess).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return _CLEAN_UP in parameters or (takes_any and isinstance(self.pipeline, TextGenerationPipeline))
