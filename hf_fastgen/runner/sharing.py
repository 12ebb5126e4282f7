"""`Sharer`: offers a call's steps to the passes that it shares with other calls."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial

import torch

from hf_fastgen.cache.states import tensors_of
from hf_fastgen.engine.shared_passes import shared_passes_of
from hf_fastgen.kernels import matmul
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.replay import watching_modes
from hf_fastgen.planning.sharing import Sharing
from hf_fastgen.replay.recorder import checkpoint
from hf_fastgen.replay.replayer import MOST_LANES, thread_state
from hf_fastgen.runner.inputs import StepInputs

MOST_ROWS = 256  # of a joined batch. Each has a row of logits
_WIDEST_LANE = 8  # tokens. Beyond that a product is bound by arithmetic, and gains nothing from company
_LEAST_BYTES = 2**30


def cache_budget(model: torch.nn.Module) -> int:
    """The bytes of keys and values in one pass: 1 GiB, or half as much as the weights."""
    return max(_LEAST_BYTES, sum(weight.nbytes for weight in model.parameters()) // 2)


def _undoably(execute: Callable, passes: list[StepInputs]) -> list[torch.Tensor]:
    restore = checkpoint([tensor for inputs in passes for tensor in tensors_of(inputs.access.state)])
    try:
        return execute(passes)
    except BaseException:
        restore()
        raise


class Sharer:
    def __init__(self, call: Call, how: Sharing, device: torch.device) -> None:
        self._call, self.how, self._device = call, how, device
        self._passes = shared_passes_of(call.model)
        self._member = self._passes.new_member()

    @property
    def company(self) -> int:
        """The other calls that are decoding."""
        return len(self._passes.members - {self._member})

    def run(self, passes: list[StepInputs], model_key: Callable[[], Hashable], execute: Callable) -> list[torch.Tensor]:
        """`model_key` stands for the state of the model. `execute` runs the passes of any calls with the same."""
        if self._member not in self._passes.members:
            self._call.exits.callback(self._passes.leave, self._member)
            self._passes.members.add(self._member)
        if self.company and (load := self._load(passes)) < 1:
            kind = passes[0].shape if self.how == "lanes" else None
            key = self.how, kind, passes[0].flags, model_key(), self._thread_state
            return self._passes.run(self._member, key, passes, load, partial(_undoably, execute))
        self._passes.step_out(self._member)
        return execute(passes)

    def _load(self, passes: list[StepInputs]) -> float:
        """The share of a pass that these take."""
        rows, width = passes[0].shape
        if self.how == "lanes":
            share = len(passes) * rows * width / MOST_LANES if rows * width <= _WIDEST_LANE else 1
        else:
            share = rows / MOST_ROWS if width == len(passes) == 1 else 1
        layers = {id(layer): layer for inputs in passes[:MOST_LANES] for layer in inputs.access.layers}
        return max(share, sum(store.nbytes for layer in layers.values() for store in layer.stores) / self._budget)

    @cached_property
    def _budget(self) -> int:
        return cache_budget(self._call.model)

    @cached_property
    def _thread_state(self) -> tuple:
        """A pass runs in one call's thread, which has to compute as the others' would."""
        return self._device, thread_state(self._device), matmul.current(), *map(id, watching_modes())
