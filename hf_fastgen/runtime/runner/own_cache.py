"""`OwnCacheRunner`: serves one row on a `DynamicCache` that the caller keeps."""

import torch

from hf_fastgen.runtime.runner.batch import Batch
from hf_fastgen.runtime.runner.model_runner import ModelRunner
from hf_fastgen.runtime.runner.runner import Steps

_FEWEST_TOKENS = 3  # that repay moving the cache there and back


class OwnCacheRunner(ModelRunner):
    """The first pass is stock's. The entries then move into a `SharedCache`, and move back when the job ends."""

    def _make_caches(self, device: torch.device, has_repeats: bool) -> None:
        """They are made after the first pass."""

    def _feed_prompts(self, batch: Batch, rows: list[int]) -> tuple[torch.Tensor, torch.Tensor | None]:
        result = super()._feed_prompts(batch, rows)
        if self._feeding.is_direct and self._feeding.max_new_tokens >= _FEWEST_TOKENS:
            super()._make_caches(batch.device, has_repeats=False)
            assert self._shared is not None
            self._shared.take_over(self._length)
            self._feeder = self._plain_feeder()
        return result

    def logits(self, batch: Batch) -> Steps[torch.Tensor]:
        length = self._length
        try:
            return (yield from super().logits(batch))
        except BaseException:
            self._length = length or self._length  # the step's own entries may be half written
            raise

    def close(self) -> None:
        if self._shared is not None:
            self._shared.to_stock(self._length)
