"""`ModelRunner`: a batch in, logits out."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from hf_fastgen.cache.kv_cache import (
    CacheSlice,
    CrossCache,
    KVCache,
    SharedCrossCache,
    StockCache,
    assemble,
    entries_in,
)
from hf_fastgen.cache.shared import SharedCache
from hf_fastgen.cache.states import row_of
from hf_fastgen.engine.batch import Batch
from hf_fastgen.engine.job import Runner
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.fallbacks import caches_in
from hf_fastgen.planning.plan import Plan
from hf_fastgen.runner.feeders import DirectFeeder, Feeder, StockFeeder
from hf_fastgen.runner.forward import Forward
from hf_fastgen.runner.inputs import InputBuilder, StepInputs
from hf_fastgen.runner.prefill import run_prefill, slots_for
from hf_fastgen.runner.stock_forward import StockForward
from hf_fastgen.utils import compat
from hf_fastgen.utils.rows import index_of, members_of

WithDrafts = Callable[[Call, GenerationConfig, Plan, DirectFeeder], DirectFeeder]


class ModelRunner(Runner):
    """Feeds each distinct prompt once, and afterwards only the rows that are kept."""

    can_trim = True

    def __init__(
        self, call: Call, config: GenerationConfig, plan: Plan, model_kwargs: dict[str, Any], with_drafts: WithDrafts
    ) -> None:
        self._call, self._config, self._plan, self._with_drafts = call, config, plan, with_drafts
        self._stock = StockForward(call.model, config, model_kwargs)
        self.is_compiled = self._stock.is_compiled
        self.feeder: Feeder
        self._caches: list[KVCache] = []  # for self-attention, then for cross-attention. Empty if rows have to stay
        self._departed: list[list[CacheSlice]] = [[], []]
        self._shared: SharedCache | None = None
        self._length = 0  # the columns of stock's cache
        self.steps_left = plan.max_new_tokens - 1
        hits = plan.prefill.hits if plan.prefill else []
        self.cached_tokens = [hits[group].length if hits else 0 for group in plan.prompt_of_row]

    def logits(self, batch: Batch) -> torch.Tensor:
        """[fed rows, vocabulary] for the next token."""
        if not self._length:
            return self._prefill(batch)
        self._count_step(batch)
        return self.feeder.logits(batch, self.steps_left)

    def prefetched(self, batch: Batch) -> list[tuple[list[int], torch.Tensor]]:
        return self.feeder.prefetched(batch)

    def next_passes(self, batch: Batch) -> list[StepInputs]:
        assert isinstance(self.feeder, DirectFeeder)
        self._count_step(batch)
        return [self.feeder.inputs(batch)]

    def _count_step(self, batch: Batch) -> None:
        self.steps_left -= 1
        self._length += 1
        self._call.stock_tokens += batch.size
        if self._shared is not None:
            self._shared.forget_uploads()

    def _prefill(self, batch: Batch) -> torch.Tensor:
        plan, device = self._plan, batch.device
        firsts = [rows[0] for rows in members_of(plan.prompt_of_row)]
        has_repeats = len(firsts) < batch.size
        self._length = self._stock.length_after(batch.input_ids)
        self._call.stock_tokens += batch.size * self._length
        self._make_caches(device, has_repeats)
        self.feeder = self._plain_feeder(device)
        logits, logprobs = self._feed_prompts(batch, firsts)
        for cache in self._caches:
            if cache is self._shared or has_repeats:
                cache.fork(plan.prompt_of_row)
        if isinstance(self.feeder, DirectFeeder):
            self.feeder.build.fork(plan.prompt_of_row)
            self.feeder = self._with_drafts(self._call, self._config, plan, self.feeder)
            self.can_join = type(self.feeder) is DirectFeeder and (plan.can_join_rows or plan.is_rowwise)
        index = index_of(plan.prompt_of_row, device) if has_repeats else slice(None)
        self.prompt_logprobs = None if logprobs is None else logprobs[index]
        return logits[index]

    def _plain_feeder(self, device: torch.device) -> Feeder:
        call, plan, cache = self._call, self._plan, self._shared
        if cache is None or plan.mask is None or not plan.is_direct:
            return StockFeeder(call, self._stock, cache)
        build = InputBuilder(call.model, cache, self._stock.constant_inputs(), (~plan.mask).sum(1) - cache.pads)
        return DirectFeeder(build, Forward(call, plan, device))

    def _feed_prompts(self, batch: Batch, firsts: list[int]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The next logits of the rows `firsts`, and their tokens' log-probabilities if those are wanted."""
        plan, shape = self._plan, (len(firsts), self._length)
        wants_logprobs = self._call.settings.options.get("prompt_logprobs", False)
        if plan.prefill is not None and isinstance(self.feeder, DirectFeeder):
            logprobs = torch.zeros(shape, dtype=torch.float32, device=batch.device) if wants_logprobs else None
            return run_prefill(self.feeder, plan.prefill, plan.store_prefix, logprobs), logprobs
        if self._shared is not None:
            self._shared.prepare(np.full(*shape), self._length, mask=plan.mask).activate()
        self._call.tokens_fed += len(firsts) * self._length
        return self._stock.first(batch.input_ids, firsts, plan, wants_logprobs)

    def _make_caches(self, device: torch.device, has_repeats: bool) -> None:
        plan, parts = self._plan, caches_in(self._stock.kwargs.get(compat.CACHE))
        if not (plan.selects_rows and parts):
            return
        if plan.mask is not None:
            pads = (~plan.mask).sum(1) * (plan.prefill is not None)
            slots = None if plan.prefill is None or len(pads) == 1 else slots_for(plan.prefill)
            self._shared = SharedCache(
                parts[0], device, pads, self._length, plan.max_new_tokens, self._config.num_beams, plan.attends_pools,
                slots, keeps_windows=plan.store_prefix is not None,
            )  # fmt: skip
        self._caches = [self._shared or StockCache(parts[0], device)]
        # Each input is padded to the most rows that any has, which must not waste too many.
        repeats = np.bincount(plan.prompt_of_row)
        shares = plan.attends_pools and has_repeats and len(repeats) * repeats.max() <= 2 * len(plan.prompt_of_row)
        self._caches += [(SharedCrossCache if shares else CrossCache)(part, device) for part in parts[1:]]

    def reorder(self, parents: list[int]) -> None:
        """Each fed row takes the history of the one at its entry in `parents`, a beam of the same input."""
        for cache in self._caches:
            cache.reorder(parents)
        if not self._caches:
            self._stock.reorder(parents)

    def filter(self, batch: Batch, indices: list[int]) -> None:
        """Go on with these indices of the batch's fed rows."""
        leaving = sorted(set(range(len(batch.rows))) - set(indices))
        self.release(batch, leaving)
        if self._config.return_dict_in_generate:
            rows = index_of([batch.rows[i] for i in leaving], batch.device)
            for cache, departed in zip(self._caches, self._departed, strict=False):
                length = self._length_of(cache)
                departed.append(CacheSlice(rows, cache.entries(leaving, length), length))
        self.feeder.filter(batch, indices)
        for cache in self._caches:
            cache.filter(indices)

    def trim(self, steps: int) -> None:
        """Take back the last passes, which ran past the end."""
        self._length -= steps
        is_seen = self._config.return_dict_in_generate or self._call.has_custom_cache
        self._stock.trim(steps, crops=is_seen and not self._caches)
        if is_seen and self._caches:
            self._caches[0].trim(self._length)

    def release(self, batch: Batch, indices: list[int]) -> None:
        """These rows have ended. Their replies go to the prefix cache."""
        self.feeder.release(batch, indices)
        plan, cache = self._plan, self._shared
        if plan.store_prefix is None or plan.prefill is None or cache is None or self._config.num_beams > 1:
            return
        for i in indices:
            row, end = batch.rows[i], int(cache.ends[i])
            tokens = np.append(plan.prefill.prompts[plan.prompt_of_row[row]], batch.requests[row].generated)[:end]
            if len(tokens) == end or not cache.state:  # or the state has taken in padding
                read = functools.partial(cache.run, i, end=len(tokens))
                plan.store_prefix(tokens, read, row_of(cache.state, i))

    def _length_of(self, cache: KVCache) -> int:
        return self._length if cache is self._shared else cache.cache.get_seq_length()

    def outputs(self, batch: Batch) -> dict[str, Any]:
        """The keys of stock's output that come from the model. The cache has stock's layout and every row."""
        for cache, departed in zip(self._caches, self._departed, strict=False):
            length = self._length_of(cache) if departed or cache is self._shared else 0
            stock = cache.to_stock(length)
            if departed:
                assemble(stock, [*departed, CacheSlice(batch.index, entries_in(stock), length)], batch.size, length)
        return self._stock.outputs()


MakeRunner = Callable[[torch.Tensor, dict], ModelRunner]  # from `input_ids` and `model_kwargs`
