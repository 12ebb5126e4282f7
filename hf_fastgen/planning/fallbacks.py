"""Each function gives the reason against a path, or None if it is open."""

import functools
import inspect
import sys
from typing import Any

import torch
from transformers import (
    DynamicCache,
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_fastgen.cache.kv_cache import caches_in
from hf_fastgen.cache.layers import POOLED_KINDS
from hf_fastgen.options.settings import Settings
from hf_fastgen.planning import tested
from hf_fastgen.planning.call import ASSISTANT, HOOK_MARK, Call
from hf_fastgen.planning.coupling import coupling_of
from hf_fastgen.planning.known_code import foreign_code, modules_of
from hf_fastgen.utils import compat
from hf_fastgen.utils.reason import USE_STOCK_CODE, Reason
from hf_fastgen.utils.rows import is_empty, tensors_in

# The method that runs each mode of generation that we serve.
LOOPS = {"greedy_search": "_sample", "sample": "_sample", "beam_search": "_beam_search", "beam_sample": "_beam_search"}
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
SYNCED = Reason("`synced_gpus` keeps all processes in step")


def level_fallback(settings: Settings) -> Reason:
    return Reason(f"`fastgen` is {settings.level!r}", "Remove `fastgen=` from the call, its config or `install()`.")


def loop_fallback(
    model: PreTrainedModel, call: Call | None, config: GenerationConfig, settings: Settings
) -> Reason | None:
    kind = type(model)
    if settings.level is not True:
        return level_fallback(settings)
    if call is None:
        return Reason(
            f"the `generate` of {kind.__name__} is its own, or was looked up before the hooks were attached",
            "Call transformers' `model.generate` itself, not an override or a copy of it that was taken earlier.",
        )
    if call.arguments.get("custom_generate") is not None:
        return Reason(
            "`custom_generate` replaces the loop",
            "Leave out `custom_generate`. Beam groups and forced words are built in.",
        )
    mode = config.get_generation_mode(call.arguments.get(ASSISTANT)).value
    if mode == "assisted_generation" and (reason := call.paths.get(ASSISTANT)):
        return reason
    if config.is_assistant or mode == "assisted_generation":
        return Reason(
            "the call uses assisted generation", "Leave out the assistant. Drafts from the text so far need none."
        )
    if mode not in LOOPS:
        return Reason(f"the call uses {mode.replace('_', ' ')}")
    for name in _LOOP_METHODS:
        if getattr(kind, name) is not getattr(GenerationMixin, name):
            return Reason(f"{kind.__name__} overrides `{name}`", USE_STOCK_CODE)
    if not hasattr(kind._beam_search if config.num_beams > 1 else kind._sample, HOOK_MARK):
        return Reason("another library has replaced the loop", USE_STOCK_CODE)
    if config.prefill_chunk_size is not None:
        return Reason("`prefill_chunk_size` is set", "Leave out `prefill_chunk_size`, unless you need it.")
    if config.num_beams > 1 and config.low_memory:
        return Reason("`low_memory` is set", "Leave out `low_memory`, unless you need it.")
    criteria = call.arguments.get("stopping_criteria") or ()
    if config.num_beams > 1 and any(isinstance(item, EosTokenCriteria) for item in criteria):
        return Reason("the caller passed an EOS criterion", "Pass `eos_token_id=` in its place.")
    return None


def late_loop_fallback(input_ids: torch.Tensor, synced_gpus: bool) -> Reason | None:
    """What is known only once `generate` calls the loop."""
    if synced_gpus:
        return SYNCED
    if input_ids.dim() != 2 or not len(input_ids):
        return Reason(f"`input_ids` has the shape {list(input_ids.shape)}")
    return None


def model_fallback(model: PreTrainedModel, config: GenerationConfig, call: Call | None = None) -> Reason | None:
    """Against running the model on other rows or tokens than stock does."""
    if config.output_attentions or config.output_hidden_states:
        return Reason(
            "attentions or hidden states are requested", "Leave out `output_attentions` and `output_hidden_states`."
        )
    modules = call.facts.named_modules if call else modules_of(model)
    if reason := next(filter(None, (_module_fallback(module) for _, module in modules)), None):
        return reason
    if reason := call.foreign_code if call else foreign_code(modules):
        return reason
    if "prepare_inputs_for_generation" in vars(model):
        return Reason(
            "the model's inputs are rewritten, as in prompt tuning",
            "Use an adapter that leaves the inputs alone, such as LoRA.",
        )
    keeps_state = getattr(model, "_is_stateful", False) or hasattr(model.base_model, "rope_deltas")
    if hasattr(model.base_model, "_setup_cache") or (keeps_state and tested.ROWS not in tested.traits_of(model)):
        return Reason("the model keeps a state for each row")
    if any("capacity" in name and value for name, value in vars(model.config.get_text_config(decoder=True)).items()):
        return Reason("experts have a capacity, so rows influence each other")
    return None


def _module_fallback(module: torch.nn.Module) -> Reason | None:
    state = vars(module)
    if module.training and _is_random(module):
        return Reason(
            "the model is in training mode, with dropout, noise or batch statistics",
            "Call `model.eval()` before generating.",
        )
    if module.training and state.get("gradient_checkpointing"):
        return Reason(
            "the model is in training mode with gradient checkpointing, which turns its cache off",
            "Call `model.eval()`, or turn gradient checkpointing off, while generating.",
        )
    if (
        state.get("_compiled_call_impl")
        or "_orig_mod" in module._modules
        or hasattr(state.get("forward"), "_torchdynamo_orig_callable")
    ):
        return Reason(
            "the model is compiled, and each new shape would compile it again",
            "Generate with the model that is not compiled, or keep it if its shapes seldom change.",
        )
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
    names = [name for name, rate in rates.items() if type(rate) in (float, int, bool) and rate]
    has_rate = "p" in names or any(sign in name for name in names for sign in _RANDOM_IN_TRAINING)
    return has_rate or bool(config.get("apply_spec_augment"))


def media_in(model: PreTrainedModel, model_kwargs: dict[str, Any]) -> set[str]:
    """The names of a call's images, video and audio."""
    given = {name for name in MEDIA & model_kwargs.keys() if not is_empty(model_kwargs[name])}
    if not given or model.config.is_encoder_decoder:
        return set()
    return given if any(getattr(model.config, name, None) is not None for name in _PLACEHOLDERS) else set()


def inputs_fallback(model: PreTrainedModel, model_kwargs: dict[str, Any], rows: int) -> Reason | None:
    known = _SEQ2SEQ_ROW_INPUTS if model.config.is_encoder_decoder else _ROW_INPUTS
    media = media_in(model, model_kwargs)
    for name, value in model_kwargs.items():
        is_flag = isinstance(value, bool | int | float | str) or is_empty(value)
        is_read_once = name in media and model_kwargs.get("use_cache")
        if not (is_flag or is_read_once or name in known or name in compat.CACHE_NAMES):
            return Reason(f"the call has the input `{name}`")
    encoded = model_kwargs.get("encoder_outputs", {})
    if not isinstance(encoded, dict) or set(encoded) - {"last_hidden_state"}:
        return Reason("the encoder gives more than its last hidden state")
    for name, tensor in tensors_in(model_kwargs).items():
        dimensions = {"inputs_embeds": (3,), "last_hidden_state": (3,), "position_ids": (2, 3)}.get(name, (2,))
        if name not in media and (len(tensor) != rows or tensor.dim() not in dimensions):
            return Reason(f"`{name}` has the shape {list(tensor.shape)}")
    return None


def unusual_layers(cache: Any) -> list[Any]:
    """Those that hold more than keys and values."""
    layers = (layer for part in caches_in(cache) for layer in getattr(part, "layers", ()))
    return [layer for layer in layers if type(layer) not in POOLED_KINDS and type(layer).__name__ != "DummyLayer"]


def rows_fallback(call: Call, config: GenerationConfig, model_kwargs: dict[str, Any], rows: int) -> Reason | None:
    """Against dropping finished rows, and against computing equal prompts once. It closes all further paths too."""
    model, cache = call.model, model_kwargs.get(compat.CACHE)
    if call.has_custom_cache:
        return Reason(
            "the caller supplied the cache",
            "Pass no cache. `prefix_cache=`, or `--prefix-cache 2GiB` on the command line, reuses earlier turns.",
        )
    if (cache is None and config.use_cache) or hasattr(model, "_reorder_cache"):
        return Reason("the model has its own kind of cache")
    has_own_inputs = type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation
    if cache is None and has_own_inputs and (reason := untested(model, tested.ROWS, "heed `use_cache`")):
        return reason
    for part in caches_in(cache):
        if type(part) is not DynamicCache:
            return Reason(f"the cache is a {type(part).__name__}", "Leave out `cache_implementation`.")
        if part.offloading:
            return Reason("the cache is offloaded", "Leave out `cache_implementation`.")
    if (others := unusual_layers(cache)) and tested.ROWS not in tested.traits_of(model):
        return Reason(f"the cache has a {type(others[0]).__name__}")
    return model_fallback(model, config, call) or inputs_fallback(model, model_kwargs, rows)


def untested(model: PreTrainedModel, trait: str, what: str) -> Reason | None:
    return None if trait in tested.traits_of(model) else Reason(f"{type(model).__name__} is not known to {what}")


def pool_fallback(model: PreTrainedModel, cache: Any) -> Reason | None:
    """Against keeping keys and values in a `SharedCache`."""
    if cache is None:
        return Reason("`use_cache` is False", "Pass `use_cache=True`.")
    for layer in unusual_layers(cache):
        if type(layer).__name__ != "LinearAttentionLayer":
            return Reason(f"the cache has a {type(layer).__name__}")
    return untested(model, tested.POOLED, "work on another layout of its cache")


def can_attend_pools(model: PreTrainedModel) -> bool:
    """Whether rows may attend over a whole pool under our mask. If not, each layer copies their entries out of it."""
    kernel = ALL_ATTENTION_FUNCTIONS["sdpa"]
    is_stock_sdpa = hasattr(kernel, HOOK_MARK) and inspect.unwrap(kernel) is inspect.unwrap(sdpa_attention_forward)
    # T5's decoder has a config of its own.
    config = model.get_decoder().config if model.config.is_encoder_decoder else model.config.get_text_config()
    return is_stock_sdpa and config._attn_implementation == "sdpa" and tested.POOL_ATTENTION in tested.traits_of(model)


def direct_fallback(call: Call, model_kwargs: dict[str, Any], device: torch.device) -> Reason | None:
    """Against passes that stock does not make: of other columns, or of several tokens after the first."""
    model = call.model
    names = ["token_type_ids", "mm_token_type_ids", "decoder_attention_mask", *media_in(model, model_kwargs)]
    if call.arguments.get("position_ids") is not None:  # and not made by `generate`
        names.append("position_ids")
    for name in names:
        if model_kwargs.get(name) is not None:
            return Reason(f"the call has the input `{name}`")
    if model.device.type != "meta" and model.device != device:
        return Reason("the inputs are not on the model's device", "Move the inputs to `model.device`.")
    return _bidirectional(model) or untested(model, tested.DIRECT, "take several tokens after a cache")


def _bidirectional(model: PreTrainedModel) -> Reason | None:
    config = model.config.get_text_config(decoder=True)
    flags = vars(config)
    # Encoders that also serve as decoders, such as BERT, are causal only with `is_decoder`.
    is_encoder = (
        flags.get("is_decoder") is False
        and hasattr(model.base_model, "encoder")
        and not model.config.is_encoder_decoder
    )
    if is_encoder or flags.get("is_causal") is False or flags.get("use_bidirectional_attention") in (True, "all"):
        return Reason("the model's attention is not causal")
    return None


def padding_fallback(model: PreTrainedModel) -> Reason | None:
    """Against leaving padding out."""
    if getattr(model, "_is_stateful", False) or "conv_L_cache" in vars(model.config):
        layers = (module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear))
        if any(layer.bias is not None for layer in layers):
            return Reason("biases let padding reach the model's recurrent state")
    return untested(model, tested.UNPADDED, "ignore its padding")
