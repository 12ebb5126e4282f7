"""`explain`."""

from typing import Any

from transformers import FillMaskPipeline, PreTrainedModel

from hf_fastgen.fill_mask.heads import limits_of
from hf_fastgen.fill_mask.pipeline import FastFillMaskPipeline
from hf_fastgen.integration import plugin
from hf_fastgen.integration.preparation import requested
from hf_fastgen.planning.call import CALL_MODE, CallMode, DryRunEnded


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


def explain(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Explanation:
    """The fast paths that `model.generate(*args, **kwargs)` takes, and why not the others.

    The call is prepared for real, so bad arguments raise and an encoder runs, but no token is generated.
    `model` may also be a fill-mask pipeline.
    """
    if isinstance(model, FillMaskPipeline):
        return Explanation.of(_fill_mask_paths(model))
    config = args[1] if len(args) > 1 else kwargs.get("generation_config")
    if not plugin.is_attached() or requested(model, config, kwargs)[0] is None:
        return Explanation.of({"everything": "call `hf_fastgen.install()`, or use a `FastGenerationConfig`"})
    if kwargs.get("streamer") is not None:
        kwargs["streamer"] = _SilentStreamer()
    token = CALL_MODE.set(CallMode(is_dry_run=True))
    try:
        model.generate(*args, **kwargs)
    except DryRunEnded as ended:
        return Explanation.of(ended.call.paths)
    finally:
        CALL_MODE.reset(token)
    return Explanation.of({"decoding loop": f"{type(model).__name__} has a `generate` of its own"})


def _fill_mask_paths(pipeline: FillMaskPipeline) -> dict[str, str | None]:
    if not isinstance(pipeline, FastFillMaskPipeline):
        return {"everything": "make the pipeline after `hf_fastgen.install()`, or with `FastFillMaskPipeline`"}
    limits = limits_of(pipeline.model)
    customised = "a stage of the pipeline is overridden" if pipeline._is_customised() else None
    return {
        "remembered targets": None,
        "head at the masks": customised or limits.head,
        "batching": customised or limits.batching,
        "padding": customised or limits.padding,
    }
