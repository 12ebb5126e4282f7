"""`ModelRunner`: a batch in, logits out."""

import functools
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
from hf_fastgen.engine.drafts import Speculator, speculator_for
from hf_fastgen.engine.forward import Forward
from hf_fastgen.engine.prefill import run_prefill, slots_for
from hf_fastgen.engine.stock_forward import StockForward
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.fallbacks import caches_in
from hf_fastgen.planning.plan import DRAFTS, Plan
from hf_fastgen.utils import compat
from hf_fastgen.utils.rows import index_of, members_of, take


class ModelRunner:
    """Feeds each distinct prompt once, and afterwards only the rows that are kept."""

    def __init__(self, call: Call, config: GenerationConfig, plan: Plan, model_kwargs: dict[str, Any]) -> None:
        self._call, self._config, self._plan = call, config, plan
        self._stock = StockForward(call.model, config, model_kwargs)
        self.is_compiled = self._stock.is_compiled
        self.prompt_logprobs: torch.Tensor | None = None  # [rows, length]
        self._caches: list[KVCache] = []  # for self-attention, then for cross-attention. Empty if rows have to stay
        self._departed: list[list[CacheSlice]] = [[], []]
        self._shared: SharedCache | None = None
        self._forward: Forward | None = None
        self._speculator: Speculator | None = None
        self._length = 0  # the columns of stock's cache

    def logits(self, batch: Batch) -> torch.Tensor:
        """[fed rows, vocabulary] for the next token."""
        if not self._length:
            return self._prefill(batch)
        self._length += 1
        self._call.stock_tokens += batch.size
        if self._speculator is not None:
            return self._speculator.logits(batch)
        if self._forward is not None:
            return self._forward(batch.fed(batch.input_ids[:, -1:]), self._forward.cache.ends + 1, 1)[:, 0]
        if self._shared is not None:
            self._shared.prepare(self._shared.ends + 1, 1)
        self._call.tokens_fed += len(batch.rows)
        return self._stock.next(batch.fed(batch.input_ids))

    def _prefill(self, batch: Batch) -> torch.Tensor:
        plan, stock, device = self._plan, self._stock, batch.device
        firsts = [rows[0] for rows in members_of(plan.groups)]
        self._length = stock.length_after(batch.input_ids)
        self._call.stock_tokens += batch.size * self._length
        self._make_caches(device, len(firsts) < batch.size)
        wants_logprobs = self._call.settings.options.get("prompt_logprobs", False)
        if plan.prefill is not None and self._forward is not None:
            logprobs = (
                torch.zeros(len(firsts), self._length, dtype=torch.float32, device=device) if wants_logprobs else None
            )
            logits = run_prefill(self._forward, plan.prefill, plan.store_prefix, logprobs)
        else:
            if self._shared is not None:
                self._shared.prepare(np.full(len(firsts), self._length), self._length, mask=plan.mask)
            self._call.tokens_fed += len(firsts) * self._length
            logits, logprobs = stock.first(batch.input_ids, firsts, plan, wants_logprobs)

        for cache in self._caches:
            if cache is self._shared or len(firsts) < batch.size:
                cache.fork(plan.groups)
        if self._forward is not None:
            self._forward.skipped = self._forward.skipped[plan.groups]
            if plan.takes(DRAFTS):
                self._speculator = speculator_for(self._call, self._config, plan, self._forward)
        index = index_of(plan.groups, device) if len(firsts) < batch.size else slice(None)
        self.prompt_logprobs = None if logprobs is None else logprobs[index]
        return logits[index]

    def _make_caches(self, device: torch.device, has_repeats: bool) -> None:
        plan, parts = self._plan, caches_in(self._stock.kwargs.get(compat.CACHE))
        if not (plan.selects_rows and parts):
            return
        if plan.mask is not None:
            padding = (~plan.mask).sum(1)
            pads = padding * (plan.prefill is not None)
            slots = None if plan.prefill is None or len(padding) == 1 else slots_for(plan.prefill)
            self._shared = SharedCache(
                parts[0], device, pads, self._length, plan.max_new_tokens, self._config.num_beams, plan.is_folded,
                slots, keeps_windows=plan.store_prefix is not None,
            )  # fmt: skip
            if plan.is_direct:
                self._forward = Forward(self._call, self._shared, self._stock.constant_inputs(), padding - pads)
        self._caches = [self._shared or StockCache(parts[0], device)]
        # A group has as many seats as the largest one, which must not waste too many.
        seats = np.bincount(plan.groups)
        shares = plan.is_folded and has_repeats and len(seats) * seats.max() <= 2 * len(plan.groups)
        self._caches += [(SharedCrossCache if shares else CrossCache)(part, device) for part in parts[1:]]

    def reorder(self, parents: list[int]) -> None:
        """Each fed row takes the history of the one at its entry in `parents`, a beam of the same input."""
        for cache in self._caches:
            cache.reorder(parents)
        if not self._caches:
            self._stock.reorder(parents)

    def filter(self, batch: Batch, places: list[int]) -> None:
        """Go on with these places of the batch's fed rows."""
        leaving = sorted(set(range(len(batch.rows))) - set(places))
        self.release(batch, leaving)
        if self._config.return_dict_in_generate:
            rows = index_of([batch.rows[place] for place in leaving], batch.device)
            for cache, departed in zip(self._caches, self._departed, strict=False):
                length = self._length_of(cache)
                departed.append(CacheSlice(rows, cache.entries(leaving, length), length))
        index = index_of(places, batch.device)
        if self._forward is None:
            self._stock.kwargs = take(self._stock.kwargs, index)
        else:
            self._forward.inputs, self._forward.skipped = (
                take(self._forward.inputs, index),
                self._forward.skipped[places],
            )
        for cache in self._caches:
            cache.filter(places)

    def trim(self, steps: int) -> None:
        """Take back the last passes, which ran past the end."""
        self._length -= steps
        is_seen = self._config.return_dict_in_generate or self._call.has_own_cache
        self._stock.trim(steps, crops=is_seen and not self._caches)
        if is_seen and self._caches:
            self._caches[0].trim(self._length)

    def release(self, batch: Batch, places: list[int]) -> None:
        """These rows have ended. Their replies go to the prefix cache."""
        if self._speculator is not None:
            self._speculator.settle(batch, places)
        plan, cache = self._plan, self._shared
        if plan.store_prefix is None or plan.prefill is None or cache is None or self._config.num_beams > 1:
            return
        for place in places:
            row, end = batch.rows[place], int(cache.ends[place])
            tokens = np.append(plan.prefill.prompts[plan.groups[row]], batch.generated[row])[:end]
            if len(tokens) == end or not cache.state:  # or the state has taken in padding
                read = functools.partial(cache.run, place, end=len(tokens))
                plan.store_prefix(tokens, read, row_of(cache.state, place))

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
