"""`RowwiseRunner`: each row of a batch gets the very bits that it gets alone."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from hf_fastgen.runner.batch import Batch
from hf_fastgen.runner.forward import Forward
from hf_fastgen.runner.model_runner import ModelRunner
from hf_fastgen.utils import compat
from hf_fastgen.utils.rows import index_of, spread, take, tensors_in

MakeRunner = Callable[[torch.Tensor, dict], ModelRunner]  # from `input_ids` and `model_kwargs`


class RowwiseRunner:
    """A prompt goes through the model alone, in stock's shape. After that the rows' steps share a pass."""

    is_compiled = False

    def __init__(self, make: MakeRunner, forward: Forward, model_kwargs: dict[str, Any]) -> None:
        self._make, self._forward, self._kwargs = make, forward, model_kwargs
        self._rows: dict[int, tuple[ModelRunner, Batch]] = {}
        self.prompt_logprobs: torch.Tensor | None = None
        self.cached_tokens: list[int] = []

    def logits(self, batch: Batch) -> torch.Tensor:
        if not self.cached_tokens:
            return self._prefill(batch)
        places = [place for place, row in enumerate(batch.rows) if batch.is_live[row]]
        passes = []
        for row in (batch.rows[place] for place in places):
            runner, alone = self._rows[row]
            alone.input_ids = batch.input_ids[row : row + 1]
            passes.append(runner.next_inputs(alone))
        logits = torch.cat(self._forward.decode_each(passes, runner.steps_left))[:, 0]
        return spread(logits, index_of(places, batch.device), len(batch.rows))

    def _prefill(self, batch: Batch) -> torch.Tensor:
        logits, logprobs, width = [], [], batch.input_ids.shape[1]
        for row, length in enumerate(self._kwargs["attention_mask"].sum(1).tolist()):
            kwargs = take(self._kwargs, index_of([row], batch.device))
            kwargs |= {name: kwargs[name][..., -length:] for name in tensors_in(kwargs)}
            kwargs[compat.CACHE] = copy.deepcopy(kwargs[compat.CACHE])  # it is still empty
            alone = Batch(batch.input_ids[row : row + 1, -length:])
            alone.generated = [batch.generated[row]]
            runner = self._make(alone.input_ids, kwargs)  # only now, so that it finds the earlier rows' prefixes
            logits.append(runner.logits(alone))
            self._rows[row] = runner, alone
            self.cached_tokens += runner.cached_tokens
            if runner.prompt_logprobs is not None:
                logprobs.append(torch.nn.functional.pad(runner.prompt_logprobs, (width - length, 0)))
        self.prompt_logprobs = torch.cat(logprobs) if logprobs else None
        return torch.cat(logits)

    def reorder(self, parents: list[int]) -> None:
        raise NotImplementedError("Stock runs beams as a batch, so they never come here.")

    def filter(self, batch: Batch, places: list[int]) -> None:
        self.release(batch, sorted(set(range(len(batch.rows))) - set(places)))

    def release(self, batch: Batch, places: list[int]) -> None:
        for place in places:
            runner, alone = self._rows.pop(batch.rows[place])
            runner.release(alone, [0])

    def outputs(self, batch: Batch) -> dict[str, Any]:
        """It serves a pipeline, whose results hold no cache."""
        return {}
