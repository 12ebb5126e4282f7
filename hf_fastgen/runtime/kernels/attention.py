"""Our attention kernel, and the records that tell it where keys and values lie, as `csrc/kernels.h` lays them out."""

import functools
import struct
from typing import NamedTuple

import torch

from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.runtime.kernels.program import DTYPES, Code, Operand, Settings, instruction

MASK_DTYPES = {**DTYPES, torch.bool: len(DTYPES)}
_ENTRIES, _READING, _COUNT = struct.Struct("8q"), struct.Struct("15q"), struct.Struct("q")


class Reading(NamedTuple):
    """How some rows of a pass use a layer's pools. The rows are laid out as lines [pools, pool_rows]."""

    rows: range
    pools: int
    slots: range  # of each pool
    pool_rows: int = 1
    row_of_line: torch.Tensor | None = None  # without it, the lines are the rows
    mask: torch.Tensor | None = None  # [pools, heads, pool_rows * tokens, slots], with no gaps along the slots
    write: torch.Tensor | slice = slice(0, 0)  # the slots of any new tokens, as in an `Access`

    def packed(self, lane: int = 0) -> bytes:
        """It has the addresses of the tensors, so it holds only while this record lives."""
        mask, write = self.mask, self.write
        return _READING.pack(
            *(lane, self.rows.start, len(self.rows), self.pools, self.pool_rows),
            0 if self.row_of_line is None else self.row_of_line.data_ptr(),
            *(self.slots.start, len(self.slots)),
            *((0, write.start) if isinstance(write, slice) else (write.data_ptr(), 0)),
            *((0, 0, 0, 0, 0) if mask is None else (*_slots(mask), MASK_DTYPES[mask.dtype])),
        )


def _slots(tensor: torch.Tensor) -> tuple[int, int, int, int]:
    size, (pool, head, slot, _) = tensor.itemsize, tensor.stride()
    return tensor.data_ptr(), pool * size, head * size, slot * size


def packed_entries(keys: torch.Tensor, values: torch.Tensor) -> bytes:
    """Both are [pools, heads, slots, features], with no gaps along the features."""
    return _ENTRIES.pack(*_slots(keys), *_slots(values))


def packed_parts(entries: bytes, readings: bytes) -> bytes:
    """All that one instruction attends to: some packed entries, and a packed reading for each."""
    return _COUNT.pack(len(entries) // _ENTRIES.size) + entries + readings


@functools.lru_cache(256)
def _program(settings: Settings, shape: tuple[int, ...], strides: tuple[int, ...], *dtypes: torch.dtype) -> bytes:
    _, heads, tokens, features = shape
    out = Operand(0, dtypes[1], (tokens * heads * features, features, heads * features, 1), base=1)
    return instruction(Code.ATTEND, shape, out, Operand(0, dtypes[0], strides, base=2), settings=settings)


def attend(
    settings: Settings, query: torch.Tensor, entries: bytes, readings: list[Reading], dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Takes queries [rows, heads, tokens, features], and gives [rows, tokens, heads, features]."""
    rows, heads, tokens, features = query.shape
    out = query.new_empty(rows, tokens, heads, features, dtype=dtype)
    program = _program(settings, query.shape, query.stride(), query.dtype, out.dtype)
    parts = packed_parts(entries, b"".join(reading.packed() for reading in readings))
    library().run(program, 1, 1, (out.data_ptr(), query.data_ptr()), parts)  # type: ignore[union-attr]
    return out


def as_mask(mask: torch.Tensor | None, pools: int, heads: int, queries: int, slots: int) -> torch.Tensor | None:
    """A mask that torch would broadcast, as a `Reading` has it. This raises if the kernel would read past it."""
    if mask is None:
        return None
    if mask.shape[-1] != slots:
        mask = mask[..., :slots].expand(*mask.shape[:-1], slots)
    return (mask if mask.stride(-1) == 1 else mask.contiguous()).expand(pools, heads, queries, slots)
