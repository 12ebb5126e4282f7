"""Instructions for the C kernels, as `csrc/kernels.h` lays them out."""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

Code = IntEnum("Code", "PRODUCT COPY ADD SUB MUL DIV NEG RELU SQUARE CUBE RSQRT LOOKUP MEAN ATTEND", start=0)
Order = IntEnum(
    "Order",
    "ANY_ORDER IN_TURN IN_STRETCHES CHAINS_OF_2 CHAINS_OF_4 CHAINS_OF_8 CHAINS_OF_4_OR_8 HALVES_OF_4 HALVES_OF_8"
    " NEIGHBOURS_OF_4 PAIRS_IN_LANES PAIRS_IN_TURN",
    start=0,
)
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
DIMS = 4
_LAYOUT = struct.Struct(f"{1 + DIMS + 4 * (4 + DIMS) + 4}qd")


class Settings(NamedTuple):
    """What a product or an attention needs besides its operands."""

    order: tuple[int, int] = (Order.ANY_ORDER, 0)
    key_heads: int = 0
    is_causal: bool = False
    scale: float = 1.0


PLAIN = Settings()


class Operand(NamedTuple):
    address: int
    dtype: torch.dtype
    strides: Sequence[int]  # in values
    lane_stride: int = 0  # in bytes
    base: int = 0  # from 1, if the address counts from one that is given to each run


def instruction(code: int, sizes: Sequence[int], *operands: Operand | None, settings: Settings = PLAIN) -> bytes:
    """The operands are the result, and then up to three arguments."""
    words = [code, *sizes, *[0] * (DIMS - len(sizes))]
    for operand in (*operands, *[None] * (4 - len(operands))):
        if operand is None:
            words += [0] * (4 + DIMS)
            continue
        size = operand.dtype.itemsize
        words += operand.base, operand.address, operand.lane_stride, DTYPES[operand.dtype]
        words += [stride * size for stride in operand.strides] + [0] * (DIMS - len(operand.strides))
    return _LAYOUT.pack(*words, *settings.order, *settings[1:])
