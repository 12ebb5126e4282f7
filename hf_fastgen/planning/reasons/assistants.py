"""The reasons against drafting with an `assistant_model`, and what its steps cost."""

from typing import Any

import numpy as np
from transformers import DynamicCache, GenerationConfig, PreTrainedModel

from hf_fastgen.planning.call import Call
from hf_fastgen.planning.plan import DRAFTS, NO_IDS
from hf_fastgen.planning.reasons.inputs import why_not_direct, why_not_feed_prompts
from hf_fastgen.planning.reasons.model import unusual_layers, why_not_change_inputs, why_not_pool, why_not_skip_padding
from hf_fastgen.utils.device import is_host
from hf_fastgen.utils.reason import USE_STOCK_CODE, Reason

_EXPERTS_OF_A_TOKEN = "num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "num_selected_experts"
_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
# A layer's small ops, or its launches, take as long as reading so many bytes of weights.
_LAYER_ON_A_CPU, _LAYER_ON_AN_ACCELERATOR = 2**22, 2**28
_MOST_COST = 0.5  # beyond it, even four right guesses in five gain nothing
_LEAST_PADDING_STEP = 8  # embeddings are padded to a multiple of it
_OTHER_METHODS = "assistant_ensemble_weight", "speculation_type"


def _count(model: PreTrainedModel, names: tuple[str, ...]) -> int:
    config = model.config.get_text_config(decoder=True)
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), 0)


def experts_of_a_token(model: PreTrainedModel) -> int:
    return _count(model, _EXPERTS_OF_A_TOKEN)


def _step_bytes(model: PreTrainedModel) -> float:
    """A step reads the head, the layers and some of their experts. Of an embedding it reads one row."""
    share = (experts_of_a_token(model) or 1) / (_count(model, _EXPERTS) or 1)
    embedding = model.get_input_embeddings().weight
    is_tied = getattr(model.get_output_embeddings(), "weight", embedding) is embedding
    weights = [(name, weight) for name, weight in model.named_parameters() if is_tied or weight is not embedding]
    read = sum(weight.nbytes * (share if ".experts." in name else 1) for name, weight in weights)
    layer = _LAYER_ON_A_CPU if is_host(model.device) else _LAYER_ON_AN_ACCELERATOR
    return read + layer * _count(model, ("num_hidden_layers",))


def step_cost(assistant: PreTrainedModel, model: PreTrainedModel) -> float:
    """The cost of an assistant's step, in steps of the model. No clock is read, so calls repeat."""
    return _step_bytes(assistant) / _step_bytes(model)


def why_too_costly(assistant: PreTrainedModel, model: PreTrainedModel) -> Reason | None:
    if (cost := step_cost(assistant, model)) <= _MOST_COST:
        return None
    return Reason(
        f"a step of the assistant costs about {cost:.0%} of the model's, which its drafts cannot repay",
        "Use an assistant of a fifth of the model's size or less, or none.",
    )


def _why_not_draft_with(call: Call, config: GenerationConfig, model_kwargs: dict[str, Any]) -> Reason | None:
    """The reason against feeding a model drafts and taking them back, before the inputs are prepared."""
    model = call.model
    if model.config.is_encoder_decoder:
        return Reason(f"{type(model).__name__} has an encoder")
    reason = why_not_change_inputs(model, config, call)
    reason = reason or why_not_feed_prompts(call, model_kwargs)
    if reason := reason or why_not_direct(call, model_kwargs, model.device):
        return reason
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    if getattr(model, "_is_stateful", False) or unusual_layers(cache):
        return Reason("a recurrent state cannot be trimmed")
    return why_not_pool(model, cache)


def why_not_any_assistant(call: Call, config: GenerationConfig, model_kwargs: dict[str, Any]) -> Reason | None:
    if reason := call.why_off(DRAFTS):
        return reason
    if name := next((name for name in _OTHER_METHODS if getattr(config, name, None) is not None), None):
        return Reason(f"`{name}` is set")
    if call.has_custom_cache or config.cache_implementation not in (None, "dynamic") or config.use_cache is False:
        return Reason("the call has another cache than the default one, or none", "Leave the cache to `generate`.")
    if model_kwargs.get("inputs_embeds") is not None:
        return NO_IDS
    return _why_not_draft_with(call, config, model_kwargs)


def vocabulary_sizes(*models: PreTrainedModel) -> set[int]:
    """Stock takes models of several sizes for models with different tokenizers."""
    return {_count(model, ("vocab_size",)) for model in models}


def _special_tokens(model: PreTrainedModel) -> set[tuple[str, int]]:
    config = model.config.get_text_config(decoder=True)
    given = {name: getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")}
    return {(name, int(token)) for name, ids in given.items() if ids is not None for token in np.ravel(ids)}


def _has_same_tokenizer(assistant: PreTrainedModel, call: Call) -> bool:
    """Embeddings may be padded to different sizes. A wrong verdict changes no token, since each guess is checked."""
    sizes = vocabulary_sizes(assistant, call.model)
    tokenizer, other = call.arguments.get("tokenizer"), call.arguments.get("assistant_tokenizer")
    if len(sizes) == 1:
        return other is None  # stock raises an error for a needless one
    if other is not None:
        return tokenizer is not None and (other is tokenizer or other.get_vocab() == tokenizer.get_vocab())
    has_round_size = any(size % _LEAST_PADDING_STEP == 0 for size in sizes)
    holds_tokenizer = tokenizer is not None and len(tokenizer) <= min(sizes)
    own, models = _special_tokens(assistant), _special_tokens(call.model)
    # A chat model often ends with another token than its base model, so one token in common is enough.
    return (has_round_size or holds_tokenizer) and (own == models or bool(own & models))


def why_not_this_assistant(assistant: Call, call: Call, config: GenerationConfig) -> Reason | None:
    own, model = assistant.model, call.model
    if not isinstance(own, PreTrainedModel):
        return Reason(f"the assistant is a {type(own).__name__}", USE_STOCK_CODE)
    if not _has_same_tokenizer(own, call):
        return Reason("the assistant has another tokenizer", "Use an assistant with the model's own vocabulary.")
    if reason := _why_not_draft_with(assistant, config, {}) or why_not_skip_padding(own):
        return Reason(f"in the assistant, {reason}", reason.advice)
    if own.device != model.device:
        return Reason("the assistant is not on the model's device", "Move the assistant to `model.device`.")
    return None
