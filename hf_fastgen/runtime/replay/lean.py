"""Optimizes a tape: drops unused ops, runs constant ones once, and reuses buffers, so they stay in the CPU's cache."""

from collections import Counter
from dataclasses import dataclass

from hf_fastgen.runtime.replay.tape import Buffer, Op, Tape, Value, View

_LARGEST_KEPT, _ALWAYS_KEPT = 2**22, 2**16  # in bytes, bounds on the buffers that stay allocated between replays


@dataclass
class LeanTape:
    setup: list[Op]  # they run once, and fill the buffers that are constant
    ops: list[Op]
    values: int
    result: View | Value
    homes: dict[Buffer, Buffer]  # the buffer that is allocated for each. Those with one home are never live together
    transient: set[Buffer]  # made anew in each replay: the result, and all that is too large to keep

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in set(self.homes.values()))


def lean(tape: Tape) -> LeanTape:
    result = tape.result.buffer if isinstance(tape.result, View) else tape.result
    needed = _needed(tape.ops, result)
    written = (buffer for op in needed for buffer in op.writes if isinstance(buffer, Buffer))
    # Whatever is as wide as the vocabulary would take most of the room that recordings have.
    largest = min(max(getattr(result, "nbytes", 0) // 2 - 1, _ALWAYS_KEPT), _LARGEST_KEPT)
    transient = {buffer for buffer in written if buffer is result or buffer.nbytes > largest}
    setup, ops = _split_constants(needed, transient)
    constants = {buffer: buffer for op in setup for buffer in op.writes if isinstance(buffer, Buffer)}
    homes = constants | _homes(ops, transient | constants.keys())
    return LeanTape(setup, ops, tape.values, tape.result, homes, transient)


def _needed(ops: list[Op], result: Buffer | Value) -> list[Op]:
    wanted, kept = {result}, []

    def is_wanted(item: Buffer | Value) -> bool:
        return item in wanted or (isinstance(item, Buffer) and item.escapes)

    for op in reversed(ops):
        if op.has_effect or any(map(is_wanted, op.writes)):
            if len(op.results) > 1:  # such as a norm's statistics, which only a backward pass reads
                op.results = [view if view and is_wanted(view.buffer) else None for view in op.results]
                op.writes = [view.buffer for view in op.results if view]
            wanted.update(op.reads)
            kept.append(op)
    return kept[::-1]


def _split_constants(ops: list[Op], transient: set[Buffer]) -> tuple[list[Op], list[Op]]:
    """Returns the ops that need to run only once, and the rest. A weight is no constant: a trainer changes it."""
    writers = Counter(buffer for op in ops for buffer in op.writes)
    constants: set[Buffer | Value] = set()
    setup, rest = [], []
    for op in ops:
        is_final = all(writers[buffer] == 1 and buffer not in transient for buffer in op.writes)
        if is_final and not op.is_eager and constants.issuperset(op.reads):
            constants.update(op.writes)
            setup.append(op)
        else:
            rest.append(op)
    return setup, rest


def last_uses(ops: list[Op]) -> list[list[Buffer | Value]]:
    """For each op, the buffers and values that no later op touches."""
    last = {item: place for place, op in enumerate(ops) for item in (*op.reads, *op.writes)}
    by_op: list[list[Buffer | Value]] = [[] for _ in ops]
    for item, place in last.items():
        by_op[place].append(item)
    return by_op


def _homes(ops: list[Op], excluded: set[Buffer]) -> dict[Buffer, Buffer]:
    """Lets each buffer take the memory of one of the same size whose last use is over."""
    homes: dict[Buffer, Buffer] = {}
    free: dict[tuple, list[Buffer]] = {}
    for op, last_used in zip(ops, last_uses(ops), strict=True):
        for buffer in op.writes:
            if isinstance(buffer, Buffer) and buffer not in homes and buffer not in excluded:
                spare = free.get((buffer.nbytes, buffer.device))
                homes[buffer] = spare.pop() if spare else buffer
        for buffer in last_used:
            if isinstance(buffer, Buffer) and buffer in homes and not buffer.escapes:
                free.setdefault((buffer.nbytes, buffer.device), []).append(homes[buffer])
    return homes
