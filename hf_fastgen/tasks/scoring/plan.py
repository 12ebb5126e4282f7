"""Which paths scoring takes with a model, and why not the others."""

import inspect
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from hf_fastgen.options.settings import Settings, entries_of
from hf_fastgen.planning.call import Call, CallMode
from hf_fastgen.planning.model.known_code import foreign_code
from hf_fastgen.planning.plan import HAS_ENCODER, MATMUL, PREFIX_CACHE, PREFIX_ONCE
from hf_fastgen.planning.reasons.inputs import why_not_direct, why_not_select_rows
from hf_fastgen.planning.reasons.model import why_not_causal, why_not_change_inputs, why_not_pool, why_not_skip_padding
from hf_fastgen.runtime.kernels import matmul
from hf_fastgen.tasks.scoring.head import why_not_split_head
from hf_fastgen.utils import compat
from hf_fastgen.utils.reason import Reason

BATCHING, HEAD, ENCODED_ONCE = "pairs share passes", "head at the scored tokens", "each context encoded once"


def plan_scoring(model: Any, options: dict[str, Any]) -> Call:
    """Makes a call whose `paths` depend only on the model and the options, and so hold for any pairs."""
    call = Call(_without_lora_wrapper(model), {}, CallMode())
    given = {name: value for name, value in options.items() if value is not None}
    defaults = entries_of(getattr(model, "generation_config", None))
    call.settings = Settings.resolve(True, defaults, given) or call.settings
    is_seq2seq = model.config.is_encoder_decoder
    why_not_batch = _why_not_batch(call)
    call.paths = {
        BATCHING: why_not_batch,
        ENCODED_ONCE if is_seq2seq else PREFIX_ONCE: why_not_batch,
        HEAD: why_not_split_head(call),
        MATMUL: matmul.why_unavailable(call.model, call.speed_option(MATMUL)) or call.foreign_code,
    }
    if call.speed_option(PREFIX_CACHE):
        call.paths[PREFIX_CACHE] = HAS_ENCODER if is_seq2seq else why_not_batch
    for path in MATMUL, PREFIX_CACHE:
        call.require(path, call.paths.get(path))
    return call


def refuse_other_models(model: Any) -> None:
    name = type(model).__name__
    needs = "`score` needs a causal or sequence-to-sequence language model"
    if not hasattr(model, "get_output_embeddings"):
        raise TypeError(f"{needs}, but got a {name}.")
    if model.get_output_embeddings() is None and not hasattr(model, "prepare_inputs_for_generation"):
        raise ValueError(f"{needs}, but {name} has no head that predicts tokens.")
    if model.main_input_name != "input_ids":
        raise ValueError(f"{needs}, but {name} takes `{model.main_input_name}`.")
    # Some causal models, such as GIT, only name their layers like an encoder's.
    may_be_misnamed = (
        hasattr(model.base_model, "encoder") and model.config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    if name.endswith(("ForMaskedLM", "ForBlockDiffusion")) or (not may_be_misnamed and why_not_causal(model)):
        raise ValueError(f"{needs}, but the attention of {name} sees the tokens that would be scored.")


def device_of(model: Any) -> torch.device:
    """The device for the inputs. An offloaded model takes them on the CPU, and accelerate moves them."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def new_cache(model: PreTrainedModel) -> Any:
    inputs: dict[str, Any] = {}
    compat.ensure_cache(model, inputs)
    return inputs[compat.CACHE]


def _without_lora_wrapper(model: Any) -> Any:
    """PEFT puts LoRA into the model's own layers. For other adapters, its wrapper adds inputs."""
    if type(model).__module__ != "peft.peft_model" or "forward" in vars(model) or foreign_code([("", model)]):
        return model
    for config in model.peft_config.values():
        if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
            return model
    return model.get_base_model()


def _why_not_batch(call: Call) -> Reason | None:
    model, config = call.model, GenerationConfig(use_cache=True)
    if reason := why_not_change_inputs(model, config, call):
        return reason
    if not isinstance(model, PreTrainedModel):
        return Reason(f"{type(model).__name__} may add to the model's inputs", "Use an adapter such as plain LoRA.")
    if reason := why_not_direct(call, {}, device_of(model)) or why_not_skip_padding(model):
        return reason
    if model.config.is_encoder_decoder:
        return None
    if call.facts.first_position:
        return Reason("the model counts positions from its pad id")
    cache = new_cache(model) if compat.CACHE in inspect.signature(model.forward).parameters else None
    return why_not_select_rows(call, config, {compat.CACHE: cache}, 1) or why_not_pool(model, cache)
