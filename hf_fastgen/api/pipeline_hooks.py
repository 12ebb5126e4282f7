"""What runs in place of each patched function of the pipelines that generate."""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import Pipeline, TextGenerationPipeline
from transformers.pipelines.pt_utils import PipelineIterator

from hf_fastgen.api import patches
from hf_fastgen.planning.call import call_mode, mode_with
from hf_fastgen.tasks.text_generation.batcher import Batcher
from hf_fastgen.tasks.text_generation.batching import rules_for
from hf_fastgen.tasks.text_generation.columns import as_prompts
from hf_fastgen.tasks.text_generation.results import Results
from hf_fastgen.tasks.text_generation.settings import is_requested, is_set, setting
from hf_fastgen.tasks.text_generation.stages import OUTPUTS, Stages, constraints_of
from hf_fastgen.tasks.text_generation.tools import with_tools


class _Unset(int):
    """The batch size of a call that names none."""


def call(stock: Callable, pipeline: TextGenerationPipeline, text_inputs: Any, **kwargs: Any) -> Any:
    size = pipeline._batch_size if kwargs.get("batch_size") is None else kwargs["batch_size"]
    if isinstance(size, str) and size != "auto":
        raise ValueError(f'`batch_size` has to be an integer or "auto", but is {size!r}.')
    with patches.held():
        inputs = as_prompts(text_inputs) if is_requested(pipeline, kwargs) else text_inputs
        return stock(pipeline, inputs, **{**kwargs, "batch_size": _Unset(1) if size is None else size})


def forward(stock: Callable, pipeline: Pipeline, model_inputs: Any, **kwargs: Any) -> Any:
    """The hook on `generate` supplies the tokenizer, since each pipeline passes its keywords on in its own way."""
    tokenizer = getattr(pipeline, "tokenizer", None)
    if tokenizer is None:
        tokenizer = getattr(getattr(pipeline, "processor", None), "tokenizer", None)
    with patches.held(), mode_with(tokenizer=tokenizer):
        return stock(pipeline, model_inputs, **kwargs)


def _generates(pipeline: Pipeline) -> bool:
    return getattr(pipeline, "_pipeline_calls_generate", False) and hasattr(pipeline.model, "generation_config")


def _needs_places(pipeline: Pipeline, params: Mapping[str, Any]) -> bool:
    if not _generates(pipeline):
        return False
    if call_mode().listener is not None or constraints_of(pipeline, params):
        return True
    return any(is_set(pipeline, params, name) for name in ("seed", "per_row", "tools", *OUTPUTS))


def run_single(stock: Callable, pipeline: Pipeline, inputs: Any, *params: dict[str, Any]) -> Any:
    params = with_tools(pipeline, params)
    if not _needs_places(pipeline, params[1]):
        return stock(pipeline, inputs, *params)
    stages = Stages(pipeline, params[1])
    stages.numbered([inputs])
    return stock(stages, (0, inputs), *params)


def get_iterator(
    stock: Callable, pipeline: Pipeline, inputs: Any, num_workers: int, batch_size: Any, *params: dict[str, Any]
) -> Any:
    is_text = isinstance(pipeline, TextGenerationPipeline)
    rules, params = None, with_tools(pipeline, params)
    if is_text:
        is_unset = isinstance(batch_size, _Unset)
        rules = rules_for(pipeline, inputs, None if is_unset else batch_size, params[1])
        batch_size = 1 if is_unset or batch_size == "auto" else batch_size
    if rules is not None:
        stages = Stages(pipeline, params[1])
        batcher = Batcher(stages, rules, inputs, num_workers, *params)
        results = PipelineIterator(batcher, stages.postprocess, params[2])
    elif _needs_places(pipeline, params[1]):
        seed, beams, do_sample = (setting(pipeline, params[1], name) for name in ("seed", "num_beams", "do_sample"))
        if seed is not None and do_sample and (beams or 1) > 1:
            batch_size = 1  # beam sampling draws for a whole batch from one stream
        stages = Stages(pipeline, params[1])
        results = stock(stages, stages.numbered(inputs), num_workers, batch_size, *params)
    else:
        results = stock(pipeline, inputs, num_workers, batch_size, *params)
    if _generates(pipeline) and is_requested(pipeline, params[1]):
        return Results(results, inputs, patches.attached, names_errors=is_text and batch_size == 1)
    return results


def get_chunk_iterator(
    stock: Callable, pipeline: Pipeline, inputs: Any, num_workers: int, batch_size: Any, *params: dict[str, Any]
) -> Any:
    results = stock(pipeline, inputs, num_workers, batch_size, *params)
    is_fastgen = _generates(pipeline) and is_requested(pipeline, params[1])
    return Results(results, inputs, patches.attached, names_errors=False) if is_fastgen else results
