"""What runs in place of each patched function of the pipelines that generate."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

from transformers import Pipeline, TextGenerationPipeline
from transformers.pipelines.pt_utils import PipelineIterator

from hf_fastgen.integration import patches
from hf_fastgen.integration.batch_rules import BATCHING, PADDING, BatchRules, batch_rules
from hf_fastgen.integration.columns import as_prompts
from hf_fastgen.integration.preparation import requested
from hf_fastgen.integration.results import Results
from hf_fastgen.integration.scheduler import Scheduler
from hf_fastgen.integration.stages import OUTPUTS, Stages, constraints_of, is_set, setting
from hf_fastgen.planning.call import call_mode, mode_with
from hf_fastgen.planning.report import log_plan

Paths = dict[str, str | None]  # each with why it is closed
_observers: list[Callable[[Paths], None]] = []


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
    return any(is_set(pipeline, params, name) for name in ("seed", "per_row", *OUTPUTS))


def run_single(stock: Callable, pipeline: Pipeline, inputs: Any, *params: dict[str, Any]) -> Any:
    if not _needs_places(pipeline, params[1]):
        return stock(pipeline, inputs, *params)
    stages = Stages(pipeline, params[1])
    stages.numbered([inputs])
    return stock(stages, (0, inputs), *params)


def get_iterator(
    stock: Callable, pipeline: Pipeline, inputs: Any, num_workers: int, batch_size: Any, *params: dict[str, Any]
) -> Any:
    is_text = isinstance(pipeline, TextGenerationPipeline)
    rules = _rules_for(pipeline, inputs, batch_size, params[1]) if is_text else ""
    if is_text:
        _note(pipeline, rules)
        batch_size = 1 if batch_size == "auto" or isinstance(batch_size, _Unset) else batch_size
    if isinstance(rules, BatchRules):
        stages = Stages(pipeline, params[1])
        scheduler = Scheduler(stages, rules, inputs, num_workers, *params)
        results = PipelineIterator(scheduler, stages.postprocess, params[2])
    elif _needs_places(pipeline, params[1]):
        seed, beams, do_sample = (setting(pipeline, params[1], name) for name in ("seed", "num_beams", "do_sample"))
        if seed is not None and do_sample and (beams or 1) > 1:
            batch_size = 1  # beam sampling draws for a whole batch from one stream
        stages = Stages(pipeline, params[1])
        results = stock(stages, stages.numbered(inputs), num_workers, batch_size, *params)
    else:
        results = stock(pipeline, inputs, num_workers, batch_size, *params)
    if _generates(pipeline) and is_requested(pipeline, params[1]):
        return Results(results, inputs, names_errors=is_text and batch_size == 1)
    return results


def get_chunk_iterator(
    stock: Callable, pipeline: Pipeline, inputs: Any, num_workers: int, batch_size: Any, *params: dict[str, Any]
) -> Any:
    results = stock(pipeline, inputs, num_workers, batch_size, *params)
    is_ours = _generates(pipeline) and is_requested(pipeline, params[1])
    return Results(results, inputs, names_errors=False) if is_ours else results


def require_text_generation(user: str, pipeline: Pipeline, args: tuple, kwargs: Mapping[str, Any]) -> None:
    if not isinstance(pipeline, TextGenerationPipeline):
        raise ValueError(f"`{user}` does not take a {type(pipeline).__name__}. Pass its model and encoded inputs.")
    if not args and "text_inputs" not in kwargs:
        raise ValueError(f"`{user}` needs the pipeline's input, as in `{user}(pipeline, prompts)`.")


def is_requested(pipeline: Pipeline, params: Mapping[str, Any]) -> bool:
    """Whether `install`, a config or a keyword asks for hf_fastgen in a call with those parameters."""
    keywords = {**getattr(pipeline, "_generate_kwargs", {}), **pipeline._forward_params, **params}
    keywords.pop("per_row", None)  # each entry is checked in its prompt's turn
    keywords.pop("skip_special_tokens", None)  # the pipeline has a keyword of that name
    config = keywords.get("generation_config") or vars(pipeline).get("generation_config")
    return requested(pipeline.model, config, keywords)[0] is not None


def _rules_for(
    pipeline: TextGenerationPipeline, inputs: Any, batch_size: Any, params: dict[str, Any]
) -> BatchRules | str:
    is_asked = batch_size == "auto"
    if not (is_asked or isinstance(batch_size, _Unset)):
        return f"`batch_size` is {batch_size}"
    if isinstance(inputs, Sized) and len(inputs) < 2:
        return "there is one input"
    if not (is_asked or isinstance(inputs, Sized)):
        return 'a generator may wait for earlier answers, so reading ahead needs `batch_size="auto"`'
    if not is_requested(pipeline, params):
        return "hf_fastgen is not installed"
    return batch_rules(Stages(pipeline, params), params, is_asked)


@contextlib.contextmanager
def observe_lists(callback: Callable[[Paths], None]) -> Iterator[None]:
    """Within it, `callback` gets the paths of each list that a text-generation pipeline is called on."""
    _observers.append(callback)
    try:
        yield
    finally:
        _observers.remove(callback)


def _note(pipeline: TextGenerationPipeline, rules: BatchRules | str) -> None:
    paths: Paths = {BATCHING: rules} if isinstance(rules, str) else {BATCHING: None, PADDING: rules.padding_fallback}
    log_plan(pipeline, paths)
    for callback in list(_observers):
        callback(paths)
