"""The reasons that lie in the model: against feeding it other rows, tokens or caches than stock does."""

import functools
import inspect
import sys
from typing import Any

import torch
from transformers import (
    GenerationConfig,
    PreTrainedModel,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_fastgen.planning.call import HOOK_MARK, Call
from hf_fastgen.planning.model import tested
from hf_fastgen.planning.model.coupling import coupling_of
from hf_fastgen.planning.model.known_code import foreign_code, modules_of
from hf_fastgen.runtime.cache.kv_cache import caches_in
from hf_fastgen.runtime.cache.layers import POOLED_KINDS
from hf_fastgen.utils.reason import Reason

_RANDOM_IN_TRAINING = "drop", "jitter", "noise", "stochastic"


def why_not_change_inputs(model: PreTrainedModel, config: GenerationConfig, call: Call | None = None) -> Reason | None:
    """The reason against running the model on other rows or tokens than stock does."""
    if config.output_attentions or config.output_hidden_states:
        return Reason(
            "attentions or hidden states are requested",
            "Leave out `output_attentions` and `output_hidden_states`, or Whisper's timestamps of words.",
        )
    modules = call.facts.named_modules if call else modules_of(model)
    if reason := next(filter(None, (_why_not_this_module(module) for _, module in modules)), None):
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


def _why_not_this_module(module: torch.nn.Module) -> Reason | None:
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
    """The names that a file's functions and its modules' methods use, constructors aside."""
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


def unusual_layers(cache: Any) -> list[Any]:
    """The layers of a cache that hold more than keys and values, such as a recurrent state."""
    layers = (layer for part in caches_in(cache) for layer in getattr(part, "layers", ()))
    return [layer for layer in layers if type(layer) not in POOLED_KINDS and type(layer).__name__ != "DummyLayer"]


def untested(model: PreTrainedModel, trait: str, what: str) -> Reason | None:
    return None if trait in tested.traits_of(model) else Reason(f"{type(model).__name__} is not known to {what}")


def why_not_pool(model: PreTrainedModel, cache: Any) -> Reason | None:
    """The reason against keeping keys and values in a `SharedCache`."""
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


def why_not_causal(model: PreTrainedModel) -> Reason | None:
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


def why_not_skip_padding(model: PreTrainedModel) -> Reason | None:
    if getattr(model, "_is_stateful", False) or "conv_L_cache" in vars(model.config):
        layers = (module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear))
        if any(layer.bias is not None for layer in layers):
            return Reason("biases let padding reach the model's recurrent state")
    return untested(model, tested.UNPADDED, "ignore its padding")
