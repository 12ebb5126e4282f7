"""`explain`."""

import copy
import threading
from collections.abc import Callable
from typing import Any

from transformers import FillMaskPipeline, Pipeline, PreTrainedModel

from hf_fastgen.fill_mask.pipeline import FastFillMaskPipeline
from hf_fastgen.generation.early_exit import dry_run
from hf_fastgen.generation.preparation import requested
from hf_fastgen.integration import patches
from hf_fastgen.pipelines.settings import is_requested, require_text_generation
from hf_fastgen.planning.report import observe_lists


class Explanation(str):
    """A line for each part of a call. `fast` lists the parts on a fast path, and `stock` gives the others' reasons."""

    fast: list[str]
    stock: dict[str, str]

    @classmethod
    def of(cls, paths: dict[str, str | None]) -> "Explanation":
        lines = [f"fast   {part}" if reason is None else f"stock  {part}: {reason}" for part, reason in paths.items()]
        explanation = cls("\n".join(lines))
        explanation.fast = [part for part, reason in paths.items() if reason is None]
        explanation.stock = {part: reason for part, reason in paths.items() if reason is not None}
        return explanation


class _SilentStreamer:
    def put(self, value: Any) -> None:
        """Takes the prompt in place of the caller's streamer."""


def explain(model: PreTrainedModel | Pipeline, *args: Any, **kwargs: Any) -> Explanation:
    """The fast paths that `model.generate(*args, **kwargs)` takes, and why not the others.

    The call is prepared for real, so bad arguments raise and an encoder runs, but no token is generated.
    `model` may also be a fill-mask pipeline, or a text-generation pipeline with the arguments of its call.
    """
    if isinstance(model, FillMaskPipeline):
        return Explanation.of(_fill_mask_paths(model, kwargs))
    if isinstance(model, Pipeline):
        require_text_generation("explain", model, args, kwargs)
        is_on = is_requested(model, kwargs)
    else:
        config = args[1] if len(args) > 1 else kwargs.get("generation_config")
        is_on = requested(model, config, kwargs)[0] is not None
    if not (patches.is_attached() and is_on):
        return Explanation.of({"everything": "call `hf_fastgen.install()`, or use a `FastGenerationConfig`"})
    if {**getattr(model, "_forward_params", {}), **kwargs}.get("streamer") is not None:
        kwargs["streamer"] = _SilentStreamer()
    if isinstance(model, Pipeline):
        return Explanation.of(_pipeline_paths(model, args, kwargs))
    return Explanation.of(_call_paths(model, lambda: model.generate(*args, **kwargs)))


def _call_paths(model: PreTrainedModel, work: Callable[[], Any]) -> dict[str, str | None]:
    call = dry_run(work)
    return {"decoding loop": f"{type(model).__name__} has a `generate` of its own"} if call is None else call.paths


def _pipeline_paths(pipeline: Pipeline, args: tuple, kwargs: dict[str, Any]) -> dict[str, str | None]:
    """How the prompts are batched, and then the paths of the first batch."""
    paths: dict[str, str | None] = {}
    thread = threading.current_thread()

    def note(found: dict[str, str | None]) -> None:
        if threading.current_thread() is thread:
            paths.update(found)

    def first_answer() -> None:
        if next(iter(copy.copy(pipeline)(*args, **kwargs)), None) is None:  # a pipeline counts its calls
            raise ValueError("`explain` needs a prompt, but the input has none.")

    with observe_lists(note):
        of_call = _call_paths(pipeline.model, first_answer)
    return {**paths, **of_call}


def _fill_mask_paths(pipeline: FillMaskPipeline, kwargs: dict[str, Any]) -> dict[str, str | None]:
    if not isinstance(pipeline, FastFillMaskPipeline):
        return {"everything": "make the pipeline after `hf_fastgen.install()`, or with `FastFillMaskPipeline`"}
    return pipeline._paths(**kwargs)
