"""`Forward`: runs prepared inputs through the model, or through a recording of it."""

import contextlib
import functools
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_fastgen.runtime.cache.attention import SharedKeys
from hf_fastgen.runtime.cache.kv_cache import caches_in, filled_layers
from hf_fastgen.runtime.cache.states import tensors_of
from hf_fastgen.runtime.kernels import matmul
from hf_fastgen.runtime.replay.recorder import Step
from hf_fastgen.runtime.replay.replayer import Replayer
from hf_fastgen.runtime.runner.feeding import Tally
from hf_fastgen.runtime.runner.inputs import StepInputs, joined
from hf_fastgen.utils import compat
from hf_fastgen.utils.adapters import RowAdapters

_FIXED_SHAPES = "input_ids", "decoder_input_ids", "position_ids"


class Forward:
    """Serves one job. Each of its passes gives the logits [rows, kept, vocabulary] in float32."""

    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        replayer: Replayer | None,
        adapters: RowAdapters,
        tally: Tally,
    ) -> None:
        self.model, self.device, self.replayer, self.tally = model, device, replayer, tally
        self._adapters = adapters
        self.is_crowded = False  # other jobs fill the passes, so that a draft would cost as much as it saves
        self.prompt_turn: contextlib.AbstractContextManager = contextlib.nullcontext()  # held while prompts are fed

    @property
    def is_replaying(self) -> bool:
        return self.replayer is not None and self.replayer.is_ready

    def prefill(self, inputs: StepInputs) -> torch.Tensor:
        """Runs a pass whose shape will not come again, and so is not worth recording."""
        self.tally.fed += inputs.tokens
        return self._run(inputs, inputs.access.length)

    def in_lanes(self, passes: list[StepInputs], steps_left: int) -> list[torch.Tensor]:
        """Each pass gets the bits that it gets alone. A recording runs them side by side."""
        if self.replayer is None or self.replayer.failure is not None:
            return [self._run(inputs, inputs.access.length) for inputs in passes]
        return self.replayer.run([self._step(inputs) for inputs in passes], steps_left)

    def in_one_batch(self, passes: list[StepInputs], steps_left: int) -> list[torch.Tensor]:
        """Joins passes of one token a row, whose rounding then depends on each other."""
        if len(passes) == 1:
            return self.in_lanes(passes, steps_left)
        (logits,) = self.in_lanes([joined(passes)], steps_left)
        return list(logits.split([inputs.shape[0] for inputs in passes]))

    def _run(self, inputs: StepInputs, length: Any) -> torch.Tensor:
        inputs.access.activate(length)
        logits = self.model(**inputs.kwargs).logits
        return logits[:, -inputs.kept :].to(self.device, torch.float32)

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
        for cross_cache in caches_in(inputs.kwargs[compat.CACHE])[1:]:
            for layer in filled_layers(cross_cache):
                dims = (0, 2) if isinstance(layer.keys, SharedKeys) else (2,)
                given += (layer.keys, dims), (layer.values, dims)
        state = tensors_of(access.state)
        given += [(tensor, ()) for tensor in state]

        objects = [*access.layers, *access.by_window.values()]
        layouts = tuple((type(one), one.layout is None, one.reads_in_place) for one in access.by_window.values())
        settings = matmul.current(), self._adapters.current
        return Step(
            run=functools.partial(self._run, inputs),
            length=access.length,
            inputs=[value for value, _ in given] + objects,
            varying=[dims for _, dims in given] + [()] * len(objects),
            key=(inputs.shape, inputs.kept, len(given), layouts, *settings, *flags),
            tokens=inputs.tokens,
            state=state,
        )
