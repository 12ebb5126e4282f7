"""The ways to feed a batch its next tokens. The plan picks one, and `drafts/` has a third."""

import torch

from hf_fastgen.cache.shared import SharedCache
from hf_fastgen.engine.batch import Batch
from hf_fastgen.planning.call import Call
from hf_fastgen.runner.forward import Forward
from hf_fastgen.runner.inputs import InputBuilder, StepInputs
from hf_fastgen.runner.stock_forward import StockForward
from hf_fastgen.utils.rows import index_of, take


class Feeder:
    def logits(self, batch: Batch, steps_left: int) -> torch.Tensor:
        """[fed rows, vocabulary] for the next token."""
        raise NotImplementedError

    def filter(self, batch: Batch, indices: list[int]) -> None:
        """Go on with these indices of the batch's fed rows."""
        raise NotImplementedError

    def prefetched(self, batch: Batch) -> list[tuple[list[int], torch.Tensor]]:
        return []

    def release(self, batch: Batch, indices: list[int]) -> None:
        """These rows have ended, and the cache has to hold their own tokens alone."""


class StockFeeder(Feeder):
    """transformers makes the inputs, so any model and any input will do."""

    def __init__(self, call: Call, stock: StockForward, cache: SharedCache | None) -> None:
        self._call, self._stock, self._cache = call, stock, cache

    def logits(self, batch: Batch, steps_left: int) -> torch.Tensor:
        if self._cache is not None:
            self._cache.prepare(self._cache.ends + 1, 1).activate()
        self._call.tokens_fed += len(batch.rows)
        return self._stock.next(batch.fed(batch.input_ids))

    def filter(self, batch: Batch, indices: list[int]) -> None:
        self._stock.kwargs = take(self._stock.kwargs, index_of(indices, batch.device))


class DirectFeeder(Feeder):
    """We make the inputs, so the pass can be replayed."""

    def __init__(self, build: InputBuilder, forward: Forward) -> None:
        self.build, self.forward, self.cache = build, forward, build.cache

    def inputs(self, batch: Batch) -> StepInputs:
        return self.build(batch.fed(batch.input_ids[:, -1:]), self.cache.ends + 1, kept=1)

    def logits(self, batch: Batch, steps_left: int) -> torch.Tensor:
        return self.forward.decode(self.inputs(batch), steps_left)[:, 0]

    def filter(self, batch: Batch, indices: list[int]) -> None:
        self.build.filter(indices)
