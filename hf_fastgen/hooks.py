"""What runs in place of each patched function. A hook's first argument is the function that it replaces."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from hf_fastgen.call import CURRENT, IS_EXPLAINING, Call, Defaults, DryRunEnded, call_on, settings_of
from hf_fastgen.plan import note_classes
from hf_fastgen.processors.replacements import fast_processors, with_own_in_place
from hf_fastgen.stopping.replacements import fast_criteria


@functools.cache
def _positional_names(stock: Callable) -> list[str]:
    return list(inspect.signature(stock).parameters)[1:]


def _by_name(stock: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(**dict(zip(_positional_names(stock), args, strict=False)), **kwargs)


def generate(stock: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = Call(model, _by_name(stock, args, kwargs), is_dry_run=IS_EXPLAINING.get() and CURRENT.get() is None)
    token = CURRENT.set(call)
    try:
        return stock(model, *args, **kwargs)
    finally:
        CURRENT.reset(token)


def get_logits_processor(stock: Callable, model: Any, *args: Any, **kwargs: Any) -> list:
    arguments = _by_name(stock, args, kwargs)
    settings = settings_of(arguments["generation_config"])
    build = functools.partial(stock, model)
    processors = fast_processors(build, arguments) if settings.level else build(**arguments)
    note_classes(call_on(model), processors, arguments.get("logits_processor"), settings)
    return processors


def get_stopping_criteria(stock: Callable, model: Any, *args: Any, **kwargs: Any) -> list:
    arguments = _by_name(stock, args, kwargs)
    settings, call = settings_of(arguments["generation_config"]), call_on(model)
    build = functools.partial(stock, model)
    criteria = fast_criteria(build, arguments) if settings.level else build(**arguments)
    note_classes(call, criteria, arguments.get("stopping_criteria"), settings)
    if call is not None and call.is_dry_run:
        raise DryRunEnded(call)
    return criteria


def merge_lists(stock: Callable, model: Any, default_list: list, custom_list: list) -> list:
    return stock(model, with_own_in_place(default_list, custom_list), custom_list)


def pipeline_forward(stock: Callable, pipeline: Any, model_inputs: Any, **kwargs: Any) -> Any:
    """Under `install`, the text-generation pipeline supplies its tokenizer to a call that works on text."""
    configs = kwargs.get("generation_config"), vars(pipeline).get("generation_config"), pipeline.model.generation_config
    given = {**getattr(pipeline, "_generate_kwargs", {}), **kwargs}
    if Defaults.level and (
        given.get("stop_strings") or given.get("per_row") or any(getattr(c, "stop_strings", None) for c in configs)
    ):
        kwargs.setdefault("tokenizer", pipeline.tokenizer)
    return stock(pipeline, model_inputs, **kwargs)
