"""Runs an encoder once for inputs that are equal."""

from collections.abc import Callable
from typing import Any

import torch

from hf_fastgen.utils.rows import groups_of, index_of, members_of, take, tensors_in


def encode_distinct(encode: Callable[[torch.Tensor, dict], dict], inputs: torch.Tensor, model_kwargs: dict) -> dict:
    """`encode(inputs, model_kwargs)`, which returns `model_kwargs` with `encoder_outputs`."""
    given: dict[str, Any] = {name: value for name, value in model_kwargs.items() if not name.startswith("decoder_")}
    groups = groups_of([inputs, *tensors_in(given).values()], 1)
    if len(members := members_of(groups)) == len(groups):
        return encode(inputs, model_kwargs)
    firsts = index_of([rows[0] for rows in members], inputs.device)
    outputs = encode(inputs[firsts], take(given, firsts))["encoder_outputs"]
    return {**model_kwargs, "encoder_outputs": take(outputs, index_of(groups, inputs.device))}
