"""`ModelRunner`: the usual runner, which owns a job's caches."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from hf_fastgen.runtime.cache.kv_cache import (
    CacheSlice,
    CrossCache,
    KVCache,
    SharedCrossCache,
    StockCache,
    assemble,
    caches_in,
    entries_in,
)
from hf_fastgen.runtime.cache.shared import SharedCache
from hf_fastgen.runtime.cache.states import row_of
from hf_fastgen.runtime.runner.batch import Batch
from hf_fastgen.runtime.runner.feeders import DirectFeeder, Feeder, StockFeeder
from hf_fastgen.runtime.runner.feeding import Feeding
from hf_fastgen.runtime.runner.forward import Forward
from hf_fastgen.runtime.runner.inputs import InputBuilder, StepInputs
from hf_fastgen.runtime.runner.prefill import run_prefill, slots_for
from hf_fastgen.runtime.runner.runner import Runner, Steps
from hf_fastgen.runtime.runner.stock_forward import StockForward
from hf_fastgen.utils import compat
from hf_fastgen.utils.rows import index_of, members_of


class ModelRunner(Runner):
    """Feeds each distinct prompt once, and afterwards only the rows that are kept."""

    can_trim = True

    def __init__(
        self,
        forward: Forward,
        config: GenerationConfig,
        feeding: Feeding,
        model_kwargs: dict[str, Any],
        add_drafts: Callable[[DirectFeeder], DirectFeeder] | None = None,
    ) -> None:
        self._forward, self._config, self._feeding, self._add_drafts = forward, config, feeding, add_drafts
        self._stock = StockForward(forward.model, config, model_kwargs)
        self._feeder: Feeder
        self._caches: list[KVCache] = []  # for self-attention, then for cross-attention. Empty if rows have to stay
        self._departed: list[list[CacheSlice]] = [[], []]  # of rows that have left, if the caches are returned
        self._shared: SharedCache | None = None  # the first of those caches, if it is ours
        self._length = 0  # the columns of stock's cache
        self.is_compiled = self._stock.is_compiled
        self.steps_left = feeding.max_new_tokens - 1
        hits = feeding.prefill.hits if feeding.prefill else []
        self.cached_tokens = [hits[prompt].length if hits else 0 for prompt in feeding.prompt_of_row]

    def logits(self, batch: Batch) -> Steps[torch.Tensor]:
        if not self._length:
            return self.prefill(batch)
        self._begin_step(batch)
        with self._feeding.adapters.serving(batch.rows):
            return (yield from self._feeder.logits(batch, self.steps_left))

    def next_inputs(self, batch: Batch) -> StepInputs:
        """Stands in for `logits`, for a runner that asks for several such passes at once."""
        assert isinstance(self._feeder, DirectFeeder)
        self._begin_step(batch)
        return self._feeder.inputs(batch)

    def prefetched(self, batch: Batch) -> list[tuple[list[int], torch.Tensor]]:
        return self._feeder.prefetched(batch)

    def _begin_step(self, batch: Batch) -> None:
        self.steps_left -= 1
        self._length += 1
        self._forward.tally.stock += batch.size
        if self._shared is not None:
            self._shared.forget_uploads()

    def prefill(self, batch: Batch) -> torch.Tensor:
        """Feeds the prompts, and returns the logits [rows, vocabulary] of the first token."""
        prompt_of_row = self._feeding.prompt_of_row
        first_rows = [rows[0] for rows in members_of(prompt_of_row)]
        has_repeats = len(first_rows) < batch.size
        self._length = self._stock.length_after(batch.input_ids)
        self._forward.tally.stock += batch.size * self._length
        self._make_caches(batch.device, has_repeats)
        self._feeder = self._plain_feeder()
        with self._forward.prompt_turn:
            logits, logprobs = self._feed_prompts(batch, first_rows)

        for cache in self._caches:
            if cache is self._shared or has_repeats:
                cache.fork(prompt_of_row)
        if isinstance(self._feeder, DirectFeeder):
            self._feeder.build.fork(prompt_of_row)
            if self._feeding.media and (positions := self._stock.next_image_positions()) is not None:
                self._feeder.build.continue_at(positions)
            if self._add_drafts is not None:
                self._feeder = self._add_drafts(self._feeder)
        index = index_of(prompt_of_row, batch.device) if has_repeats else slice(None)
        self.prompt_logprobs = None if logprobs is None else logprobs[index]
        return logits[index]

    def _plain_feeder(self) -> Feeder:
        feeding, cache = self._feeding, self._shared
        if cache is None or feeding.mask is None or not feeding.is_direct:
            return StockFeeder(self._stock, cache, self._forward.tally)
        fed_padding = (~feeding.mask).sum(1) - cache.pads
        build = InputBuilder(self._forward.model, cache, self._stock.constant_inputs(), fed_padding)
        return DirectFeeder(build, self._forward)

    def _feed_prompts(self, batch: Batch, rows: list[int]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The next logits of those rows, and their tokens' log-probabilities if they are wanted."""
        feeding, shape = self._feeding, (len(rows), self._length)
        if feeding.prefill is not None and isinstance(self._feeder, DirectFeeder):
            logprobs = None
            if feeding.wants_prompt_logprobs:
                logprobs = torch.zeros(shape, dtype=torch.float32, device=batch.device)
            return run_prefill(self._feeder, feeding.prefill, logprobs), logprobs
        if self._shared is not None:
            self._shared.prepare(np.full(*shape), self._length, mask=feeding.mask).activate()
        self._forward.tally.fed += len(rows) * self._length
        with feeding.adapters.serving(rows):
            return self._stock.first(batch.input_ids, rows, feeding)

    def _make_caches(self, device: torch.device, has_repeats: bool) -> None:
        feeding, stock_caches = self._feeding, caches_in(self._stock.kwargs.get(compat.CACHE))
        if not (feeding.selects_rows and stock_caches):
            return
        own, *cross = stock_caches
        if feeding.mask is not None:
            self._shared = self._shared_cache(own, device, feeding.mask)
        # Each input is padded to the most rows that any has, which must not waste too many.
        repeats = np.bincount(feeding.prompt_of_row)
        is_even = len(repeats) * repeats.max() <= 2 * len(feeding.prompt_of_row)
        cross_kind = SharedCrossCache if feeding.attends_pools and has_repeats and is_even else CrossCache
        self._caches = [self._shared or StockCache(own, device), *(cross_kind(cache, device) for cache in cross)]

    def _shared_cache(self, stock: Any, device: torch.device, mask: np.ndarray) -> SharedCache:
        feeding, prefill = self._feeding, self._feeding.prefill
        unfed_padding = np.zeros(len(mask), np.int64) if prefill is None else (~mask).sum(1)
        return SharedCache(
            stock,
            device,
            unfed_padding,
            self._length,
            feeding.max_new_tokens,
            self._config.num_beams,
            feeding.attends_pools,
            prompt_slots=slots_for(prefill) if prefill and len(mask) > 1 else None,
            keeps_windows=prefill is not None and prefill.store is not None,
        )

    def reorder(self, parents: list[int]) -> None:
        for cache in self._caches:
            cache.reorder(parents)
        if not self._caches:
            self._stock.reorder(parents)

    def filter(self, batch: Batch, indices: list[int]) -> None:
        leaving = batch.others(indices)
        self.release(batch, leaving)
        if self._config.return_dict_in_generate:
            rows = index_of([batch.rows[i] for i in leaving], batch.device)
            for cache, departed in zip(self._caches, self._departed, strict=False):
                length = self._length_of(cache)
                departed.append(CacheSlice(rows, cache.entries(leaving, length), length))
        self._feeder.filter(batch, indices)
        for cache in self._caches:
            cache.filter(indices)

    def trim(self, steps: int) -> None:
        self._length -= steps
        caller_sees_cache = self._config.return_dict_in_generate or self._feeding.has_custom_cache
        self._stock.trim(steps, crops=caller_sees_cache and not self._caches)
        if caller_sees_cache and self._caches:
            self._caches[0].trim(self._length)

    def release(self, batch: Batch, indices: list[int]) -> None:
        """The replies of these rows go to the prefix cache."""
        self._feeder.release(batch, indices)
        feeding, prefill, cache = self._feeding, self._feeding.prefill, self._shared
        if prefill is None or prefill.store is None or cache is None or self._config.num_beams > 1:
            return
        for i in indices:
            row, end = batch.rows[i], int(cache.ends[i])
            prompt = prefill.prompts[feeding.prompt_of_row[row]]
            tokens = np.append(prompt, batch.requests[row].generated)[:end]
            if len(tokens) == end or not cache.state:  # or the state has taken in padding
                read = functools.partial(cache.run, i, end=len(tokens))
                prefill.store(feeding.adapters.salted(row, tokens), read, row_of(cache.state, i))

    def _length_of(self, cache: KVCache) -> int:
        return self._length if cache is self._shared else cache.cache.get_seq_length()

    def outputs(self, batch: Batch) -> dict[str, Any]:
        """The cache among them has stock's layout and every row."""
        for cache, departed in zip(self._caches, self._departed, strict=False):
            length = self._length_of(cache) if departed or cache is self._shared else 0
            stock = cache.to_stock(length)
            if departed:
                remaining = CacheSlice(batch.index, entries_in(stock), length)
                assemble(stock, [*departed, remaining], batch.size, length)
        return self._stock.outputs()


MakeRunner = Callable[[torch.Tensor, dict], ModelRunner]  # from `input_ids` and `model_kwargs`
