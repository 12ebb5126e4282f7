"""Prepares a call's config: takes out our keywords, and spares long word lists their deep copies."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from hf_fastgen.engine.beam.modes import MODE, BeamMode
from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.options.settings import CURRENT_FORMAT, FORMAT, LEVEL, Settings, Shared, entries_of, unshared
from hf_fastgen.planning import plan
from hf_fastgen.planning.call import Call, call_on, installed
from hf_fastgen.planning.model import tested
from hf_fastgen.planning.reasons import precision
from hf_fastgen.planning.reasons.loop import SYNCED, why_not_our_loop
from hf_fastgen.planning.reasons.model import why_not_change_inputs
from hf_fastgen.runtime.kernels import matmul, onednn, vendor
from hf_fastgen.runtime.kernels.library import why_missing
from hf_fastgen.utils.reason import Reason

_STOCK_LISTS = ("bad_words_ids", "sequence_bias", "stop_strings")
_OUR_LISTS = [name for name, option in OPTIONS.items() if option.is_list]
_LONG = 64


def requested(
    model: PreTrainedModel, config: GenerationConfig, keywords: dict[str, Any]
) -> tuple[Settings | None, list[dict[str, Any]]]:
    """A call's settings, and their sources from weakest to strongest. The last one is our keywords."""
    ours = {
        name: keywords[name]
        for name in (LEVEL, *OPTIONS)
        if name in keywords and name not in inspect.signature(model.forward).parameters
    }
    sources = [entries_of(getattr(model, "generation_config", None)), entries_of(config), ours]
    return Settings.resolve(installed().level, *sources), sources


def stock_setting(model: PreTrainedModel, arguments: Mapping[str, Any], name: str) -> Any:
    """One of transformers' own settings, as the arguments of a call or the model's config give it."""
    configs = arguments.get("generation_config"), getattr(model, "generation_config", None)
    values = arguments.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def needs_tokenizer(model: PreTrainedModel, arguments: dict[str, Any]) -> bool:
    settings, _ = requested(model, arguments.get("generation_config"), arguments)
    if settings is None or not settings.level:
        return False
    works_on_text = any(OPTIONS[name].needs_tokenizer for name in settings.options)
    has_stops = stock_setting(model, arguments, "stop_strings") is not None
    return works_on_text or has_stops or settings.options.get("beam_merge") == "text"


def prepare_config(
    stock: Callable, model: PreTrainedModel, generation_config: GenerationConfig, *args: Any, **kwargs: Any
) -> tuple[Any, dict]:
    """The result is a marked config that holds the call's settings, so it may be prepared again, as Whisper's is."""
    settings, sources = requested(model, generation_config, kwargs)
    if settings is None:
        kwargs.pop(LEVEL, None)
        return stock(model, generation_config, *args, **kwargs)

    kwargs = {name: value for name, value in kwargs.items() if name not in sources[-1]}
    model_config = _lightened(model.generation_config)
    if any(sources) and not sources[0] and OPTIONS.keys() & vars(model_config).keys():
        model_config = copy.copy(model_config)  # a checkpoint's stray entries must not reach a config that checks them
        for name in OPTIONS:
            vars(model_config).pop(name, None)
        model_config._from_model_config = False
    view = model if model_config is model.generation_config else _WithConfig(model, model_config)
    prepared, model_kwargs = stock(view, _lightened(generation_config), *args, **kwargs)
    if (call := call_on(model)) is not None:
        call.given_max_length = prepared.max_length
    for name in _STOCK_LISTS:
        setattr(prepared, name, unshared(getattr(prepared, name)))
    ranks_choices = "choices" in settings.options and (prepared.num_beams or 1) > 1
    if ranks_choices and not _sets_length_penalty(model, generation_config, kwargs):
        prepared.length_penalty = 0.0

    # The level of `install` is not written: a pipeline may keep this config for longer than that lasts.
    if any(sources):
        for name in (LEVEL, *OPTIONS):
            vars(prepared).pop(name, None)
        setattr(prepared, FORMAT, CURRENT_FORMAT)
        if any(source.get(LEVEL) is not None for source in sources):
            setattr(prepared, LEVEL, settings.level)
        for name in OPTIONS:
            if any(name in source for source in sources):
                value = settings.options.get(name)
                setattr(prepared, name, value if isinstance(value, int | float | str) else Shared(value))
    # Only within a call: a pipeline keeps a prepared config, which has to go on saying what was asked for.
    if call is not None and settings.level is True and not prepared.is_assistant:
        _take_beam_mode(call, prepared, settings)
    return prepared, model_kwargs


