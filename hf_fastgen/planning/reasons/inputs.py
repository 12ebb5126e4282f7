"""The reasons that lie in a call's inputs: against taking its rows apart, and against making the inputs ourselves."""

from typing import Any

import torch
from transformers import (
    DynamicCache,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
)

from hf_fastgen.planning.call import Call
from hf_fastgen.planning.model import tested
from hf_fastgen.planning.reasons.model import untested, unusual_layers, why_not_causal, why_not_change_inputs
from hf_fastgen.planning.reasons.own_cache import why_not_take_over
from hf_fastgen.runtime.cache.kv_cache import caches_in
from hf_fastgen.utils import compat
from hf_fastgen.utils.reason import Reason
from hf_fastgen.utils.rows import is_empty, tensors_in

# Inputs that hold a value for each row, and nothing about other rows.
_ROW_INPUTS = {"attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids", "inputs_embeds"}
_SEQ2SEQ_ROW_INPUTS = {"attention_mask", "inputs_embeds", "decoder_attention_mask", "encoder_outputs"}
_SEQ2SEQ_ROW_INPUTS |= {"labels"}  # `Seq2SeqTrainer` passes them, and `generate` keeps them from the model
# Inputs that only the first pass reads, to put embeddings in place of the prompt's placeholders.
MEDIA = {"mm_encoder_outputs", "pixel_values", "pixel_values_videos", "pixel_attention_mask", "pixel_mask"}
MEDIA |= {"image_sizes", "image_sizes_videos", "image_grid_thw", "video_grid_thw", "image_position_ids"}
MEDIA |= {"input_features", "input_features_mask", "feature_attention_mask"}
_PLACEHOLDERS = "image_token_id", "image_token_index", "audio_token_id", "audio_token_index"


def media_in(model: PreTrainedModel, model_kwargs: dict[str, Any]) -> set[str]:
    """The names of a call's images, video and audio."""
    given = {name for name in MEDIA & model_kwargs.keys() if not is_empty(model_kwargs[name])}
    if not given or model.config.is_encoder_decoder:
        return set()
    return given if any(getattr(model.config, name, None) is not None for name in _PLACEHOLDERS) else set()


def why_not_select_inputs(model: PreTrainedModel, model_kwargs: dict[str, Any], rows: int) -> Reason | None:
    known = _SEQ2SEQ_ROW_INPUTS if model.config.is_encoder_decoder else _ROW_INPUTS
    media = media_in(model, model_kwargs)
    for name, value in model_kwargs.items():
        is_flag = isinstance(value, bool | int | float | str) or is_empty(value)
        is_read_once = name in media and model_kwargs.get("use_cache")
        if not (is_flag or is_read_once or name in known or name in compat.CACHE_NAMES):
            return Reason(f"the call has the input `{name}`")
    encoded = model_kwargs.get("encoder_outputs", {})
    if not isinstance(encoded, dict) or set(encoded) - {"last_hidden_state", "pooler_output"}:
        return Reason("the encoder gives more than its last hidden state")
    for name, tensor in tensors_in(model_kwargs).items():
        dimensions = {"inputs_embeds": (3,), "last_hidden_state": (3,), "position_ids": (2, 3)}.get(name, (2,))
        if name not in media and (len(tensor) != rows or tensor.dim() not in dimensions):
            return Reason(f"`{name}` has the shape {list(tensor.shape)}")
    return None


def why_not_select_rows(call: Call, config: GenerationConfig, model_kwargs: dict[str, Any], rows: int) -> Reason | None:
    """The reason against dropping finished rows, or computing equal prompts once. It closes all further paths."""
    model, cache = call.model, model_kwargs.get(compat.CACHE)
    if call.has_custom_cache and (reason := why_not_take_over(call, rows)):
        return reason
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
    return why_not_change_inputs(model, config, call) or why_not_select_inputs(model, model_kwargs, rows)


def _why_not_without(names: list[str], model_kwargs: dict[str, Any]) -> Reason | None:
    name = next((name for name in names if model_kwargs.get(name) is not None), None)
    return None if name is None else Reason(f"the call has the input `{name}`")


def why_not_feed_prompts(call: Call, model_kwargs: dict[str, Any]) -> Reason | None:
    """The reason why the first pass needs more than token ids."""
    names = [*sorted(media_in(call.model, model_kwargs)), "token_type_ids", "mm_token_type_ids"]
    return _why_not_without(names, model_kwargs)


def why_not_direct(call: Call, model_kwargs: dict[str, Any], device: torch.device) -> Reason | None:
    """The reason against making the model's inputs ourselves, after the first pass at least."""
    model = call.model
    if not tested.decodes_like_text(model) and (reason := why_not_feed_prompts(call, model_kwargs)):
        return reason
    given_positions = ["position_ids"] if call.arguments.get("position_ids") is not None else []  # not by `generate`
    if reason := _why_not_without(["decoder_attention_mask", *given_positions], model_kwargs):
        return reason
    if model.device.type != "meta" and model.device != device:
        return Reason("the inputs are not on the model's device", "Move the inputs to `model.device`.")
    return why_not_causal(model) or untested(model, tested.DIRECT, "take several tokens after a cache")
