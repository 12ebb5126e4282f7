"""Runs an encoder once for inputs that are equal, and in bounded passes of inputs of like length."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig

from hf_fastgen.planning import plan
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.model import tested
from hf_fastgen.planning.reasons.inputs import why_not_select_inputs
from hf_fastgen.planning.reasons.loop import why_not_our_loop
from hf_fastgen.planning.reasons.model import why_not_change_inputs, why_not_skip_padding
from hf_fastgen.planning.split_costs import Costs, length_buckets
from hf_fastgen.planning.splitting import device_costs
from hf_fastgen.utils.rows import groups_of, index_of, members_of, take, tensors_in

_ROWS_THAT_FIT = 16  # in any pass, since each builds a relative position bias anew, at the cost of a row or more
Encode = Callable[[torch.Tensor, dict], dict]  # returns its `model_kwargs` with `encoder_outputs`


def run_encoder(call: Call | None, config: GenerationConfig, encode: Encode, inputs: Any, model_kwargs: dict) -> dict:
    """Stands in for `encode(inputs, model_kwargs)`, while stock is still preparing the call."""
    if call is None or len(inputs) < 2 or why_not_our_loop(call.model, call, config, call.settings):
        return encode(inputs, model_kwargs)
    model = call.model
    given = {name: value for name, value in model_kwargs.items() if name != "decoder_input_ids"}
    against_rows = why_not_select_inputs(model, given, len(inputs)) or why_not_change_inputs(model, config, call)
    against_trimming = call.paths[plan.UNPADDED] = against_rows or why_not_skip_padding(model)
    if against_rows or tested.ROWS not in call.facts.traits:
        return encode(inputs, model_kwargs)
    model_kwargs, is_trimmed = _encode_distinct(encode, inputs, model_kwargs, may_trim=not against_trimming)
    if not (against_trimming or is_trimmed):
        call.paths[plan.UNPADDED] = plan.LITTLE_PADDING
    return model_kwargs


def _encode_distinct(encode: Encode, inputs: torch.Tensor, model_kwargs: dict, may_trim: bool) -> tuple[dict, bool]:
    """`encode(inputs, model_kwargs)`, and whether padding was left out. The hidden states of that padding are 0."""
    given: dict[str, Any] = {name: value for name, value in model_kwargs.items() if not name.startswith("decoder_")}
    groups = groups_of([inputs, *tensors_in(given).values()], 1)
    firsts, mask, width = [rows[0] for rows in members_of(groups)], given.get("attention_mask"), inputs.shape[1]
    has_lengths = may_trim and mask is not None and mask.shape == inputs.shape[:2]
    all_lengths = _lengths(given["attention_mask"]) if has_lengths else [width] * len(groups)
    lengths = [all_lengths[row] for row in firsts]
    buckets = [list(range(len(firsts)))]
    if has_lengths or not inputs.is_floating_point():  # the shape of audio or of an image does not tell its tokens
        costs = device_costs(inputs.device)
        most_tokens = max(costs.most_tokens, _ROWS_THAT_FIT * width)
        buckets = length_buckets(lengths, Costs(costs.per_pass, most_tokens))
    widths = [max(lengths[i] for i in bucket) for bucket in buckets]
    if widths == [width] and len(firsts) == len(groups):
        return encode(inputs, model_kwargs), False

    states, is_trimmed = None, min(widths) < width
    for bucket, length in zip(buckets, widths, strict=True):
        index = index_of([firsts[i] for i in bucket], inputs.device)
        kwargs = take(given, index)
        if is_trimmed:
            kwargs |= {name: kwargs[name][:, :length] for name in tensors_in(kwargs)}
        outputs = encode(inputs[index, :length], kwargs)["encoder_outputs"]
        if widths != [width]:
            part = outputs.last_hidden_state
            if states is None:
                states = part.new_zeros(len(firsts), width if is_trimmed else part.shape[1], *part.shape[2:])
            states[index_of(bucket, part.device), : part.shape[1]] = part
    if states is not None:
        outputs = type(outputs)(last_hidden_state=states)
    if len(firsts) < len(groups):
        outputs = take(outputs, index_of(groups, inputs.device))
    return {**model_kwargs, "encoder_outputs": outputs}, is_trimmed


def _lengths(mask: torch.Tensor) -> list[int]:
    """Each row's length up to its last real token. A row with none attends to all its padding."""
    width = mask.shape[1]
    ends = ((mask != 0) * torch.arange(1, width + 1, device=mask.device)).amax(1)
    return [end or width for end in ends.tolist()]
