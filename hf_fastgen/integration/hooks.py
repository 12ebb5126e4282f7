"""What runs in place of each patched function. A hook's first argument is the function that it replaces."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from hf_fastgen.cache.attention import LAYOUT, attend
from hf_fastgen.constraints.build import add_constraints
from hf_fastgen.engine.encoder import encode_distinct
from hf_fastgen.integration import loops, preparation
from hf_fastgen.integration.preparation import requested
from hf_fastgen.planning import plan
from hf_fastgen.planning.call import CALL_MODE, CURRENT, RUNNING, Call, CallMode, DryRunEnded, call_on, settings_of
from hf_fastgen.processors.build import processors_for
from hf_fastgen.processors.replacements import with_own_in_place
from hf_fastgen.stopping.replacements import fast_criteria
from hf_fastgen.utils.options import PerRow


@functools.cache
def _positional_names(stock: Callable) -> list[str]:
    return list(inspect.signature(stock).parameters)[1:]


def _by_name(stock: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(**dict(zip(_positional_names(stock), args, strict=False)), **kwargs)


def generate(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    is_outermost = CURRENT.get() is None
    call = Call(model, _by_name(stock, args, kwargs), (is_outermost and CALL_MODE.get()) or CallMode())
    is_custom, is_paged = isinstance(kwargs.get("custom_generate"), str), kwargs.get("cache_implementation") == "paged"
    if is_custom or is_paged:  # none of the other hooks need run
        settings, _ = requested(model, call.arguments.get("generation_config"), kwargs)
        reason = f"{'`custom_generate`' if is_custom else 'continuous batching'} replaces `generate`"
        if names := [*(settings.options if settings else ()), *["stream"] * (call.mode.listener is not None)]:
            raise ValueError(f"Cannot use `{names[0]}`: {reason}.")
        _leave_to_stock(call, reason)
    token, before = CURRENT.set(call), dict(vars(model))
    try:
        RUNNING.add(call)
        return stock(model, *args, **kwargs)
    except DryRunEnded:
        # Preparing a call may leave a static cache on the model, which fails if it is used again unfilled.
        for name in vars(model).keys() - before.keys():
            del vars(model)[name]
        vars(model).update(before)
        raise
    finally:
        RUNNING.discard(call)
        CURRENT.reset(token)


def prepare_config(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> tuple[GenerationConfig, dict]:
    return preparation.prepare_config(stock, model, *args, **kwargs)


def encode_media(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> dict:
    return stock(model, *args, **kwargs)


def run_encoder(
    stock: Callable,
    model: PreTrainedModel,
    inputs_tensor: Any,
    model_kwargs: dict,
    model_input_name: str,
    generation_config: GenerationConfig,
) -> dict:
    def encode(inputs: Any, kwargs: dict) -> dict:
        return stock(model, inputs, kwargs, model_input_name, generation_config)

    call, config = call_on(model), generation_config
    given = {name: value for name, value in model_kwargs.items() if name != "decoder_input_ids"}
    if (
        plan.loop_fallback(model, call, config, settings_of(config))
        or len(inputs_tensor) < 2
        or model.config.model_type not in plan.SHARING_MODEL_TYPES
        or plan.inputs_fallback(model, given, len(inputs_tensor))
        or plan.model_fallback(model, config)
    ):
        return encode(inputs_tensor, model_kwargs)
    return encode_distinct(encode, inputs_tensor, model_kwargs)


def get_logits_processor(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> list:
    arguments = _by_name(stock, args, kwargs)
    config, call, per_row = arguments["generation_config"], call_on(model), PerRow([])
    settings = settings_of(config)
    fallback_reason = plan.loop_fallback(model, call, config, settings)
    if arguments.get("input_ids_seq_length") is None:  # its loop knows processors by their classes
        plan.refuse_conflicts(model, None, config, settings, "continuous batching has its own")
        return stock(model, *args, **kwargs)
    plan.refuse_conflicts(model, call, config, settings, fallback_reason)
    if call is not None:
        if "per_row" in settings.options:
            per_row = PerRow.of(settings, len(arguments["encoder_input_ids"]), config.num_return_sequences)
        call.processor_arguments, call.per_row, call.loop_fallback = arguments, per_row, fallback_reason
    build = functools.partial(stock, model)
    processors = processors_for(model, build, arguments, settings, per_row) if settings.level else build(**arguments)
    if call is not None and settings.options and not config.is_assistant:
        add_constraints(processors, arguments, settings.options, per_row, model, call.arguments)
    plan.note_classes(call, processors, arguments.get("logits_processor"), settings)
    return processors


def get_stopping_criteria(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> list:
    arguments = _by_name(stock, args, kwargs)
    settings, call = settings_of(arguments["generation_config"]), call_on(model)
    build = functools.partial(stock, model)
    if call is None:
        return fast_criteria(build, arguments, PerRow([]), 0) if settings.level else build(**arguments)
    is_scoped = settings.options.get("stop_scope") == "generated"
    unread_length = call.processor_arguments.get("input_ids_seq_length", 0) if is_scoped else 0
    criteria = fast_criteria(build, arguments, call.per_row, unread_length) if settings.level else build(**arguments)
    plan.note_classes(call, criteria, arguments.get("stopping_criteria"), settings)
    if settings.options and not arguments["generation_config"].is_assistant:
        plan.warn_if_unused(arguments["generation_config"], settings.options, call.per_row, criteria)
    if call.loop_fallback:
        _leave_to_stock(call, call.loop_fallback)
    return criteria


def _leave_to_stock(call: Call, fallback_reason: str) -> None:
    call.paths[plan.LOOP] = fallback_reason
    if call.mode.is_dry_run:
        raise DryRunEnded(call)


def decode(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    """For both `_sample` and `_beam_search`."""
    call = call_on(model)
    if call is not None and settings_of(_by_name(stock, args, kwargs)["generation_config"]).level:
        kwargs.pop("tokenizer", None)  # transformers 4 hands it on to the model, which may not take it
    if call is None or call.loop_fallback:
        return stock(model, *args, **kwargs)
    rest = _by_name(stock, args, kwargs)
    input_ids, processors, criteria, config = (rest.pop(name) for name in _positional_names(stock)[:4])
    if fallback_reason := plan.late_loop_fallback(input_ids, rest.get("synced_gpus", False)):
        plan.refuse_conflicts(model, call, config, settings_of(config), fallback_reason)
        _leave_to_stock(call, fallback_reason)
        return stock(model, *args, **kwargs)
    return loops.run(call, input_ids, processors, criteria, config, rest)


def sdpa(stock: Callable, module: Any, query: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
    if (layout := getattr(key, LAYOUT, None)) is None:
        return stock(module, query, key, *args, **kwargs)
    return attend(layout, query, key, *args, **kwargs)


def merge_lists(stock: Callable, model: PreTrainedModel, default_list: list, custom_list: list) -> list:
    return stock(model, with_own_in_place(default_list, custom_list), custom_list)
