"""Runs an encoder once for inputs that are equal, and on inputs of like length together."""

from collections.abc import Callable
from typing import Any

import torch

from hf_fastgen.planning.prefill import length_buckets, pass_cost
from hf_fastgen.utils.rows import groups_of, index_of, members_of, take, tensors_in

Encode = Callable[[torch.Tensor, dict], dict]  # returns its `model_kwargs` with `encoder_outputs`


def encode_distinct(encode: Encode, inputs: torch.Tensor, model_kwargs: dict, may_trim: bool) -> tuple[dict, bool]:
    """`encode(inputs, model_kwargs)`, and whether padding was left out. The hidden states of that padding are 0."""
    given: dict[str, Any] = {name: value for name, value in model_kwargs.items() if not name.startswith("decoder_")}
    groups = groups_of([inputs, *tensors_in(given).values()], 1)
    firsts, mask, width = [rows[0] for rows in members_of(groups)], given.get("attention_mask"), inputs.shape[1]
    lengths = [width] * len(firsts)
    if may_trim and mask is not None and mask.shape == inputs.shape[:2]:
        # Up to the last real token. A row with none attends to all its padding.
        ends = ((mask != 0) * torch.arange(1, width + 1, device=mask.device)).amax(1).tolist()
        lengths = [ends[row] or width for row in firsts]
    buckets = length_buckets(lengths, pass_cost(inputs.device), most=2**62)
    widths = [max(lengths[place] for place in bucket) for bucket in buckets]
    if widths == [width] and len(firsts) == len(groups):
        return encode(inputs, model_kwargs), False
    states, is_trimmed = None, min(widths) < width
    for bucket, length in zip(buckets, widths, strict=True):
        index = index_of([firsts[place] for place in bucket], inputs.device)
        kwargs = take(given, index)
        if is_trimmed:
            kwargs |= {name: kwargs[name][:, :length] for name in tensors_in(kwargs)}
        outputs = encode(inputs[index, :length], kwargs)["encoder_outputs"]
        if is_trimmed:
            part = outputs.last_hidden_state
            states = part.new_zeros(len(firsts), width, part.shape[2]) if states is None else states
            states[index_of(bucket, part.device), :length] = part
    outputs = type(outputs)(last_hidden_state=states) if is_trimmed else outputs
    return {**model_kwargs, "encoder_outputs": take(outputs, index_of(groups, inputs.device))}, is_trimmed
