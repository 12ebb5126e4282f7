"""Padded decoder prefixes, each of which has to decode as it would alone.

The loop sees them padded at the left. Most decoders count positions from the first column and take no position ids,
so the model, and the processors that `generate` built, get each length's rows apart and without padding.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import LogitsProcessor

from hf_fastgen.controls.processors.rows import for_rows, is_row_wise
from hf_fastgen.runtime.cache.kv_cache import CacheSlice, assemble, entries_in
from hf_fastgen.runtime.runner.batch import Batch
from hf_fastgen.runtime.runner.model_runner import MakeRunner
from hf_fastgen.runtime.runner.runner import Runner, Steps
from hf_fastgen.utils import compat
from hf_fastgen.utils.rows import index_of, members_of, take


@dataclass
class LengthBucket:
    """The rows whose prefixes have one length."""

    rows: list[int]
    index: torch.Tensor
    prefixes: torch.Tensor  # [rows, length]
    padded_length: int

    def of(self, input_ids: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.prefixes, input_ids[self.index, self.padded_length :]], 1)


def split(
    input_ids: torch.Tensor, mask: torch.Tensor, start_tokens: torch.Tensor
) -> tuple[torch.Tensor, list[LengthBucket]]:
    """`input_ids` with all padding at the left, and its parts. `start_tokens` has one id, or one for each input."""
    starts = start_tokens.reshape(-1).tolist()
    prefixes, moved = [], []
    for row, (ids, flags) in enumerate(zip(input_ids.tolist(), mask.tolist(), strict=True)):
        real = [token for token, flag in zip(ids, flags, strict=True) if flag]
        padding = [token for token, flag in zip(ids, flags, strict=True) if not flag]
        # Stock decides for the whole batch whether to add the start token, and mistakes padding for it.
        start = starts[row * len(starts) // len(input_ids)]
        prefixes.append(real if real[:1] == [start] else [start, *real])
        moved.append((padding + prefixes[-1])[-len(ids) :])
    device = input_ids.device
    parts = [
        LengthBucket(
            rows, index_of(rows, device), torch.tensor([prefixes[row] for row in rows]).to(device), input_ids.shape[1]
        )
        for rows in members_of([len(prefix) for prefix in prefixes])
    ]
    return torch.tensor(moved).to(device), parts


class ByPart(LogitsProcessor):
    """One processor for each part."""

    def __init__(self, parts: list[LengthBucket], processors: list) -> None:
        self._parts, self._processors = parts, processors

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(scores)
        for part, processor in zip(self._parts, self._processors, strict=True):
            result[part.index] = processor(part.of(input_ids), scores[part.index])
        return result


def processors_by_part(
    processors: list, untouched: list, parts: list[LengthBucket], rebuild: Callable[[LengthBucket], list]
) -> list:
    """`rebuild` gives the whole batch's processors as they would be if every prefix had a part's length."""
    size = sum(len(part.rows) for part in parts)
    rebuilt = zip(*(rebuild(part) for part in parts), strict=True)
    return [
        ByPart(parts, [for_rows(version, part.index, size) for version, part in zip(versions, parts, strict=True)])
        if is_row_wise(processor) and not any(processor is other for other in untouched)
        else processor
        for processor, versions in zip(processors, rebuilt, strict=True)
    ]


def runner_for(
    make: MakeRunner, model_type: str, input_ids: torch.Tensor, parts: list[LengthBucket], model_kwargs: dict
) -> Runner:
    """One batch will do where positions are relative, as in T5, unless a start token found no room in `input_ids`."""
    if model_type not in ("t5", "mt5") or any(part.prefixes.shape[1] > part.padded_length for part in parts):
        return BucketedRunner(make, parts, model_kwargs)
    mask = torch.zeros_like(input_ids)
    for part in parts:
        mask[part.index, -part.prefixes.shape[1] :] = 1
    return make(input_ids, {**model_kwargs, "decoder_attention_mask": mask})


class BucketedRunner(Runner):
    """A `ModelRunner` for each part, behind the interface of one."""

    def __init__(self, make: MakeRunner, parts: list[LengthBucket], model_kwargs: dict) -> None:
        self._parts, self._cache = parts, model_kwargs.get(compat.CACHE)
        self._runners = []
        for part in parts:
            kwargs = {name: value for name, value in model_kwargs.items() if name != "decoder_attention_mask"}
            if self._cache is not None:
                kwargs[compat.CACHE] = copy.deepcopy(self._cache)  # it is still empty
            self._runners.append(make(part.prefixes, take(kwargs, part.index)))
        self.cached_tokens = [0] * sum(len(part.rows) for part in parts)
        self._batches = [Batch(part.prefixes, []) for part in parts]
        self._place(list(range(sum(len(part.rows) for part in parts))))

    def _place(self, rows: list[int]) -> None:
        """Find where each bucket's fed rows are among `rows`. A bucket with none is left as it is."""
        index_by_row = {row: i for i, row in enumerate(rows)}
        self._fed = [
            (part, runner, own, [index_by_row[part.rows[row]] for row in own.rows])
            for part, runner, own in zip(self._parts, self._runners, self._batches, strict=True)
            if part.rows[own.rows[0]] in index_by_row
        ]
        indices = [i for *_, indices in self._fed for i in indices]
        self._order = index_of(indices, self._batches[0].device).argsort()

    def logits(self, batch: Batch) -> Steps[torch.Tensor]:
        logits = []
        for part, runner, own, _ in self._fed:
            own.input_ids = part.of(batch.input_ids)
            logits.append((yield from runner.logits(own)))
        return torch.cat(logits)[self._order]

    def reorder(self, parents: list[int]) -> None:
        for _, runner, _, indices in self._fed:
            local = {i: own for own, i in enumerate(indices)}
            runner.reorder([local[parents[i]] for i in indices])

    def filter(self, batch: Batch, indices: list[int]) -> None:
        wanted = set(indices)
        for _, runner, own, old_indices in self._fed:
            kept = [local for local, i in enumerate(old_indices) if i in wanted]
            if 0 < len(kept) < len(old_indices):
                runner.filter(own, kept)
                own.filter(kept)
        self._place([batch.rows[i] for i in indices])

    def outputs(self, batch: Batch) -> dict[str, Any]:
        """The cache has every row, padded at the left."""
        caches = [runner.outputs(own)[compat.CACHE] for runner, own in zip(self._runners, self._batches, strict=True)]
        if self._cache is None:
            return {}
        for name in ("self_attention_cache", "cross_attention_cache"):
            pieces = []
            for part, cache in zip(self._parts, (getattr(cache, name) for cache in caches), strict=True):
                padding = part.padded_length - part.prefixes.shape[1] if name == "self_attention_cache" else 0
                pieces.append(CacheSlice(part.index, entries_in(cache), cache.get_seq_length() + padding))
            assemble(getattr(caches[0], name), pieces, batch.size, max(piece.end for piece in pieces))
        return {compat.CACHE: caches[0]}
