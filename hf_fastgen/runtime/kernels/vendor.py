"""torch's own product on several rows at once, at the shapes where it gives each row the bits that it gives one alone.

The vendor's library picks its kernel by shape, so each shape is checked on this machine before it is used.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from hf_fastgen.runtime.kernels import checks
from hf_fastgen.utils.bounded_cache import BoundedCache
from hf_fastgen.utils.reason import ALLOW_ROUNDING, Reason

DEVICE_TYPES = {"cpu"}  # on which it has run. `scripts/report.py` prints what the check finds on others
WIDTHS = 2, 4, 8, 16, 32  # rows are padded to one of these, so that there are few shapes to check
_TELLING_ROWS, _TELLING_OUTPUTS = 5, 61  # repeated to any size. Being odd, they fall on each place in a kernel's block
_LARGEST = 2**28  # values. The check builds one matrix of a layer's size
_LEAST_SHARE = 2 / 3  # of the weights. The others are read once for each row
_verdicts: BoundedCache[bool] = BoundedCache(1024)


def _multiply(rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.mm(rows, matrix) if bias is None else torch.addmm(bias, rows, matrix)


def stacked(rows: list[torch.Tensor], matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The product [rows, outputs] of these rows, each [1, features], and `matrix` [features, outputs]."""
    width = next(width for width in WIDTHS if width >= len(rows))
    return _multiply(torch.cat(rows + rows[:1] * (width - len(rows))), matrix, bias)[: len(rows)]


def _compare(like: torch.Tensor, outputs: int, has_bias: bool) -> bool:
    """Tries a matrix that has so many outputs, and is otherwise like this one."""
    inputs, weight, bias = (
        part.to(like.device) for part in checks.cancelling(_TELLING_ROWS, _TELLING_OUTPUTS, len(like), like.dtype)
    )
    columns = torch.arange(outputs, device=like.device) % _TELLING_OUTPUTS
    matrix = weight.T.index_select(1, columns) if like.is_contiguous() else weight.index_select(0, columns).T
    own_bias = bias[columns] if has_bias else None
    alone = torch.cat([_multiply(row.clone(), matrix, own_bias) for row in inputs.split(1)])
    for width in WIDTHS:
        rows = torch.arange(width, device=like.device) % _TELLING_ROWS
        if not torch.equal(_multiply(inputs[rows], matrix, own_bias), alone[rows]):
            return False
    return True


def keeps_row_bits(matrix: torch.Tensor, has_bias: bool) -> bool:
    """Whether `stacked` gives each row its own bits, for any matrix of this shape and layout."""
    if matrix.numel() > _LARGEST or not (matrix.is_contiguous() or matrix.T.is_contiguous()):
        return False
    outputs = matrix.shape[1]

    def check() -> bool:
        with checks.unobserved():  # a narrow matrix comes first, since it shows most differences at little cost
            return all(_compare(matrix, count, has_bias) for count in sorted({min(outputs, 1024), outputs}))

    key = matrix.device, matrix.dtype, *matrix.shape, matrix.is_contiguous(), has_bias, *checks.settings()
    return _verdicts.get(key, check)


def why_not_stack(modules: Iterable[Any]) -> Reason | None:
    """The reason why too few of a model's weights could serve several rows at once."""
    sizes: Counter[tuple] = Counter()
    examples = {}
    for layer in modules:
        if type(layer) in (torch.nn.Linear, Conv1D) and type(getattr(layer, "weight", None)) is torch.nn.Parameter:
            kind = type(layer), layer.weight.dtype, layer.weight.shape, layer.bias is not None
            sizes[kind] += layer.weight.numel()
            examples[kind] = layer
    left_out = 0
    for kind, size in sorted(sizes.items(), key=lambda pair: examples[pair[0]].weight.numel()):
        layer = examples[kind]
        matrix = layer.weight if type(layer) is Conv1D else layer.weight.T
        if matrix.is_meta or not keeps_row_bits(matrix, layer.bias is not None):
            left_out += size
        if left_out > (1 - _LEAST_SHARE) * sizes.total():
            return Reason("torch's own product gives several rows other bits than it gives one", ALLOW_ROUNDING)
    return None
