"""Each function gives the reason against a path, or None if it is open."""

import functools
import inspect
import sys
from typing import Any

import torch
from transformers import (
    Cache,
    DynamicCache,
    EncoderDecoderCache,
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_fastgen.cache.layers import POOLED_KINDS
from hf_fastgen.options.settings import Settings
from hf_fastgen.planning import tested
from hf_fastgen.planning.call import HOOK_MARK, Call
from hf_fastgen.planning.coupling import coupling_of
from hf_fastgen.planning.known_code import foreign_code, modules_of
from hf_fastgen.utils import compat
from hf_fastgen.utils.rows import tensors_in

_LOOP_METHODS = (
    *("_sample", "_beam_search", "_has_unfinished_sequences", "_get_logits_processor", "_get_stopping_criteria"),
    *("_get_top_k_continuations", "_get_running_beams_for_next_iteration", "_update_finished_beams"),
)
# Inputs that hold a value for each row, and nothing about other rows.
_ROW_INPUTS = {"attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids", "inputs_embeds"}
_SEQ2SEQ_ROW_INPUTS = {"attention_mask", "inputs_embeds", "decoder_attention_mask", "encoder_outputs"}
_SEQ2SEQ_ROW_INPUTS |= {"labels"}  # `Seq2SeqTrainer` passes them, and `generate` keeps them from the model
# Inputs that only the first pass reads, to put embeddings in place of the prompt's placeholders.
MEDIA = {"mm_encoder_outputs", "pixel_values", "pixel_values_videos", "pixel_attention_mask", "pixel_mask"}
MEDIA |= {"image_sizes", "image_sizes_videos", "image_grid_thw", "video_grid_thw", "image_position_ids"}
MEDIA |= {"input_features", "input_features_mask", "feature_attention_mask"}
_PLACEHOLDERS = "image_token_id", "image_token_index", "audio_token_id", "audio_token_index"
_RANDOM_IN_TRAINING = "drop", "jitter", "noise", "stochastic"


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


def model_fallback(model: PreTrainedModel, config: GenerationConfig, call: Call | None = None) -> str | None:
    """Against running the model on other rows or tokens than stock does."""
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are requested"
    modules = call.modules if call else modules_of(model)
    if reason := next(filter(None, (_module_fallback(module) for _, module in modules)), None):
        return reason
    if reason := call.foreign_code if call else foreign_code(modules):
        return reason
    if "prepare_inputs_for_generation" in vars(model):
        return "the model's inputs are rewritten, as in prompt tuning"
    keeps_state = getattr(model, "_is_stateful", False) or hasattr(model.base_model, "rope_deltas")
    if hasattr(model.base_model, "_setup_cache") or (keeps_state and tested.ROWS not in tested.traits_of(model)):
        return "the model keeps a state for each row"
    if any("capacity" in name and value for name, value in vars(model.config.get_text_config(decoder=True)).items()):
        return "experts have a capacity, so rows influence each other"
    return None


def _module_fallback(module: torch.nn.Module) -> str | None:
    state = vars(module)
    if module.training and _is_random(module):
        return "the model is in training mode, with dropout, noise or batch statistics"
    if module.training and state.get("gradient_checkpointing"):
        return "the model is in training mode with gradient checkpointing, which turns its cache off"
    if (
        state.get("_compiled_call_impl")
        or "_orig_mod" in module._modules
        or hasattr(state.get("forward"), "_torchdynamo_orig_callable")
    ):
        return "the model is compiled, and each new shape would compile it again"
    return coupling_of(module)


@functools.cache
def _names_used_in(file: str) -> set[object]:
    """By its functions and its modules' methods, constructors aside."""
    values = list(vars(sys.modules[file]).values())
    for kind in [value for value in values if isinstance(value, type) and issubclass(value, torch.nn.Module)]:
        values += [value for base in kind.__mro__ for name, value in vars(base).items() if name != "__init__"]
    functions = [inspect.unwrap(value) for value in values if inspect.isfunction(value)]
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}


def _is_random(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.nn.modules.batchnorm._BatchNorm | torch.nn.RReLU):
        return True
    # Some modules read their rate from the config. Others made a `Dropout` of it, which a trainer may have set to 0.
    config = getattr(vars(module).get("config"), "__dict__", {})
    is_read = _names_used_in(type(module).__module__).__contains__
    rates = {**{name: config[name] for name in filter(is_read, config)}, **vars(module)}
    return any(
        type(rate) in (float, int, bool) and rate and (name == "p" or any(sign in name for sign in _RANDOM_IN_TRAINING))
        for name, rate in rates.items()
    ) or bool(config.get("apply_spec_augment"))


def media_in(model: PreTrainedModel, model_kwargs: dict[str, Any]) -> set[str]:
    """The names of a call's images, video and audio."""
    given = {name for name in MEDIA & model_kwargs.keys() if not is_empty(model_kwargs[name])}
    takes_media = any(getattr(model.config, name, None) is not None for name in _PLACEHOLDERS) if given else False
    return given if takes_media and not model.config.is_encoder_decoder else set()


def is_empty(value: Any) -> bool:
    return value is None or (type(value) is dict and all(entry is None for entry in value.values()))


