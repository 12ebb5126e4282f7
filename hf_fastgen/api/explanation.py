"""`explain`."""

import copy
import threading
from collections.abc import Callable
from typing import Any

from transformers import FillMaskPipeline, Pipeline, PreTrainedModel

from hf_fastgen.api import patches
from hf_fastgen.api.scoring import score, scoring_paths
from hf_fastgen.engine.preparation.configs import requested
from hf_fastgen.engine.preparation.prepare import planned_call
from hf_fastgen.planning.plan import LOOP, SHARED_PASSES
from hf_fastgen.planning.report import closed_by_reason, observe_lists
from hf_fastgen.tasks.fill_mask.pipeline import FastFillMaskPipeline
from hf_fastgen.tasks.text_generation.settings import is_requested, require_text_generation
from hf_fastgen.utils.reason import USE_STOCK_CODE, Paths, Reason

_OFF = Reason(
    "neither `hf_fastgen.install()` nor a config has turned the plugin on",
    "Call `hf_fastgen.install()`, or use a `FastGenerationConfig`.",
)
_STOCK_PIPELINE = Reason(
    "the pipeline is stock's, and no `FastFillMaskPipeline`",
    "Make it after `hf_fastgen.install()`, or with `pipeline_class=FastFillMaskPipeline`.",
)
_MEDIA_TASKS = "automatic-speech-recognition", "image-text-to-text", "image-to-text"
# Nearly every call takes these, and they save a lone call little.
_MINOR = LOOP, SHARED_PASSES, "FastEosTokenCriteria"


class Explanation(str):
    """Whether a call gains, what to change so that it gains more, and what else is left to stock.

    `fast` lists all parts on a fast path. `stock` gives all the others' reasons, also where there was nothing to gain.
    """

    fast: list[str]
    stock: dict[str, str]

    @classmethod
    def of(cls, paths: Paths) -> "Explanation":
        fast = [part for part, reason in paths.items() if reason is None]
        closed = [(", ".join(parts), reason) for reason, parts in closed_by_reason(paths).items()]
        changes = [f"  {parts}: {reason}.\n    {reason.advice}" for parts, reason in closed if reason.advice]
        details = [f"  {parts}: {reason}." for parts, reason in closed if not reason.advice]
        lines = [_verdict(fast), *_section("What you can change:", changes), *_section("Left to stock:", details)]
        explanation = cls("\n".join(lines))
        explanation.fast = fast
        explanation.stock = {part: reason.text for part, reason in paths.items() if reason is not None}
        return explanation


def _verdict(fast: list[str]) -> str:
    if gains := [part for part in fast if part not in _MINOR]:
        return f"This call gains from: {', '.join(gains)}."
    return f"This call gains little, only from: {', '.join(fast)}." if fast else "This call does not gain."


def _section(heading: str, lines: list[str]) -> list[str]:
    return [heading, *lines] if lines else []


class _SilentStreamer:
    def put(self, value: Any) -> None:
        """Takes the prompt in place of the caller's streamer."""


def explain(model: PreTrainedModel | Pipeline, *args: Any, **kwargs: Any) -> Explanation:
    """The fast paths that `model.generate(*args, **kwargs)` takes, and why not the others.

    The call is prepared for real, so bad arguments raise and an encoder runs, but no token is generated.
    `model` may also be a fill-mask pipeline, a pipeline that generates, from text, speech or images, with the arguments
    of its call, or `hf_fastgen.score` with its arguments.
    """
    if model is score:
        return Explanation.of(scoring_paths(*args, **kwargs))
    if isinstance(model, FillMaskPipeline):
        return Explanation.of(_fill_mask_paths(model, kwargs))
    if isinstance(model, Pipeline):
        if not _reads_media(model):
            require_text_generation("explain", model, args, kwargs)
        is_on = is_requested(model, {**kwargs, **(kwargs.get("generate_kwargs") or {})})
    else:
        config = args[1] if len(args) > 1 else kwargs.get("generation_config")
        is_on = requested(model, config, kwargs)[0] is not None
    if not (patches.is_attached() and is_on):
        return Explanation.of({"everything": _OFF})
    if {**getattr(model, "_forward_params", {}), **kwargs}.get("streamer") is not None:
        kwargs["streamer"] = _SilentStreamer()
    if (kwargs.get("generate_kwargs") or {}).get("streamer") is not None:
        kwargs["generate_kwargs"] = {**kwargs["generate_kwargs"], "streamer": _SilentStreamer()}
    if isinstance(model, Pipeline):
        return Explanation.of(_pipeline_paths(model, args, kwargs))
    return Explanation.of(_call_paths(model, lambda: model.generate(*args, **kwargs)))


def _reads_media(pipeline: Pipeline) -> bool:
    return pipeline.task in _MEDIA_TASKS and pipeline.model.can_generate()


def _call_paths(model: PreTrainedModel, work: Callable[[], Any]) -> Paths:
    kernel = model.config._attn_implementation
    try:
        call = planned_call(work)
    finally:
        if model.config._attn_implementation != kernel:  # as Whisper's `generate` leaves it for timestamps of words
            model.config._attn_implementation = kernel
    if call is None:
        return {LOOP: Reason(f"{type(model).__name__} has a `generate` of its own", USE_STOCK_CODE)}
    return call.paths


def _pipeline_paths(pipeline: Pipeline, args: tuple, kwargs: dict[str, Any]) -> Paths:
    """How the prompts are batched, and then the paths of the first batch."""
    paths: Paths = {}
    thread = threading.current_thread()

    def note(found: Paths) -> None:
        if threading.current_thread() is thread:
            paths.update(found)

    def first_answer() -> None:
        if next(iter(copy.copy(pipeline)(*args, **kwargs)), None) is None:  # a pipeline counts its calls
            raise ValueError("`explain` needs a prompt, but the input has none.")

    with observe_lists(note):
        of_call = _call_paths(pipeline.model, first_answer)
    return {**paths, **of_call}


def _fill_mask_paths(pipeline: FillMaskPipeline, kwargs: dict[str, Any]) -> Paths:
    if not isinstance(pipeline, FastFillMaskPipeline):
        return {"everything": _STOCK_PIPELINE}
    return pipeline._paths(**kwargs)
