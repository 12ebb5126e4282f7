"""What runs in place of each patched function. A hook's first argument is the function that it replaces."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from hf_fastgen.api import patches
from hf_fastgen.controls.constraints.build import add_constraints
from hf_fastgen.controls.processors.build import processors_for
from hf_fastgen.controls.processors.replacements import with_own_in_place
from hf_fastgen.controls.processors.rows import is_among, is_fastgen
from hf_fastgen.controls.stopping.replacements import fast_criteria
from hf_fastgen.engine.job import Job
from hf_fastgen.engine.preparation import configs, encoder
from hf_fastgen.engine.preparation.assisted import take_assistant
from hf_fastgen.engine.preparation.configs import requested
from hf_fastgen.engine.preparation.empty_replies import late_reply
from hf_fastgen.engine.preparation.finish_reasons import finish_reasons, replies
from hf_fastgen.engine.preparation.jobs import make_job
from hf_fastgen.engine.preparation.prepare import hand_over
from hf_fastgen.engine.scheduler import Scheduler
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.planning import conflicts, plan, report
from hf_fastgen.planning.call import ASSISTANT, CURRENT, HOOK_MARK, Call, CallMode, call_mode, call_on, settings_of
from hf_fastgen.planning.reasons.inputs import MEDIA
from hf_fastgen.planning.reasons.loop import LOOPS, level_reason, why_not_our_loop, why_not_our_loop_late
from hf_fastgen.planning.reasons.samples import why_keep_bits
from hf_fastgen.runtime.kernels import matmul
from hf_fastgen.utils.reason import Reason

_CUSTOM = Reason(
    "`custom_generate` replaces `generate`", "Leave out `custom_generate`. Beam groups and forced words are built in."
)
_CONTINUOUS = Reason(
    "continuous batching replaces `generate`", 'Use the text-generation pipeline with `batch_size="auto"`.'
)


@functools.cache
def _positional_names(stock: Callable) -> list[str]:
    return list(inspect.signature(stock).parameters)[1:]


def _by_name(stock: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(**dict(zip(_positional_names(stock), args, strict=False)), **kwargs)


class _LoopAvoided(BaseException):
    """Ends a call for `prepare`, where the next thing would be a loop that we do not wrap."""


def generate(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    with patches.held():
        is_outermost = CURRENT.get() is None
        mode = call_mode() if is_outermost else CallMode()
        call = Call(model, _by_name(stock, args, kwargs), mode, is_outermost=is_outermost)
        if mode.is_over:
            return late_reply(call)
        may_supply = mode.tokenizer is not None and kwargs.get("tokenizer") is None
        if may_supply and configs.needs_tokenizer(model, call.arguments):
            kwargs["tokenizer"] = call.arguments["tokenizer"] = mode.tokenizer
        output = _run(call, lambda: stock(model, *args, **kwargs))
    if not (call.has_job or call.is_handed_over):  # one of stock's loops has run
        report.publish_call(call)
        if mode.prompts and mode.prompts.wants_reasons:
            mode.prompts.finish_reasons, mode.prompts.replies = finish_reasons(call, output), replies(call, output)
    return output


def _run(call: Call, stock_generate: Callable[[], Any]) -> Any:
    """Makes the call known to the other hooks, for as long as stock's `generate` runs."""
    token, attributes = CURRENT.set(call), dict(vars(call.model))
    is_for_prepare = call.mode.handover is not None
    try:
        _note_replacement(call)
        with matmul.using(None):
            return stock_generate()
    except _LoopAvoided:
        return hand_over(call, None)
    finally:
        CURRENT.reset(token)
        if not call.is_handed_over:
            call.exits.close()
        if is_for_prepare:
            # Preparing a call may leave a static cache on the model, which fails if it is used again unfilled.
            for name in vars(call.model).keys() - attributes.keys():
                del vars(call.model)[name]
            vars(call.model).update(attributes)


def _note_replacement(call: Call) -> None:
    """Where something else stands in for all of `generate`, none of the other hooks need run."""
    is_custom = isinstance(call.arguments.get("custom_generate"), str)
    if not is_custom and call.arguments.get("cache_implementation") != "paged":
        return
    settings, _ = requested(call.model, call.arguments.get("generation_config"), call.arguments)
    reason = _CUSTOM if is_custom else _CONTINUOUS
    if options := conflicts.options_in_use(call, settings or call.settings):
        raise ValueError(f"Cannot use `{options[0].name}`: {reason}.")
    _leave_to_stock(call, reason)
    if call.mode.handover is not None:
        raise _LoopAvoided