def inputs_fallback(model: PreTrainedModel, model_kwargs: dict[str, Any], rows: int) -> str | None:
    known = _SEQ2SEQ_ROW_INPUTS if model.config.is_encoder_decoder else _ROW_INPUTS
    media = media_in(model, model_kwargs)
    for name, value in model_kwargs.items():
        is_flag = isinstance(value, bool | int | float | str) or is_empty(value)
        if not (is_flag or name in (*known, *compat.CACHE_NAMES) or (name in media and model_kwargs.get("use_cache"))):
            return f"the call has the input `{name}`"
    encoded = model_kwargs.get("encoder_outputs", {})
    if not isinstance(encoded, dict) or set(encoded) - {"last_hidden_state"}:
        return "the encoder gives more than its last hidden state"
    for name, tensor in tensors_in(model_kwargs).items():
        dimensions = {"inputs_embeds": (3,), "last_hidden_state": (3,), "position_ids": (2, 3)}.get(name, (2,))
        if name not in media and (len(tensor) != rows or tensor.dim() not in dimensions):
            return f"`{name}` has the shape {list(tensor.shape)}"
    return None


def caches_in(cache: Any) -> list[Cache]:
    """For self-attention, then for cross-attention."""
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [] if cache is None else [cache]


def unusual_layers(cache: Any) -> list[Any]:
    """Those that hold more than keys and values."""
    layers = (layer for part in caches_in(cache) for layer in getattr(part, "layers", ()))
    return [layer for layer in layers if type(layer) not in POOLED_KINDS and type(layer).__name__ != "DummyLayer"]


def rows_fallback(call: Call, config: GenerationConfig, model_kwargs: dict[str, Any], rows: int) -> str | None:
    """Against dropping finished rows, and against computing equal prompts once. It closes all further paths too."""
    model, cache = call.model, model_kwargs.get(compat.CACHE)
    if call.has_custom_cache:
        return "the caller supplied the cache"
    if cache is None and config.use_cache or hasattr(model, "_reorder_cache"):
        return "the model has its own kind of cache"
    has_own_inputs = type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation
    if cache is None and has_own_inputs and (reason := untested(model, tested.ROWS, "heed `use_cache`")):
        return reason
    for part in caches_in(cache):
        if type(part) is not DynamicCache or part.offloading:
            return f"the cache is {'offloaded' if type(part) is DynamicCache else f'a {type(part).__name__}'}"
    if (others := unusual_layers(cache)) and tested.ROWS not in tested.traits_of(model):
        return f"the cache has a {type(others[0]).__name__}"
    return model_fallback(model, config, call) or inputs_fallback(model, model_kwargs, rows)


def untested(model: PreTrainedModel, trait: str, what: str) -> str | None:
    return None if trait in tested.traits_of(model) else f"{type(model).__name__} is not known to {what}"


def pool_fallback(model: PreTrainedModel, cache: Any) -> str | None:
    """Against keeping keys and values in a `SharedCache`."""
    if cache is None:
        return "`use_cache` is False"
    for layer in unusual_layers(cache):
        if type(layer).__name__ != "LinearAttentionLayer":
            return f"the cache has a {type(layer).__name__}"
    return untested(model, tested.POOLED, "work on another layout of its cache")


def can_attend_pools(model: PreTrainedModel) -> bool:
    """Whether rows may attend over a whole pool under our mask. If not, each layer copies their entries out of it."""
    kernel = ALL_ATTENTION_FUNCTIONS["sdpa"]
    is_stock_sdpa = hasattr(kernel, HOOK_MARK) and inspect.unwrap(kernel) is inspect.unwrap(sdpa_attention_forward)
    # T5's decoder has a config of its own.
    config = model.get_decoder().config if model.config.is_encoder_decoder else model.config.get_text_config()
    return is_stock_sdpa and config._attn_implementation == "sdpa" and tested.POOL_ATTENTION in tested.traits_of(model)


def direct_fallback(call: Call, model_kwargs: dict[str, Any], device: torch.device) -> str | None:
    """Against passes that stock does not make: of other columns, or of several tokens after the first."""
    model = call.model
    names = ["token_type_ids", "mm_token_type_ids", "decoder_attention_mask", *media_in(model, model_kwargs)]
    for name in names + ["position_ids"] * (call.arguments.get("position_ids") is not None):
        if model_kwargs.get(name) is not None:
            return f"the call has the input `{name}`"
    if model.device.type != "meta" and model.device != device:
        return "the inputs are not on the model's device"
    return _bidirectional(model) or untested(model, tested.DIRECT, "take several tokens after a cache")


def _bidirectional(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config(decoder=True)
    flags = vars(config)
    # Encoders that also serve as decoders, such as BERT, are causal only with `is_decoder`.
    is_encoder = (
        flags.get("is_decoder") is False
        and hasattr(model.base_model, "encoder")
        and not model.config.is_encoder_decoder
    )
    if is_encoder or flags.get("is_causal") is False or flags.get("use_bidirectional_attention") in (True, "all"):
        return "the model's attention is not causal"
    return None


def padding_fallback(model: PreTrainedModel) -> str | None:
    """Against leaving padding out."""
    if getattr(model, "_is_stateful", False) or "conv_L_cache" in vars(model.config):
        layers = (module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear))
        if any(layer.bias is not None for layer in layers):
            return "biases let padding reach the model's recurrent state"
    return untested(model, tested.UNPADDED, "ignore its padding")
