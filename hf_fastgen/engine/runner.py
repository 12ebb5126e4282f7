"""Feeds the model: each distinct prompt once, and afterwards only the rows that are kept."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import EncoderDecoderCache, GenerationConfig, PreTrainedModel

from hf_fastgen.cache.stores import CacheSlice, GroupStore, RowStore, SlotStore, assemble, entries_in
from hf_fastgen.engine.batch import Batch
from hf_fastgen.utils import compat
from hf_fastgen.utils.rows import groups_of, index_of, members_of, take, tensors_in

# Every sample attends over its group's slots. Once those outnumber its own tokens this many times, copies are quicker.
_MOST_SLOTS_PER_TOKEN = 8
_DECODER_TRACES = {"attentions": "output_attentions", "hidden_states": "output_hidden_states"}
_SEQ2SEQ_TRACES = {
    "decoder_attentions": "output_attentions",
    "cross_attentions": "output_attentions",
    "decoder_hidden_states": "output_hidden_states",
}


@dataclass(frozen=True)
class Freedom:
    """What may be done to a call without changing its answer."""

    selects_rows: bool
    shares_cache: bool


class ModelRunner:
    def __init__(
        self,
        model: PreTrainedModel,
        config: GenerationConfig,
        input_ids: torch.Tensor,
        model_kwargs: dict,
        freedom: Freedom,
    ) -> None:
        self._model, self._config, self._kwargs, self._freedom = model, config, dict(model_kwargs), freedom
        self._batch_size, self._device = len(input_ids), input_ids.device
        self._stores: list[RowStore] = []  # for self-attention, then for cross-attention
        self._departed: list[list[CacheSlice]] = [[], []]
        self._forward: Any = None
        self.is_compiled = False
        traces = _SEQ2SEQ_TRACES if model.config.is_encoder_decoder else _DECODER_TRACES
        is_returned = config.return_dict_in_generate
        self._traces: dict[str, tuple] = {
            key: () for key, flag in traces.items() if is_returned and getattr(config, flag)
        }

    def logits(self, batch: Batch) -> torch.Tensor:
        """[fed rows, vocabulary] for the next token."""
        if self._forward is None:
            return self._run_prompts(batch.input_ids)
        if self._slots is not None and self._slots.occupied > _MOST_SLOTS_PER_TOKEN * self._slots.length:
            self._stores[0] = self._slots.unshare()
        for store in self._stores:
            store.before_step()
        fed = batch.fed(batch.input_ids)
        return self._absorb(compat.next_forward(self._model, self._forward, fed, self._kwargs))

    def _run_prompts(self, input_ids: torch.Tensor) -> torch.Tensor:
        model, config = self._model, self._config
        self.is_compiled = config.num_beams == 1 and model._valid_auto_compile_criteria(self._kwargs, config)
        self._forward = model.get_compiled_call(config.compile_config) if self.is_compiled else model
        if not self._freedom.selects_rows:
            return self._absorb(compat.first_forward(model, input_ids, config, self._kwargs))

        repeats = max(config.num_beams, config.num_return_sequences)
        groups = groups_of([input_ids, *tensors_in(self._kwargs).values()], repeats)
        members = members_of(groups)
        has_repeats = len(members) < len(groups)
        encoded = {name: self._kwargs[name] for name in ("encoder_outputs",) if name in self._kwargs}
        if has_repeats:
            firsts = index_of([rows[0] for rows in members], self._device)
            input_ids, self._kwargs = input_ids[firsts], take(self._kwargs, firsts)
        logits = self._absorb(compat.first_forward(model, input_ids, config, self._kwargs))

        # A group has as many seats as the largest one, which must not waste too many.
        is_shared = (
            self._freedom.shares_cache and has_repeats and len(members) * max(map(len, members)) <= 2 * len(groups)
        )
        self._lay_out(groups, is_shared)
        if not has_repeats:
            return logits
        index = index_of(groups, self._device)
        self._kwargs = {**take({**self._kwargs, **dict.fromkeys(encoded)}, index), **encoded}
        return logits[index]

    def _lay_out(self, groups: list[int], is_shared: bool) -> None:
        if (cache := self._kwargs.get(compat.CACHE)) is None:
            return
        is_seq2seq = isinstance(cache, EncoderDecoderCache)
        own = cache.self_attention_cache if is_seq2seq else cache
        mask = self._kwargs.get("decoder_attention_mask" if is_seq2seq else "attention_mask")
        self._stores = [
            SlotStore(own, groups, self._device, mask) if is_shared else RowStore(own, groups, self._device)
        ]
        if is_seq2seq:
            self._stores.append(
                (GroupStore if is_shared else RowStore)(cache.cross_attention_cache, groups, self._device)
            )

    def _absorb(self, outputs: Any) -> torch.Tensor:
        is_seq2seq = self._model.config.is_encoder_decoder
        self._kwargs = self._model._update_model_kwargs_for_generation(
            outputs, self._kwargs, is_encoder_decoder=is_seq2seq
        )
        for key in self._traces:
            self._traces[key] += (getattr(outputs, key),)
        # Beam search only reads the logits, but a view would keep those of all positions alive.
        is_copied = self._config.num_beams == 1 or self._config.output_logits or outputs.logits.shape[1] > 1
        return outputs.logits[:, -1].to(self._device, torch.float32, copy=bool(is_copied))

    @property
    def _slots(self) -> SlotStore | None:
        return self._stores[0] if self._stores and isinstance(self._stores[0], SlotStore) else None

    def reorder(self, places: list[int]) -> None:
        """Each fed row takes the history of the one at its entry in `places`, a row of the same input."""
        parents = index_of(places, self._device)
        if self._stores:
            self._stores[0].reorder(parents)  # cross-attention is the same for all beams of an input
        elif (name := self._cache_name(compat.REORDERED_CACHES)) and hasattr(self._model, "_reorder_cache"):
            self._kwargs[name] = self._model._reorder_cache(self._kwargs[name], parents)
        elif name and not hasattr(self._kwargs[name], "reorder_cache"):
            raise ValueError(f"{type(self._model).__name__} has a cache that beam search cannot reorder.")
        elif name:
            self._kwargs[name].reorder_cache(parents)
        if self._slots is not None:
            self._slots.occupied = int(self._slots.slots_in_use())

    def filter(self, batch: Batch, places: list[int]) -> None:
        """Go on with these places of `rows`."""
        if self._config.return_dict_in_generate:
            self._set_aside(batch, sorted(set(range(len(batch.rows))) - set(places)))
        index = index_of(places, self._device)
        self._kwargs = take(self._kwargs, index)
        for store in self._stores:
            store.filter(places)

    def _set_aside(self, batch: Batch, places: list[int]) -> None:
        index = index_of(places, self._device)
        for store, pieces in zip(self._stores, self._departed, strict=False):
            pieces.append(CacheSlice(batch.index[index], store.entries(index), store.cache.get_seq_length()))

    def _cache_name(self, names: list[str]) -> str | None:
        return next((name for name in names if self._kwargs.get(name) is not None), None)

    def outputs(self, batch: Batch) -> dict[str, Any]:
        """The keys of stock's output that come from the model. The cache has stock's layout and every row."""
        for store, departed in zip(self._stores, self._departed, strict=False):
            cache = store.unshare().cache
            if departed:
                length = cache.get_seq_length()
                assemble(
                    cache, [*departed, CacheSlice(batch.index, entries_in(cache), length)], self._batch_size, length
                )
        outputs = {**self._traces, compat.CACHE: self._kwargs.get(self._cache_name(compat.RETURNED_CACHES) or "")}
        if self._model.config.is_encoder_decoder:
            for key, flag in _DECODER_TRACES.items():
                if getattr(self._config, flag):
                    outputs[f"encoder_{key}"] = self._kwargs["encoder_outputs"].get(key)
        return outputs
