"""`RowwiseRunner`: each row of a batch gets the very bits that it gets alone."""

import copy
from typing import Any

import torch

from hf_fastgen.runtime.runner.batch import Batch
from hf_fastgen.runtime.runner.model_runner import MakeRunner, ModelRunner
from hf_fastgen.runtime.runner.runner import Passes, Runner, Steps
from hf_fastgen.utils import compat
from hf_fastgen.utils.rows import index_of, spread, take, tensors_in


class RowwiseRunner(Runner):
    """A prompt goes through the model alone, in stock's shape. After that the rows' steps run in lanes."""

    def __init__(self, make_runner: MakeRunner, model_kwargs: dict[str, Any]) -> None:
        self._make_runner, self._kwargs = make_runner, model_kwargs
        self._rows: dict[int, tuple[ModelRunner, Batch]] = {}  # each row's runner, and its batch of one
        self.cached_tokens: list[int] = []

    def logits(self, batch: Batch) -> Steps[torch.Tensor]:
        if not self.cached_tokens:
            return self._prefill(batch)
        live = {i: row for i, row in enumerate(batch.rows) if batch.requests[row].is_live}
        inputs = []
        for row in live.values():
            runner, alone = self._rows[row]
            alone.input_ids = batch.input_ids[row : row + 1]
            inputs.append(runner.next_inputs(alone))
        logits = yield Passes(inputs, runner.steps_left)
        return spread(torch.cat(logits)[:, 0], index_of(list(live), batch.device), len(batch.rows))

    def _prefill(self, batch: Batch) -> torch.Tensor:
        logits, logprobs, width = [], [], batch.input_ids.shape[1]
        mask = self._kwargs.get("attention_mask")  # `generate` drops one that hides nothing
        lengths = [width] * batch.size if mask is None else mask.sum(1).tolist()
        for row, length in enumerate(lengths):
            kwargs = take(self._kwargs, index_of([row], batch.device))
            kwargs |= {name: kwargs[name][..., -length:] for name in tensors_in(kwargs)}
            kwargs[compat.CACHE] = copy.deepcopy(kwargs[compat.CACHE])  # it is still empty
            alone = Batch(batch.input_ids[row : row + 1, -length:], [batch.requests[row]])
            # Only now, so that it finds the prefixes of the earlier rows.
            runner = self._make_runner(alone.input_ids, kwargs)
            logits.append(runner.prefill(alone))
            self._rows[row] = runner, alone
            self.cached_tokens += runner.cached_tokens
            if runner.prompt_logprobs is not None:
                logprobs.append(torch.nn.functional.pad(runner.prompt_logprobs, (width - length, 0)))
        self.prompt_logprobs = torch.cat(logprobs) if logprobs else None
        return torch.cat(logits)

    def filter(self, batch: Batch, indices: list[int]) -> None:
        self.release(batch, batch.others(indices))

    def release(self, batch: Batch, indices: list[int]) -> None:
        for i in indices:
            runner, alone = self._rows.pop(batch.rows[i])
            runner.release(alone, [0])
