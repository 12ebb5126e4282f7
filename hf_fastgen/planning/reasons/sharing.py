"""How a call may share passes with others, and the reasons against that."""

import torch

from hf_fastgen.planning.call import Call
from hf_fastgen.planning.plan import Sharing
from hf_fastgen.planning.reasons.model import can_attend_pools, why_not_skip_padding
from hf_fastgen.planning.reasons.precision import why_not_stack_rows
from hf_fastgen.utils.compat import takes_input
from hf_fastgen.utils.cores import usable_cores
from hf_fastgen.utils.reason import Reason

_ALLOW = "Pass `exact=False` or `share_passes=True`, if calls run at the same time and may round differently."


def why_not_join_rows(call: Call, is_recurrent: bool) -> Reason | None:
    """The reason against one batch for rows that have different caches."""
    model = call.model
    if model.config.is_encoder_decoder or is_recurrent:
        return Reason("only decoders that keep nothing but keys and values can join the rows of several calls")
    if not can_attend_pools(model) or not takes_input(model, "position_ids"):
        return Reason("the model's attention cannot serve the rows of several calls")
    return why_not_skip_padding(model)


def sharing_of(call: Call, against_replay: Reason | None, against_joining: Reason | None) -> Sharing | Reason:
    option = call.speed_option("share_passes")
    if call.adapters.hooks:
        return Reason("PEFT puts `adapter_names` on the model, where they would reach other calls' rows", is_moot=True)
    is_cpu = call.model.device.type == "cpu"
    if is_cpu and not option and 4 * torch.get_num_threads() <= usable_cores():
        return Reason("torch is set to few of the cores, so other calls run on the rest", is_moot=True)
    against_lanes = against_replay or why_not_stack_rows(call)
    if not against_lanes:
        return "lanes"
    if option or call.allows_rounding:
        return against_joining or "rows"
    if is_cpu:
        return against_lanes
    return against_joining or Reason("on this device, a row's rounding depends on the others in its pass", _ALLOW)
