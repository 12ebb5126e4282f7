"""`Engine`: one model's passes. It joins what its schedulers ask for, as lanes or as rows."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from itertools import islice

import torch

from hf_fastgen.engine.job import Job
from hf_fastgen.engine.pass_queue import Member, PassQueues
from hf_fastgen.planning.reasons.replay import watching_modes
from hf_fastgen.runtime.cache.states import tensors_of
from hf_fastgen.runtime.kernels import matmul
from hf_fastgen.runtime.replay.recorder import checkpoint
from hf_fastgen.runtime.replay.replayer import MOST_LANES, thread_state
from hf_fastgen.runtime.runner.inputs import StepInputs
from hf_fastgen.runtime.runner.runner import Passes
from hf_fastgen.utils.device import is_host

MOST_ROWS = 256  # of a joined batch. Each has a row of logits
_WIDEST_LANE = 8  # tokens. Beyond that a product is bound by arithmetic, and gains nothing from company
_LONGEST_TURN = 128  # tokens. A longer prompt would hold the others' replies up
Execute = Callable[[list[StepInputs]], list[torch.Tensor]]


class Engine:
    """It has no thread of its own, and no reference to the model. Each scheduler that uses it is a `Member`."""

    def __init__(self) -> None:
        self.members: weakref.WeakSet[Member] = weakref.WeakSet()  # those that are decoding, and may share their passes
        self._queues = PassQueues()
        self._turn = threading.RLock()

    def turn_for(self, job: Job, tokens: int) -> contextlib.AbstractContextManager:
        """Short passes on a CPU take turns. Side by side, they would fight for the cores and the GIL at each op."""
        takes_turns = job.plan.sharing and is_host(job.forward.device) and tokens <= _LONGEST_TURN
        return self._turn if takes_turns else contextlib.nullcontext()

    def new_member(self) -> Member:
        return self._queues.new_member()

    def leave(self, member: Member) -> None:
        """Call it whenever a scheduler stops, also for an error or Ctrl-C."""
        self.members.discard(member)
        self._queues.step_out(member)

    def groups(self, passes: dict[Job, Passes]) -> list[list[Job]]:
        """Sorts one scheduler's jobs into those that can go through the model together."""
        groups: dict[Hashable, list[Job]] = {}
        for job, own in passes.items():
            groups.setdefault(_kind(job, own) if len(passes) > 1 else job, []).append(job)
        return list(groups.values())

    def run(self, member: Member, passes: dict[Job, Passes]) -> dict[Job, list[torch.Tensor]]:
        """The logits for one of those groups. After an error, its jobs can run their passes again."""
        lead = next(iter(passes))
        inputs = [one for own in passes.values() for one in own.inputs]
        steps_left = max(own.steps_left for own in passes.values())
        joins_rows = len(passes) > 1 and lead.plan.joining == "rows"
        may_join_rows = lead.plan.sharing == "rows" and len(inputs) == 1
        way = lead.forward.in_one_batch if joins_rows or may_join_rows else lead.forward.in_lanes
        execute: Execute = functools.partial(way, steps_left=steps_left)
        if len(passes) > 1:
            execute = functools.partial(_undoably, execute)
        execute = functools.partial(_in_turn, self.turn_for(lead, sum(one.tokens for one in inputs)), execute)

        with matmul.using(lead.call.products):
            is_shared = lead.plan.sharing and not joins_rows
            logits = iter(self._share(member, lead, inputs, execute) if is_shared else execute(inputs))
        for job, own in passes.items():
            job.call.tally.fed += sum(one.tokens for one in own.inputs)
        return {job: list(islice(logits, len(own.inputs))) for job, own in passes.items()}

    def _share(self, member: Member, job: Job, inputs: list[StepInputs], execute: Execute) -> list[torch.Tensor]:
        """Runs the passes together with those of other threads, if there are any."""
        self.members.add(member)
        company = len(self.members) - 1
        # Drafts must not depend on the company where they change the rounding, unless the call allows that.
        job.forward.is_crowded |= company >= 2 and (job.plan.is_rowwise or job.plan.sharing == "rows")
        if company and (load := _load(job, inputs)) < 1:
            key = _sharing_key(job, inputs[0])
            return self._queues.run(member, key, inputs, load, functools.partial(_undoably, execute))
        self._queues.step_out(member)
        return execute(inputs)


def _kind(job: Job, passes: Passes) -> Hashable:
    """Is the same for jobs of one scheduler whose passes can run together."""
    first, joining = passes.inputs[0], job.plan.joining
    has_drafts = len(passes.inputs) > 1 or first.shape[1] > 1
    if joining is None or (joining == "rows" and has_drafts):
        return job
    return joining, job.plan.sharing, job.forward.replayer is None, job.call.products, first.flags


def _sharing_key(job: Job, inputs: StepInputs) -> Hashable:
    """A pass runs in one of the threads, which has to compute as the others would."""
    forward = job.forward
    shape = inputs.shape if job.plan.sharing == "lanes" else None
    model_state = forward.replayer.model_key() if forward.replayer and not forward.replayer.failure else None
    thread = forward.device, thread_state(forward.device), *map(id, watching_modes())
    return job.plan.sharing, shape, inputs.flags, job.call.products, model_state, thread


def _load(job: Job, inputs: list[StepInputs]) -> float:
    """The share of a pass that these inputs take."""
    rows, width = inputs[0].shape
    if job.plan.sharing == "lanes":
        share = len(inputs) * rows * width / MOST_LANES if rows * width <= _WIDEST_LANE else 1
    else:
        share = rows / MOST_ROWS if width == len(inputs) == 1 else 1
    layers = {id(layer): layer for one in inputs[:MOST_LANES] for layer in one.access.layers}
    cache_bytes = sum(store.nbytes for layer in layers.values() for store in layer.stores)
    return max(share, cache_bytes / job.call.facts.cache_budget)


def _in_turn(turn: contextlib.AbstractContextManager, execute: Execute, inputs: list[StepInputs]) -> list[torch.Tensor]:
    with turn:
        return execute(inputs)


def _undoably(execute: Execute, inputs: list[StepInputs]) -> list[torch.Tensor]:
    """A pass changes a recurrent state in place, which an error has to take back."""
    restore = checkpoint([tensor for one in inputs for tensor in tensors_of(one.access.state)])
    try:
        return execute(inputs)
    except BaseException:
        restore()
        raise


_ENGINES: weakref.WeakKeyDictionary[torch.nn.Module, Engine] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # a child has none of the other schedulers' threads
    os.register_at_fork(after_in_child=_ENGINES.clear)


def engine_of(model: torch.nn.Module) -> Engine:
    return _ENGINES.get(model) or _ENGINES.setdefault(model, Engine())
