"""`Forward`: runs prepared inputs through the model, or through a recording of it."""

import functools
from typing import Any

import torch

from hf_fastgen.cache.attention import SharedKeys
from hf_fastgen.cache.kv_cache import filled_layers
from hf_fastgen.cache.states import tensors_of
from hf_fastgen.kernels import matmul
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.fallbacks import caches_in
from hf_fastgen.planning.plan import REPLAY, Plan
from hf_fastgen.replay.recorder import Step
from hf_fastgen.replay.replayer import Replayer
from hf_fastgen.runner.inputs import StepInputs, joined
from hf_fastgen.runner.sharing import Sharer
from hf_fastgen.utils import compat

_FIXED_SHAPES = "input_ids", "decoder_input_ids", "position_ids"


class Forward:
    def __init__(self, call: Call, plan: Plan, device: torch.device) -> None:
        self._call, self._device, self.is_rowwise = call, device, plan.is_rowwise
        self._replayer: Replayer | None = None
        if plan.takes(REPLAY):
            modules = [module for _, module in call.modules]
            self._replayer = Replayer(modules, device, plan.has_graphs, plan.has_callbacks)
        self._sharer = plan.sharing and Sharer(call, plan.sharing, device)

    def prefill(self, inputs: StepInputs) -> torch.Tensor:
        """Logits [rows, kept, vocabulary]."""
        self._call.tokens_fed += inputs.shape[0] * inputs.shape[1]
        return self._run(inputs, inputs.access.length)

    def decode(self, inputs: StepInputs, steps_left: int) -> torch.Tensor:
        """The same, for a pass whose shape will come again."""
        return self.decode_each([inputs], steps_left)[0]

    def decode_each(self, passes: list[StepInputs], steps_left: int) -> list[torch.Tensor]:
        """What `decode` gives for each in turn. They may share a pass with other calls'."""
        self._call.tokens_fed += sum(inputs.shape[0] * inputs.shape[1] for inputs in passes)
        if (sharer := self._sharer) is None:
            return self._in_lanes(passes, steps_left)
        execute = self._in_one_batch if sharer.how == "rows" and len(passes) == 1 else self._in_lanes
        return sharer.run(passes, self._model_key, lambda all_passes: execute(all_passes, steps_left))

    def decode_joined(self, passes: list[StepInputs], steps_left: int) -> list[torch.Tensor]:
        """The same for passes of one token a row, which become one batch."""
        if len(passes) == 1:
            return self.decode_each(passes, steps_left)
        self._call.tokens_fed += sum(inputs.shape[0] for inputs in passes)
        return self._in_one_batch(passes, steps_left)

    def _model_key(self) -> object:
        return self._replayer and self._replayer.model_key()

    def _in_one_batch(self, passes: list[StepInputs], steps_left: int) -> list[torch.Tensor]:
        if len(passes) == 1:
            return self._in_lanes(passes, steps_left)
        (logits,) = self._in_lanes([joined(passes)], steps_left)
        return list(logits.split([inputs.shape[0] for inputs in passes]))

    def _in_lanes(self, passes: list[StepInputs], steps_left: int) -> list[torch.Tensor]:
        """Each gets the bits that it gets alone. A recording runs them side by side."""
        if (replayer := self._replayer) is None:
            return [self._run(inputs, inputs.access.length) for inputs in passes]
        logits = replayer.run([self._step(inputs) for inputs in passes], steps_left)
        if replayer.failure is not None:
            self._call.paths[REPLAY], self._replayer = replayer.failure, None
        return logits

    @property
    def is_crowded(self) -> bool:
        """Whether other calls fill the pass, so that a draft would cost about as much as it saves.

        Never where a draft changes the rounding, unless the call allows that.
        """
        sharer = self._sharer
        return sharer is not None and sharer.company >= 2 and (self.is_rowwise or sharer.how == "rows")

    @property
    def is_replaying(self) -> bool:
        return self._replayer is not None and self._replayer.is_ready

    def _run(self, inputs: StepInputs, length: Any) -> torch.Tensor:
        inputs.access.activate(length)
        logits = self._call.model(**inputs.kwargs).logits
        return logits[:, -inputs.kept :].to(self._device, torch.float32)

    def _step(self, inputs: StepInputs) -> Step:
        """Lists what the pass uses of this call, each with the dimensions that may have any size."""
        access, flags = inputs.access, []
        given: list[tuple[Any, tuple[int, ...]]] = []
        for name, value in inputs.kwargs.items():
            value = value.last_hidden_state if name == "encoder_outputs" else value
            if isinstance(value, torch.Tensor):
                given.append((value, () if name in _FIXED_SHAPES else (1,)))
                flags.append((name, value.dtype))
            elif name == compat.CACHE:
                given.append((value, ()))
            else:
                flags.append((name, value))
        for cross in caches_in(inputs.kwargs[compat.CACHE])[1:]:
            for layer in filled_layers(cross):
                is_shared = isinstance(layer.keys, SharedKeys)
                given += [(part, (0, 2) if is_shared else (2,)) for part in (layer.keys, layer.values)]
        state = tensors_of(inputs.access.state)
        given += [(tensor, ()) for tensor in state]
        objects = [*access.layers, *access.by_window.values()]
        layouts = tuple((type(one), one.layout is None) for one in access.by_window.values())
        return Step(
            run=functools.partial(self._run, inputs),
            length=access.length,
            inputs=[value for value, _ in given] + objects,
            varying=[dims for _, dims in given] + [()] * len(objects),
            key=(inputs.shape, inputs.kept, len(given), layouts, matmul.current(), *flags),
            tokens=inputs.shape[0] * inputs.shape[1],
            state=state,
        )
