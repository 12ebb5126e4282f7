"""The ways to feed a batch its next tokens. The plan picks one, and `drafts/` has a third."""

import torch

from hf_fastgen.runtime.cache.shared import SharedCache
from hf_fastgen.runtime.runner.batch import Batch
from hf_fastgen.runtime.runner.feeding import Tally
from hf_fastgen.runtime.runner.forward import Forward
from hf_fastgen.runtime.runner.inputs import InputBuilder, StepInputs
from hf_fastgen.runtime.runner.runner import Passes, Steps
from hf_fastgen.runtime.runner.stock_forward import StockForward
from hf_fastgen.utils.rows import index_of, take


class Feeder:
    """Its methods mean what those of `Runner` do, for the steps after the prompts."""

    def logits(self, batch: Batch, steps_left: int) -> Steps[torch.Tensor]:
        raise NotImplementedError

    def filter(self, batch: Batch, indices: list[int]) -> None:
        raise NotImplementedError

    def prefetched(self, batch: Batch) -> list[tuple[list[int], torch.Tensor]]:
        return []

    def release(self, batch: Batch, indices: list[int]) -> None:
        """These rows have ended, and the cache has to hold their own tokens alone."""


class StockFeeder(Feeder):
    """transformers makes the inputs, so any model and any input will do."""

    def __init__(self, stock: StockForward, cache: SharedCache | None, tally: Tally) -> None:
        self._stock, self._cache, self._tally = stock, cache, tally

    def logits(self, batch: Batch, steps_left: int) -> Steps[torch.Tensor]:
        yield from ()  # such a pass can join no other, so it runs at once
        if self._cache is not None:
            self._cache.prepare(self._cache.ends + 1, 1).activate()
        self._tally.fed += len(batch.rows)
        return self._stock.next(batch.fed(batch.input_ids))

    def filter(self, batch: Batch, indices: list[int]) -> None:
        self._stock.kwargs = take(self._stock.kwargs, index_of(indices, batch.device))


class DirectFeeder(Feeder):
    """We make the inputs, so the pass can be replayed, and shared with other jobs."""

    def __init__(self, build: InputBuilder, forward: Forward) -> None:
        self.build, self.forward, self.cache = build, forward, build.cache

    def inputs(self, batch: Batch) -> StepInputs:
        last_tokens = batch.fed(batch.input_ids[:, -1:])
        return self.build(last_tokens, self.cache.ends + 1, kept=1)

    def logits(self, batch: Batch, steps_left: int) -> Steps[torch.Tensor]:
        (logits,) = yield Passes([self.inputs(batch)], steps_left)
        return logits[:, 0]

    def filter(self, batch: Batch, indices: list[int]) -> None:
        self.build.filter(indices)