def choose_rounding(call: Call, config: GenerationConfig, why_keep_bits: str | None) -> None:
    """Sets how the rest of the call may round, its encoder included, and so what `fast_matmul` may do."""
    if not call.settings.level:
        return
    call.allows_rounding = why_keep_bits is None
    if call.facts.half_precision:
        call.paths[plan.ROUNDING] = None if why_keep_bits is None else Reason(why_keep_bits, is_moot=True)
    closed, keeps_bits = precision.why_not_matmul(call), precision.keeps_bits(call, config)
    # A layer on which our product has other bits keeps torch's, and the others are still served.
    call.paths[plan.MATMUL] = closed or (matmul.other_bits(call.facts.modules) if keeps_bits else None)
    call.require(plan.MATMUL, call.paths[plan.MATMUL])
    if keeps_bits and call.paths[plan.MATMUL] and precision.may_ask_vendor(call, closed):
        call.paths[plan.STACKING] = vendor.why_not_stack(call.facts.modules)
    call.products = None if closed else matmul.Products(keeps_bits, onednn.rule())
    matmul.choose(call.products)
    if not closed:
        call.exits.enter_context(matmul.patched_layers())
        if missing := why_missing():  # oneDNN serves in its place
            call.paths["our own product"] = missing
        else:
            call.paths[plan.ATTENTION] = precision.why_not_attend(call, keeps_bits)


def keep_bits_for_stocks_loop(call: Call, config: GenerationConfig) -> None:
    """It draws stock's very tokens, so other rounding would show."""
    if call.samples_freely and (why_not_our_loop(call.model, call, config, call.settings) or why_synced(call)):
        choose_rounding(call, config, "stock's loop draws stock's tokens")


def take_prompt_lookup(call: Call, config: GenerationConfig) -> None:
    """Our drafts stand in for stock's prompt lookup, on a model that can take them."""
    if not config.prompt_lookup_num_tokens or call.speed_option(plan.DRAFTS) is False or config.num_beams > 1:
        return
    plain = copy.copy(config)
    plain.prompt_lookup_num_tokens = None
    can_draft = tested.DIRECT in call.facts.traits and not getattr(call.model, "_is_stateful", False)
    has_custom_cache = call.has_custom_cache or config.cache_implementation not in (None, "dynamic")
    reason = why_not_our_loop(call.model, call, plain, call.settings)
    if can_draft and not (has_custom_cache or reason or why_not_change_inputs(call.model, config, call)):
        call.lookup_tokens, config.prompt_lookup_num_tokens = config.prompt_lookup_num_tokens, None


def _take_beam_mode(call: Call, config: GenerationConfig, settings: Settings) -> None:
    """transformers sends beam groups and forced words to remote code. To it, make them a plain beam search."""
    is_custom = call.arguments.get("custom_generate") is not None
    if is_custom or (mode := BeamMode.of(config, settings.options, call.arguments)) is None:
        return
    plain = copy.copy(config)
    plain.num_beam_groups, plain.diversity_penalty, plain.force_words_ids = 1, 0.0, None
    reason = why_not_our_loop(call.model, call, plain, settings) or why_synced(call)
    if reason is None:
        vars(config).update(vars(plain), **{MODE: Shared(mode)})
        call.paths[mode.name] = None
    elif not call.arguments.get("trust_remote_code"):  # with it, stock can serve the call
        raise ValueError(f"Cannot use `{mode.option}`: hf_fastgen does not run this call's loop: {reason}.")


def why_synced(call: Call) -> Reason | None:
    """Foresees the `synced_gpus` that `generate` will give its loop, which would then run plain beams."""
    if (is_synced := call.arguments.get("synced_gpus")) is None:
        is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_sharded = is_shared and (is_deepspeed_zero3_enabled() or is_fsdp_managed_module(call.model))
        is_synced = is_sharded and torch.distributed.get_world_size() > 1
    return SYNCED if is_synced else None


def _sets_length_penalty(model: PreTrainedModel, config: GenerationConfig, keywords: dict[str, Any]) -> bool:
    """A checkpoint's own does not count, even in a pipeline's copy of its config, unless it came with the choices."""
    unset = (None, GenerationConfig().length_penalty)
    passed, models = getattr(config, "length_penalty", None), model.generation_config.length_penalty
    return (
        keywords.get("length_penalty") is not None
        or (passed not in unset and (passed != models or "choices" in entries_of(config)))
        or (models not in unset and "choices" in entries_of(model.generation_config))
    )


def _lightened(config: GenerationConfig) -> Any:
    """`config`, or a shallow copy of it whose long word lists are not copied any further."""
    long_lists = {
        name: Shared(value)
        for name in (*_STOCK_LISTS, *_OUR_LISTS)
        if (isinstance(value := getattr(config, name, None), list | dict) and len(value) > _LONG)
        or (name == "stop_strings" and hasattr(value, "ndim"))  # transformers 4 compares it with `==`
    }
    if not long_lists:
        return config
    light = copy.copy(config)
    vars(light).update(long_lists, _from_model_config=False)
    return light


class _WithConfig:
    """A model as it would be with another generation config. Other threads may be using the real one."""

    def __init__(self, model: PreTrainedModel, generation_config: GenerationConfig) -> None:
        self._model, self.generation_config = model, generation_config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
