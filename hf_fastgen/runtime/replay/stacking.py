"""Finds the ops on a tape that torch's own product can run for all lanes at once."""

from typing import NamedTuple, TypeGuard

import torch

from hf_fastgen.runtime.kernels import matmul, vendor
from hf_fastgen.runtime.replay.tape import Op, View

aten = torch.ops.aten


class RowProduct(NamedTuple):
    row: View  # [1, features]
    matrix: View  # [features, outputs], of a weight
    bias: View | None  # [outputs], of a weight
    result: View


def row_product(op: Op, weights: list[torch.Tensor]) -> RowProduct | None:
    """The op's operands, if it multiplies one row by a weight, and that row would have the same bits among others."""
    if op.is_eager or op.kwargs or op.function not in (aten.mm.default, aten.addmm.default):
        return None
    bias, row, matrix = (None, *op.args)[-3:]
    (result,) = op.results
    if not (result and isinstance(row, View) and is_weight(matrix) and (bias is None or is_weight(bias))):
        return None
    features, outputs = matrix.size
    is_plain = row.size == (1, features) and row.stride[1] == 1 and (bias is None or bias.size == (outputs,))
    is_worth_it = features * outputs >= matmul.SMALLEST_WEIGHT and matrix.buffer.device.type in vendor.DEVICE_TYPES
    if is_plain and is_worth_it and vendor.keeps_row_bits(matrix.of_weights(weights), bias is not None):
        return RowProduct(row, matrix, bias, result)
    return None


def is_weight(leaf: object) -> TypeGuard[View]:
    return isinstance(leaf, View) and leaf.buffer.weight is not None
