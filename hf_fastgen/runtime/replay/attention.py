"""Makes our attention, with the cache write before it, an op of fixed shape, so that C runs on through a whole step.

All that varies between steps is where the keys lie, and the mask. A replay describes that to C before it calls it.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hf_fastgen.runtime.cache.attention import padding_of
from hf_fastgen.runtime.cache.joined import JoinedAccess
from hf_fastgen.runtime.cache.layers import Access
from hf_fastgen.runtime.cache.native_attention import (
    attend_natively,
    entries_of,
    fits,
    reading_of,
    readings_of,
)
from hf_fastgen.runtime.kernels.attention import Reading, packed_parts
from hf_fastgen.runtime.replay.tape import GuardFailed, Op, Tape, Value, View, pin


class Source(NamedTuple):
    """The values of a lane that say what one attention reads."""

    query_shape: tuple[int, ...]
    dtype: torch.dtype
    writes: bool
    stored: Value  # a layer of the cache if it writes, and otherwise the keys
    access: Value  # that layer's access, or the values
    mask: Value | None
    bias: Value | None


def with_fixed_attention(tape: Tape) -> Tape:
    """The new op's arguments are the kernel's settings, its `Source`, the queries, and any new keys and values."""
    makers = {op.value: op for op in tape.ops if op.value}
    readers: dict[Any, list[Op]] = defaultdict(list)
    for op in tape.ops:
        for read in op.reads:
            readers[read].append(op)
    replaced: dict[Op, list[Op]] = {}
    for op in tape.ops:
        if op.function is not attend_natively:
            continue
        settings, query, key, value, mask, bias = op.args
        (item,) = readers[op.value]
        (pinned,) = (reader for reader in readers[item.value] if reader.function is pin)
        given = [key, value, *filter(None, (mask, bias))]
        if not isinstance(query, View) or not all(isinstance(one, Value) for one in given):
            continue
        new: list[View] = []
        if write := _write_before(op, makers, readers):
            replaced |= dict.fromkeys([write, makers[key], makers[value]], [])
            key, value, *new = write.args
        source = Source(query.size, query.dtype, bool(new), key, value, mask, bias)
        reads = [key, value, *given[2:], *(view.buffer for view in (query, *new))]
        out, args = pinned.args[0], (settings, source, query, *new)
        fixed = Op(attend_natively, args, {}, reads, [out.buffer], [out], has_effect=bool(new))
        replaced |= {op: [fixed], item: [], pinned: []}
    return Tape([new_op for op in tape.ops for new_op in replaced.get(op, [op])], tape.values, tape.result)


def _write_before(attention: Op, makers: dict[Value, Op], readers: dict[Any, list[Op]]) -> Op | None:
    """The cache write whose results go to this attention alone, if C can do it."""
    _, query, *entries = attention.args[:4]
    items = [makers.get(entry) for entry in entries]
    if not all(item and item.function is operator.getitem for item in items):
        return None
    (whole, first), (other, second) = (item.args for item in items if item)
    write = makers.get(whole)
    if write is None or not write.writes_in_place or (other, first, second) != (whole, 0, 1):
        return None
    is_plain = all(isinstance(new, View) and new.stride[-1] == 1 and new.dtype == query.dtype for new in write.args[2:])
    has_its_tokens = is_plain and write.args[2].size[::2] == query.size[::2]
    return write if has_its_tokens and all(readers[entry] == [attention] for entry in entries) else None


def describer(sources: list[Source]) -> Callable[[list[list[Any]]], tuple[bytes, list]]:
    """A function from the lanes to the `parts` of these attentions, and to what must live while C reads them."""
    # The layers of a model read alike, so only their entries are looked up one by one.
    kinds = [source._replace(stored=source.access) for source in sources]
    queries = {kind: torch.empty((), dtype=kind.dtype, device="cpu").expand(kind.query_shape) for kind in kinds}
    numbers = {kind: number for number, kind in enumerate(queries)}
    steps = [(source, numbers[kind], queries[kind]) for source, kind in zip(sources, kinds, strict=True)]

    def describe(lanes: list[list[Any]]) -> tuple[bytes, list]:
        parts, alive = [], []
        packed: dict[Any, bytes] = {}
        for source, number, query in steps:
            index = source.stored.index
            if source.writes:
                entries, key = b"".join([values[index].packed for values in lanes]), number
            else:
                entries, key = _given_entries(source, query, lanes)
            if key not in packed:
                by_lane = [_readings(source, query, values) for values in lanes]
                packed[key] = b"".join(one.packed(lane) for lane, own in enumerate(by_lane) for one in own)
                alive.append(by_lane)
            parts.append(packed_parts(entries, packed[key]))
        return b"".join(parts), alive

    return describe


def _given_entries(source: Source, query: torch.Tensor, lanes: list[list[Any]]) -> tuple[bytes, Any]:
    """The entries of keys that are given as tensors, and all that their readings depend on."""
    entries, key = [], [source.query_shape, source.dtype, source.mask, source.bias]
    for lane, values in enumerate(lanes):
        keys, its_values = values[source.stored.index], values[source.access.index]
        if not fits(query, keys, its_values):
            failure = GuardFailed()
            failure.lane = lane
            raise failure
        entries.append(entries_of(keys, its_values))
        key += keys.shape[2], id(getattr(keys, "pool_layout", None))
    return b"".join(entries), tuple(key)


def _readings(source: Source, query: torch.Tensor, values: list[Any]) -> list[Reading]:
    mask, bias = (value and values[value.index] for value in (source.mask, source.bias))
    if not source.writes:
        return readings_of(query, values[source.stored.index], mask, bias)
    access, rows = values[source.access.index], range(len(query))
    if not isinstance(access, JoinedAccess):
        return [_reading_in_place(query, rows, access, mask, bias)]
    return [
        _reading_in_place(query, rows[own_rows], own, padding_of(padding, own.layout, len(own.slots)), bias)
        for own, own_rows, padding in access.parts
    ]


def _reading_in_place(query: torch.Tensor, rows: range, access: Access, mask: Any, bias: Any) -> Reading:
    return reading_of(query, rows, access.slots, access.layout, mask, bias)._replace(write=access.write)
