"""Which paths a call takes, and why. Each `*_obstacle` gives the reason against a path, or None if it is open."""

import inspect
from typing import Any

import torch
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
    StopStringCriteria,
)
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_fastgen.planning.call import Call
from hf_fastgen.planning.coupling import coupling_of
from hf_fastgen.planning.known_code import foreign_code, modules_of
from hf_fastgen.processors.rows import is_ours
from hf_fastgen.utils import compat
from hf_fastgen.utils.options import OPTIONS, PerRow, Settings
from hf_fastgen.utils.rows import tensors_in
from hf_fastgen.utils.warning import warn

LOOP, DROPPING, PROMPT_ONCE = "decoding loop", "finished rows leave the batch", "each prompt computed once"
SHARING, NARROWING, PREFIXES = "shared cache", "sampling on the top-k alone", "padded decoder prefixes"
HOOK_MARK = "_is_hf_fastgen_hook"

# Their attention hands the cache's tensors straight to `sdpa`, under no mask but padding and a window. All are tested.
SHARING_MODEL_TYPES = {
    *("bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5", "whisper"),
    *("gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2", "opt"),
    *("phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
}
_LOOP_METHODS = (
    *("_sample", "_beam_search", "_has_unfinished_sequences", "_get_logits_processor", "_get_stopping_criteria"),
    *("_get_top_k_continuations", "_get_running_beams_for_next_iteration", "_update_finished_beams"),
)
_STATE_SIGNS = "rope_deltas", "_setup_cache"  # on models that keep a state without saying so
# Inputs that hold a value for each row, and nothing about other rows.
_ROW_INPUTS = {"attention_mask", "position_ids", "token_type_ids", "inputs_embeds"}
_SEQ2SEQ_ROW_INPUTS = {"attention_mask", "inputs_embeds", "decoder_attention_mask", "encoder_outputs"}


def note_classes(call: Call | None, items: list, own: list | None, settings: Settings) -> None:
    if call is None or not call.mode.is_dry_run:
        return
    for item in items:
        reason: Any = None
        if not is_ours(item):
            if any(item is other for other in own or ()):
                reason = "passed by the caller, so it runs as it is"
            else:
                reason = "there is no faster version" if settings.level else "`fastgen` is False"
        call.paths[type(item).__name__] = reason


def loop_fallback(
    model: PreTrainedModel, call: Call | None, config: GenerationConfig, settings: Settings
) -> str | None:
    kind = type(model)
    if settings.level is not True:
        return f"`fastgen` is {settings.level!r}"
    if call is None:
        return f"the `generate` of {kind.__name__} is its own, or was looked up before the hooks were attached"
    if call.arguments.get("custom_generate") is not None:
        return "`custom_generate` replaces the loop"
    mode = config.get_generation_mode(call.arguments.get("assistant_model")).value
    if config.is_assistant or mode not in ("greedy_search", "sample", "beam_search", "beam_sample"):
        return f"the call uses {'assisted generation' if config.is_assistant else mode.replace('_', ' ')}"
    for name in _LOOP_METHODS:
        if getattr(kind, name) is not getattr(GenerationMixin, name):
            return f"{kind.__name__} overrides `{name}`"
    if not hasattr(kind._beam_search if config.num_beams > 1 else kind._sample, HOOK_MARK):
        return "another library has replaced the loop"
    if config.prefill_chunk_size is not None:
        return "`prefill_chunk_size` is set"
    if config.num_beams > 1 and config.low_memory:
        return "`low_memory` is set"
    if config.num_beams > 1 and any(
        isinstance(item, EosTokenCriteria) for item in call.arguments.get("stopping_criteria") or ()
    ):
        return "the caller passed an EOS criterion"
    return None


def late_loop_fallback(input_ids: torch.Tensor, synced_gpus: bool) -> str | None:
    """What is known only once `generate` calls the loop."""
    if synced_gpus:
        return "`synced_gpus` keeps all processes in step"
    if input_ids.dim() != 2 or not len(input_ids):
        return f"`input_ids` has the shape {list(input_ids.shape)}"
    return None


def refuse_conflicts(
    model: PreTrainedModel, call: Call | None, config: GenerationConfig, settings: Settings, fallback_reason: str | None
) -> None:
    """A new option is never ignored. `fallback_reason` is the one against our loops."""
    needs = {name: OPTIONS[name].needs for name in settings.options}
    if call is not None and call.mode.listener is not None:
        needs["stream"] = "sampling"
    for name, need in needs.items():
        conflict = None
        if fallback_reason and (need != "processors" or not settings.level or call is None):
            conflict = f"hf_fastgen does not run this call's loop: {fallback_reason}"
        elif need == "sampling" and config.num_beams > 1:
            conflict = f"it does not work with beam search, and `num_beams` is {config.num_beams}"
        elif need == "beams" and config.num_beams == 1:
            conflict = "it applies to beam search, and `num_beams` is 1"
        elif name == "output_logprobs" and not (
            config.return_dict_in_generate or (call and (call.mode.prompts or call.mode.listener))
        ):
            conflict = "`return_dict_in_generate` is not True, so there is no output to hold them"
        elif name in ("per_row", "output_logprobs") and model.config.model_type == "whisper":
            conflict = "Whisper's own `generate` regroups the rows and rebuilds the output"
        if conflict:
            raise ValueError(f"Cannot use `{name}`: {conflict}.")


def warn_if_unused(config: GenerationConfig, options: dict[str, Any], per_row: PerRow, criteria: list) -> None:
    """An option that only modifies another has no effect alone."""

    def is_on(name: str, off: Any) -> bool:
        value = getattr(config, name, None)
        return any(one not in (None, off) for one in per_row.values(name, value) or [value])

    repeats = is_on("repetition_penalty", 1) or is_on("no_repeat_ngram_size", 0)
    needs = {
        "bad_words_match": ("bad_words" in options, "`bad_words`"),
        "bad_words_ignore_case": ("bad_words" in options, "`bad_words`"),
        "repetition_scope": (repeats, "`repetition_penalty` or `no_repeat_ngram_size`"),
        "repetition_window": (repeats, "`repetition_penalty` or `no_repeat_ngram_size`"),
        "stop_scope": (any(isinstance(item, StopStringCriteria) for item in criteria), "`stop_strings`"),
        "seed": (is_on("do_sample", False), "`do_sample=True`"),
        "brevity_penalty": (is_on("length_penalty", 0), "a `length_penalty` other than 0"),
    }
    for name, (is_met, needed) in needs.items():
        if name in options and not is_met:
            warn(f"`{name}` has no effect without {needed}.")
    greedy = [
        row for row in per_row.rows if not (config.do_sample if row.get("do_sample") is None else row["do_sample"])
    ]
    for name in ("temperature", "top_k", "top_p", "min_p", "seed"):
        if any(row.get(name) is not None for row in greedy):
            warn(f"`{name}` in `per_row` has no effect on a row without `do_sample=True`.")


def model_fallback(model: PreTrainedModel, config: GenerationConfig) -> str | None:
    """Against running the model on other rows than stock does."""
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are requested"
    modules = modules_of(model)
    if reason := next(filter(None, (_module_fallback(module) for _, module in modules)), None) or foreign_code(modules):
        return reason
    if "prepare_inputs_for_generation" in vars(model):
        return "the model's inputs are rewritten, as in prompt tuning"
    text_config = model.config.get_text_config(decoder=True)
    if getattr(model, "_is_stateful", False) or any(hasattr(model.base_model, name) for name in _STATE_SIGNS):
        return "the model keeps a state for each row"
    if any("capacity" in name and value for name, value in vars(text_config).items()):
        return "experts have a capacity, so rows influence each other"
    return None


def _module_fallback(module: torch.nn.Module) -> str | None:
    state = vars(module)
    if module.training and (hasattr(module, "config") or state.get("p")):  # PEFT's layers are made in that mode
        return "the model is in training mode"
    if (
        state.get("_compiled_call_impl")
        or "_orig_mod" in module._modules
        or hasattr(state.get("forward"), "_torchdynamo_orig_callable")
    ):
        return "the model is compiled, and each new shape would compile it again"
    return coupling_of(module)


def inputs_fallback(model: PreTrainedModel, model_kwargs: dict[str, Any], rows: int) -> str | None:
    known = _SEQ2SEQ_ROW_INPUTS if model.config.is_encoder_decoder else _ROW_INPUTS
    for name, value in model_kwargs.items():
        if name not in (*known, *compat.CACHE_NAMES) and not isinstance(value, bool | int | float | str | None):
            return f"the call has the input `{name}`"
    encoded = model_kwargs.get("encoder_outputs", {})
    if not isinstance(encoded, dict) or set(encoded) - {"last_hidden_state"}:
        return "the encoder gives more than its last hidden state"
    for name, tensor in tensors_in(model_kwargs).items():
        if len(tensor) != rows or tensor.dim() != (3 if name in ("inputs_embeds", "last_hidden_state") else 2):
            return f"`{name}` has the shape {list(tensor.shape)}"
    return None


def _dynamic_caches(cache: Any) -> list[Any]:
    return [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]


def rows_fallback(call: Call, config: GenerationConfig, model_kwargs: dict[str, Any], rows: int) -> str | None:
    """Against dropping finished rows, and against computing equal prompts once."""
    model, cache = call.model, model_kwargs.get(compat.CACHE)
    if any(call.arguments.get(name) is not None for name in compat.CACHE_NAMES):
        return "the caller supplied the cache"
    if cache is None and config.use_cache or hasattr(model, "_reorder_cache"):
        return "the model has its own kind of cache"
    for part in _dynamic_caches(cache) if cache is not None else ():
        if type(part) is not DynamicCache or part.offloading:
            return f"the cache is {'offloaded' if type(part) is DynamicCache else f'a {type(part).__name__}'}"
        if others := {type(layer) for layer in part.layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
            return f"the cache has a {others.pop().__name__}"
    return model_fallback(model, config) or inputs_fallback(model, model_kwargs, rows)


def sharing_fallback(model: PreTrainedModel, model_kwargs: dict[str, Any], max_length: int) -> str | None:
    """Against keeping one copy of a prompt's keys and values, given that rows may be selected."""
    config = model.config
    if model_kwargs.get(compat.CACHE) is None:
        return "`use_cache` is False"
    if config.model_type not in SHARING_MODEL_TYPES:
        return f"the model type {config.model_type} is not among the tested ones"
    kernel = ALL_ATTENTION_FUNCTIONS["sdpa"]
    is_stock_sdpa = hasattr(kernel, HOOK_MARK) and inspect.unwrap(kernel) is inspect.unwrap(sdpa_attention_forward)
    if not hasattr(inspect.getmodule(type(model).forward), "ALL_ATTENTION_FUNCTIONS"):
        return "this version of transformers does not let the model's attention be replaced"
    decoder = model.get_decoder() if config.is_encoder_decoder else model  # T5's has a config of its own
    if decoder.config._attn_implementation != "sdpa" or not is_stock_sdpa:
        return f"the attention kernel is {decoder.config._attn_implementation!r}, and not transformers' own 'sdpa'"
    if not config.is_encoder_decoder and model_kwargs.get("inputs_embeds") is not None:
        max_length += model_kwargs["inputs_embeds"].shape[1]
    if (window := getattr(config, "sliding_window", None)) and window < max_length:
        return f"the text may outgrow the sliding window of {window} tokens"
    return None


def may_overrun(call: Call, config: GenerationConfig) -> bool:
    """A step past the end would show in a cache that the caller gets, and to the caller's own code."""
    lists = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"
    has_cache = any(call.arguments.get(name) is not None for name in compat.CACHE_NAMES)
    is_watched = any(map(call.arguments.get, lists)) or foreign_code(modules_of(call.model))
    return not (config.return_dict_in_generate or has_cache or is_watched)