def prepare_config(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> tuple[GenerationConfig, dict]:
    config, model_kwargs = configs.prepare_config(stock, model, *args, **kwargs)
    if (call := call_on(model)) is not None:
        call.settings = settings_of(config)
        configs.choose_rounding(call, config, why_keep_bits(call, config))
        configs.take_prompt_lookup(call, config)
        take_assistant(call, config, model_kwargs)
        configs.keep_bits_for_stocks_loop(call, config)
    return config, model_kwargs


def generation_mode(stock: Callable, config: GenerationConfig, assistant_model: Any = None) -> Any:
    """To transformers, a call whose assistant we take is a plain one."""
    call = CURRENT.get()
    return stock(config, None if call is not None and call.takes_assistant else assistant_model)


def validate_mode(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """Stock would refuse an assistant that we take, if its embedding has another size."""
    given = _by_name(stock, args, kwargs)
    if (call := call_on(model)) is not None and call.takes_assistant:
        given["generation_mode_kwargs"] = {**given["generation_mode_kwargs"], ASSISTANT: None}
    stock(model, **given)


def encode_media(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> dict:
    model_kwargs = stock(model, *args, **kwargs)
    if (call := call_on(model)) is not None and call.settings.level is True:
        call.media = {name: model_kwargs[name] for name in MEDIA & model_kwargs.keys()}
        if encoded := call.media.get("mm_encoder_outputs"):  # stock repeats these in place
            call.media["mm_encoder_outputs"] = {modality: copy.copy(outputs) for modality, outputs in encoded.items()}
    return model_kwargs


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

    return encoder.run_encoder(call_on(model), generation_config, encode, inputs_tensor, model_kwargs)


def get_logits_processor(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> list:
    arguments, call, build = _by_name(stock, args, kwargs), call_on(model), functools.partial(stock, model)
    config = arguments["generation_config"]
    settings = settings_of(config)
    if arguments.get("input_ids_seq_length") is None:  # continuous batching knows processors by their classes
        conflicts.refuse_conflicts(model, None, config, settings, Reason("continuous batching has its own"))
        return build(*args, **kwargs)
    if call is not None:
        call.settings = settings
    against_loop = why_not_our_loop(model, call, config, settings)
    conflicts.refuse_conflicts(model, call, config, settings, against_loop)
    if call is None:
        return processors_for(model, build, arguments, settings, PerRow([])) if settings.level else build(**arguments)

    call.processor_arguments, call.against_loop = arguments, against_loop
    if "per_row" in settings.options:
        call.per_row = PerRow.of(settings, len(arguments["encoder_input_ids"]), config.num_return_sequences)
    if settings.level:
        call.processors = processors_for(model, build, arguments, settings, call.per_row)
    else:
        call.processors = build(**arguments)
    if settings.options and not config.is_assistant:
        add_constraints(call.processors, arguments, settings.options, call.per_row, model, call.arguments)
    _note_classes(call, call.processors, arguments.get("logits_processor"))
    return call.processors


def get_stopping_criteria(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> list:
    arguments, call, build = _by_name(stock, args, kwargs), call_on(model), functools.partial(stock, model)
    config = arguments["generation_config"]
    if call is None:
        return fast_criteria(build, arguments, PerRow([]), 0) if settings_of(config).level else build(**arguments)

    level, options = call.settings.level, call.settings.options
    skips_prompt = options.get("stop_scope") == "generated"
    unread_length = call.processor_arguments.get("input_ids_seq_length", 0) if skips_prompt else 0
    call.criteria = fast_criteria(build, arguments, call.per_row, unread_length) if level else build(**arguments)
    _note_classes(call, call.criteria, arguments.get("stopping_criteria"))
    if options and not config.is_assistant:
        conflicts.warn_if_unused(config, options, call.per_row, call.criteria)
    if call.against_loop:
        _leave_to_stock(call, call.against_loop)
        if call.mode.handover is not None and not _reaches_decode(call, config):
            raise _LoopAvoided
    return call.criteria


def _note_classes(call: Call, items: list, custom: list | None) -> None:
    """Each processor and criterion is a path of its own."""
    for item in items:
        if is_fastgen(item):
            reason = None
        elif is_among(item, custom or []):
            reason = Reason("passed by the caller, so it runs as it is", is_moot=True)
        elif call.settings.level:
            reason = Reason("there is no faster version", is_moot=True)
        else:
            reason = level_reason(call.settings)
        call.paths[type(item).__name__] = reason


def _reaches_decode(call: Call, config: GenerationConfig) -> bool:
    """Whether `generate` goes on to one of the two loops that `decode` wraps."""
    mode = config.get_generation_mode(call.arguments.get(ASSISTANT)).value
    loop = getattr(type(call.model), LOOPS.get(mode, ""), None)
    return call.arguments.get("custom_generate") is None and hasattr(loop, HOOK_MARK)


def _leave_to_stock(call: Call, against_loop: Reason) -> None:
    call.paths[plan.LOOP] = against_loop
    if call.settings.level:
        report.log_plan(call.model, call.paths)


def decode(stock: Callable, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    """Stands in for both `_sample` and `_beam_search`."""
    call = call_on(model)
    if call is None:
        return stock(model, *args, **kwargs)
    if call.settings.level:
        for name in ("tokenizer", ASSISTANT, "assistant_tokenizer"):  # or they would be handed on to the model
            kwargs.pop(name, None)
    job = None if call.against_loop else _job_of(call, stock, args, kwargs)
    if call.mode.handover is not None:
        call.exits.enter_context(patches.pinned())
        return hand_over(call, job)
    return stock(model, *args, **kwargs) if job is None else Scheduler(model).run(job)


def _job_of(call: Call, stock: Callable, args: tuple, kwargs: dict[str, Any]) -> Job | None:
    """The call's job, or None if the arguments of stock's loop leave the call to that after all."""
    rest = _by_name(stock, args, kwargs)
    input_ids, processors, criteria, config = (rest.pop(name) for name in _positional_names(stock)[:4])
    if reason := why_not_our_loop_late(input_ids, rest.get("synced_gpus", False)):
        conflicts.refuse_conflicts(call.model, call, config, call.settings, reason)
        _leave_to_stock(call, reason)
        return None
    call.has_job = True
    return make_job(call, input_ids, processors, criteria, config, rest)


def merge_lists(stock: Callable, model: PreTrainedModel, default_list: list, custom_list: list) -> list:
    return stock(model, with_own_in_place(default_list, custom_list), custom_list)
