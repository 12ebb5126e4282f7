"""In half precision, a product's rounding depends on its shape, and it is coarse enough to change answers."""

from transformers import GenerationConfig

from hf_fastgen.planning.call import Call
from hf_fastgen.planning.plan import MATMUL, STACKING
from hf_fastgen.planning.reasons.loop import level_reason
from hf_fastgen.runtime.kernels import attention_checks, matmul, vendor
from hf_fastgen.utils.quantized import quantizer_of
from hf_fastgen.utils.reason import ALLOW_ROUNDING, Reason


def may_round(call: Call) -> bool:
    """Whether passes of other shapes than stock's are allowed."""
    return call.allows_rounding or not call.facts.half_precision


def keeps_bits(call: Call, config: GenerationConfig) -> bool:
    """Whether stock would run this call one row at a time in half precision, and no other rounding is allowed."""
    if may_round(call) or (config.num_beams or 1) > 1 or (config.num_return_sequences or 1) > 1:
        return False
    prompts = call.mode.prompts
    if prompts and (prompts.are_separate or prompts.has_company):  # then the list has decided
        return prompts.are_separate
    return not call.inputs or len(call.inputs[0]) == 1


def why_not_widen(call: Call, config: GenerationConfig, against_replay: Reason | None) -> Reason | None:
    """The reason against giving a pass more tokens than stock does."""
    if keeps_bits(call, config):
        return why_not_rowwise(call, against_replay)
    if may_round(call):
        return None
    return Reason("in half precision a wider pass rounds differently", ALLOW_ROUNDING)


def why_not_rowwise(call: Call, against_replay: Reason | None) -> Reason | None:
    """The reason against giving several tokens one pass in which each has the bits that it has alone."""
    if call.model.device.type not in vendor.DEVICE_TYPES:
        return Reason("a wider pass rounds differently in half precision on this device", ALLOW_ROUNDING)
    if reason := why_not_stack_rows(call) or against_replay:
        need = "in half precision a wider pass keeps stock's bits only with `fast_matmul` and `replay`"
        return Reason(f"{need}, and {reason}", reason.advice or ALLOW_ROUNDING)
    return None


def why_not_stack_rows(call: Call) -> Reason | None:
    """The reason why no product, ours or torch's, takes several lanes' rows and keeps their bits."""
    return None if STACKING in call.paths and call.paths[STACKING] is None else call.paths.get(MATMUL)


def may_ask_vendor(call: Call, against_matmul: Reason | None) -> bool:
    """Whether torch's product may stand in for ours. On a CPU, lanes pay only with the rest of our C code."""
    device = call.model.device.type
    is_usable = device in vendor.DEVICE_TYPES and not (device == "cpu" and against_matmul)
    return is_usable and not any(map(quantizer_of, call.facts.modules))


def why_not_matmul(call: Call) -> Reason | None:
    """The reason against `fast_matmul` in any layer."""
    if call.settings.level is not True and not call.settings.options.get(MATMUL):
        return level_reason(call.settings)
    return matmul.why_unavailable(call.model, call.speed_option(MATMUL)) or call.foreign_code


def why_not_attend(call: Call, keeps_bits: bool) -> Reason | None:
    """The reason against our attention in a decode step. Each layer decides by its tensors, and this by the config."""
    config = call.model.config.get_text_config(decoder=True)
    if (kernel := config._attn_implementation) != "sdpa":
        return Reason(f"the model's attention is {kernel!r}, and not 'sdpa'", is_moot=True)
    if vars(config).get("qk_head_dim") != vars(config).get("v_head_dim"):
        return Reason("the model's keys and values differ in width", is_moot=True)
    if not keeps_bits:
        return None
    layer = next((vars(one) for one in reversed(call.facts.modules) if "head_dim" in vars(one)), {})
    features, scale = layer.get("head_dim", 64), layer.get("scaling")
    scale = scale if isinstance(scale, float) else features**-0.5
    case = attention_checks.Case(call.model.dtype, layer.get("num_key_value_groups", 1), features, scale)
    if case.dtype.itemsize == 2 and attention_checks.torchs_orders(case):
        return None
    return Reason("on this CPU, torch's attention sums in another order than we do", ALLOW_ROUNDING)
