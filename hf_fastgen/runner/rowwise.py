"""`RowwiseRunner`: each row of a batch gets the very bits that it gets alone."""

import copy
from typing import Any

import torch

from hf_fastgen.engine.batch import Batch
from hf_fastgen.engine.job import Runner
from hf_fastgen.runner.forward import Forward
from hf_fastgen.runner.inputs import StepInputs
from hf_fastgen.runner.model_runner import MakeRunner, ModelRunner
from hf_fastgen.utils import compat
from hf_fastgen.utils.rows import index_of, spread, take, tensors_in


class RowwiseRunner(Runner):
    """A prompt goes through the model alone, in stock's shape. After that the rows' steps share a pass."""

    can_join = True

    def __init__(self, make: MakeRunner, forward: Forward, model_kwargs: dict[str, Any]) -> None:
        self._make, self._forward, self._kwargs = make, forward, model_kwargs
        self._rows: dict[int, tuple[ModelRunner, Batch]] = {}
        self.cached_tokens: list[int] = []

    def logits(self, batch: Batch) -> torch.Tensor:
        if not self.cached_tokens:
            return self._prefill(batch)
        return self.logits_of(batch, self._forward.decode_each(self.next_passes(batch), self.steps_left))

    def next_passes(self, batch: Batch) -> list[StepInputs]:
        passes = []
        for row in (row for row in batch.rows if batch.requests[row].is_live):
            runner, alone = self._rows[row]
            alone.input_ids = batch.input_ids[row : row + 1]
            passes += runner.next_passes(alone)
        self.steps_left = runner.steps_left
        return passes

    def logits_of(self, batch: Batch, results: list[torch.Tensor]) -> torch.Tensor:
        indices = [i for i, row in enumerate(batch.rows) if batch.requests[row].is_live]
        return spread(torch.cat(results)[:, 0], index_of(indices, batch.device), len(batch.rows))

    def _prefill(self, batch: Batch) -> torch.Tensor:
        logits, logprobs, width = [], [], batch.input_ids.shape[1]
        mask = self._kwargs.get("attention_mask")  # `generate` drops one that hides nothing
        for row, length in enumerate([width] * batch.size if mask is None else mask.sum(1).tolist()):
            kwargs = take(self._kwargs, index_of([row], batch.device))
            kwargs |= {name: kwargs[name][..., -length:] for name in tensors_in(kwargs)}
            kwargs[compat.CACHE] = copy.deepcopy(kwargs[compat.CACHE])  # it is still empty
            alone = Batch(batch.input_ids[row : row + 1, -length:], [batch.requests[row]])
            runner = self._make(alone.input_ids, kwargs)  # only now, so that it finds the earlier rows' prefixes
            logits.append(runner.logits(alone))
            self._rows[row] = runner, alone
            self.cached_tokens += runner.cached_tokens
            if runner.prompt_logprobs is not None:
                logprobs.append(torch.nn.functional.pad(runner.prompt_logprobs, (width - length, 0)))
        self.prompt_logprobs = torch.cat(logprobs) if logprobs else None
        return torch.cat(logits)

    def filter(self, batch: Batch, indices: list[int]) -> None:
        self.release(batch, sorted(set(range(len(batch.rows))) - set(indices)))

    def release(self, batch: Batch, indices: list[int]) -> None:
        for i in indices:
            runner, alone = self._rows.pop(batch.rows[i])
            runner.release(alone, [0])
