"""The reasons against replaying a call's steps."""

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers import PreTrainedModel

from hf_fastgen.planning.call import Call
from hf_fastgen.planning.model import tested
from hf_fastgen.planning.model.quantization import uncaptured_kernels, unrecordable
from hf_fastgen.planning.reasons.model import untested
from hf_fastgen.runtime.replay.replayer import known_failure
from hf_fastgen.utils.reason import Reason

# torch's modes that may be active during a replay. Any other would miss the model's ops, or could not change them.
HARMLESS_MODES: set[type] = {DeviceContext}
GRAPH_TYPES = {"cuda"}  # tests add "cpu"


def watching_modes() -> list[object]:
    """torch's modes in this thread that have to see each op."""
    modes = *torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()
    return [mode for mode in modes if type(mode) not in HARMLESS_MODES]


def why_not_replay(call: Call) -> Reason | None:
    model = call.model
    if reason := call.why_off("replay"):
        return reason
    if reason := untested(model, tested.REPLAY, "run the same ops in each step, with no read of a tensor's values"):
        return reason
    kernel = call.facts.text_config._attn_implementation
    if kernel not in (None, "sdpa", "eager"):
        return Reason(
            f"the attention kernel {kernel!r} cannot be recorded", 'Load the model with `attn_implementation="sdpa"`.'
        )
    modules = call.facts.modules
    if reason := unrecordable(modules):
        return reason
    if any(getattr(vars(module).get("_hf_hook"), "offload", False) for module in modules):
        return Reason("offloaded weights are moved in each pass", "Load the model without offloading, if it fits.")
    if others := watching_modes():
        return Reason(
            f"the torch mode {type(others[0]).__name__} is active, and has to see each op",
            "Generate outside that mode.",
        )
    has_graphs = call.speed_option("replay") == "graphs" and not why_not_graphs(model)
    return known_failure(modules, model.device, has_graphs)


def why_not_graphs(model: PreTrainedModel) -> Reason | None:
    devices = {weight.device for weight in model.parameters()}
    if len(devices) != 1 or devices.pop().type not in GRAPH_TYPES:
        return Reason("they need the whole model on one CUDA device", "Load the whole model on one CUDA device.")
    return uncaptured_kernels(model.modules())
