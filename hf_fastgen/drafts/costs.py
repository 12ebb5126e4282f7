"""What a pass of several tokens costs, in passes of one. Fixed tables, so that calls repeat."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_fastgen.kernels import matmul
from hf_fastgen.kernels.library import library
from hf_fastgen.utils.device import is_host

_TOKENS = 1, 2, 3, 4, 6, 8, 16, 32, 64, 256
_WITH_OUR_PRODUCT = 1, 1.15, 1.2, 1.25, 1.35, 1.5, 2.2, 3.8, 7, 26
_TOKEN_BY_TOKEN = 1, 1.3, 1.55, 1.85, 2.4, 3.0, 5.3, 10, 20, 80  # attention runs for each token
_WITH_TORCHS_PRODUCT = 1, 1.5, 1.8, 1.8, 1.9, 2.2, 3.0, 3.5, 4.2, 11
_ON_AN_ACCELERATOR = 1, 1.1, 1.1, 1.1, 1.1, 1.1, 1.15, 1.2, 1.4, 2.5  # an estimate: launches, and one mask
_EXPERTS_OF_A_TOKEN = "num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "num_selected_experts"
_SHARE_OF_EXPERTS = 0.75  # an estimate of their share in the weights that one token reads


def draft_costs(model: PreTrainedModel, device: torch.device, is_rowwise: bool) -> Callable[[int], float]:
    costs: tuple[float, ...] = _WITH_TORCHS_PRODUCT
    if not is_host(device):
        costs = _ON_AN_ACCELERATOR
    elif is_rowwise:
        costs = _TOKEN_BY_TOKEN
    elif matmul.current() and library():
        costs = _WITH_OUR_PRODUCT
    text_config = model.config.get_text_config(decoder=True)
    has_experts = any(getattr(text_config, name, None) for name in _EXPERTS_OF_A_TOKEN)

    @functools.cache
    def cost(tokens: int) -> float:
        dense = float(np.interp(tokens, _TOKENS, costs)) * max(tokens / _TOKENS[-1], 1)
        return max(dense, 1 + _SHARE_OF_EXPERTS * (tokens - 1)) if has_experts else dense  # each token reads its own

    return cost
