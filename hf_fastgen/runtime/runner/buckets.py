"""Padded decoder prefixes, each of which has to decode as it would alone.

The loop sees them padded at the left. Most decoders count positions from the first column and take no position ids,
so the model, and the processors that `generate` built, get each length's rows apart and without padding.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import LogitsProcessor

from hf_fastgen.controls.processors.rows import for_rows, is_among, is_row_wise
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
    index: torch.Tensor  # the same rows, on the device
    prefixes: torch.Tensor  # [rows, length]
    padded_length: int

    def of(self, input_ids: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.prefixes, input_ids[self.index, self.padded_length :]], 1)


def split_by_length(
    input_ids: torch.Tensor, mask: torch.Tensor, start_tokens: torch.Tensor
) -> tuple[torch.Tensor, list[LengthBucket]]:
    """Returns `input_ids` with all padding at the left, and its buckets. `start_tokens` has one id, or one an input."""
    starts = start_tokens.reshape(-1).tolist()
    prefixes, moved = [], []
    for row, (ids, flags) in enumerate(zip(input_ids.tolist(), mask.tolist(), strict=True)):
        real = [token for token, flag in zip(ids, flags, strict=True) if flag]
        padding = [token for token, flag in zip(ids, flags, strict=True) if not flag]
        # Stock decides for the whole batch whether to add the start token, and mistakes padding for it.
        start = starts[row * len(starts) // len(input_ids)]
        prefixes.append(real if real[:1] == [start] else [start, *real])
        moved.append((padding + prefixes[-1])[-len(ids) :])
    device, buckets = input_ids.device, []
    for rows in members_of([len(prefix) for prefix in prefixes]):
        unpadded = torch.tensor([prefixes[row] for row in rows]).to(device)
        buckets.append(LengthBucket(rows, index_of(rows, device), unpadded, input_ids.shape[1]))
    return torch.tensor(moved).to(device), buckets


class ByBucket(LogitsProcessor):
    """Runs one processor for each bucket, on that bucket's rows without their padding."""

    def __init__(self, buckets: list[LengthBucket], processors: list) -> None:
        self._buckets, self._processors = buckets, processors

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(scores)
        for bucket, processor in zip(self._buckets, self._processors, strict=True):
            result[bucket.index] = processor(bucket.of(input_ids), scores[bucket.index])
        return result


def processors_by_bucket(
    processors: list, untouched: list, buckets: list[LengthBucket], rebuild: Callable[[LengthBucket], list]
) -> list:
    """`rebuild` gives the whole batch's processors as they would be if every prefix had a bucket's length."""
    size = sum(len(bucket.rows) for bucket in buckets)
    rebuilt = zip(*map(rebuild, buckets), strict=True)
    result = []
    for processor, versions in zip(processors, rebuilt, strict=True):
        if is_row_wise(processor) and not is_among(processor, untouched):
            pairs = zip(versions, buckets, strict=True)
            processor = ByBucket(buckets, [for_rows(version, bucket.index, size) for version, bucket in pairs])
        result.append(processor)
    return result


def runner_for(
    make: MakeRunner, model_type: str, input_ids: torch.Tensor, buckets: list[LengthBucket], model_kwargs: dict
) -> Runner:
    """One batch will do where positions are relative, as in T5, unless a start token found no room in `input_ids`."""
    if model_type not in ("t5", "mt5") or any(bucket.prefixes.shape[1] > bucket.padded_length for bucket in buckets):
        return BucketedRunner(make, buckets, model_kwargs)
    mask = torch.zeros_like(input_ids)
    for bucket in buckets:
        mask[bucket.index, -bucket.prefixes.shape[1] :] = 1
    return make(input_ids, {**model_kwargs, "decoder_attention_mask": mask})


@dataclass
class _Member:
    """One bucket of a `BucketedRunner`."""

    bucket: LengthBucket
    runner: Runner
    batch: Batch
    indices: list[int] = field(default_factory=list)  # where its fed rows are among all fed rows


class BucketedRunner(Runner):
    """A `ModelRunner` for each bucket, behind the interface of one."""

    def __init__(self, make: MakeRunner, buckets: list[LengthBucket], model_kwargs: dict) -> None:
        self._cache = model_kwargs.get(compat.CACHE)
        self._members = []
        for bucket in buckets:
            kwargs = {name: value for name, value in model_kwargs.items() if name != "decoder_attention_mask"}
            if self._cache is not None:
                kwargs[compat.CACHE] = copy.deepcopy(self._cache)  # it is still empty
            runner = make(bucket.prefixes, take(kwargs, bucket.index))
            self._members.append(_Member(bucket, runner, Batch(bucket.prefixes, [])))
        size = sum(len(bucket.rows) for bucket in buckets)
        self.cached_tokens = [0] * size
        self._place(list(range(size)))

    def _place(self, rows: list[int]) -> None:
        """Finds each bucket's fed rows among `rows`. A bucket with none there is no longer run."""
        index_by_row = {row: i for i, row in enumerate(rows)}
        self._fed = [member for member in self._members if member.bucket.rows[member.batch.rows[0]] in index_by_row]
        for member in self._fed:
            member.indices = [index_by_row[member.bucket.rows[row]] for row in member.batch.rows]
        indices = [i for member in self._fed for i in member.indices]
        self._order = index_of(indices, self._members[0].batch.device).argsort()

    def logits(self, batch: Batch) -> Steps[torch.Tensor]:
        logits = []
        for member in self._fed:
            member.batch.input_ids = member.bucket.of(batch.input_ids)
            logits.append((yield from member.runner.logits(member.batch)))
        return torch.cat(logits)[self._order]

    def reorder(self, parents: list[int]) -> None:
        for member in self._fed:
            local = {i: place for place, i in enumerate(member.indices)}
            member.runner.reorder([local[parents[i]] for i in member.indices])

    def filter(self, batch: Batch, indices: list[int]) -> None:
        wanted = set(indices)
        for member in self._fed:
            kept = [place for place, i in enumerate(member.indices) if i in wanted]
            if 0 < len(kept) < len(member.indices):
                member.runner.filter(member.batch, kept)
                member.batch.filter(kept)
        self._place([batch.rows[i] for i in indices])

    def outputs(self, batch: Batch) -> dict[str, Any]:
        """The cache has every row, padded at the left."""
        caches = [member.runner.outputs(member.batch)[compat.CACHE] for member in self._members]
        if self._cache is None:
            return {}
        for name in ("self_attention_cache", "cross_attention_cache"):
            slices = []
            for member, whole in zip(self._members, caches, strict=True):
                bucket, cache = member.bucket, getattr(whole, name)
                padding = bucket.padded_length - bucket.prefixes.shape[1] if name == "self_attention_cache" else 0
                slices.append(CacheSlice(bucket.index, entries_in(cache), cache.get_seq_length() + padding))
            assemble(getattr(caches[0], name), slices, batch.size, max(piece.end for piece in slices))
        return {compat.CACHE: caches[0]}
