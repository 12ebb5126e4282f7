"""`batch_size="auto"`: sorts a pipeline's prompts, runs them in batches, and gives their outputs in order."""

import gc
import reprlib
import traceback
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from hf_fastgen.options.settings import LEVEL
from hf_fastgen.pipelines.batch_rules import BatchRules
from hf_fastgen.pipelines.stages import EXTRAS, Stages
from hf_fastgen.planning.call import call_mode
from hf_fastgen.sampling.rng import as_integer
from hf_fastgen.utils.failures import Failure, attempts, name_in, raised
from hf_fastgen.utils.iterables import entries_of, progress_bar, windows

# Prompts that are sorted together. A list has its whole answer at once; a dataset should yield soon.
_LIST_WINDOW, _LAZY_WINDOW = 4096, 256
_MOST_ROWS = 256  # each has a row of logits
_BLOCK = 16  # tokens; a shorter prefix is not worth keeping prompts together for
_SPARE_PAD = 1  # for a pad token that the model lacks. Beam search would take 0 for no pad token


@dataclass(frozen=True, eq=False)
class Prompt:
    place: int
    text: Any  # a string or a chat
    ids: list[int]
    mask: torch.Tensor | None  # [1, length]
    row: dict[str, Any]  # its entry in `per_row`
    limit: int  # of generated tokens
    kind: Any  # only prompts of one kind share a batch


def by_prefix_and_length(prompts: list[Prompt]) -> list[Prompt]:
    """Longest first, so that a batch too big for memory fails at once. Prompts that begin alike stay together."""
    ordered: list[Prompt] = []
    stack = [(0, sorted(prompts, key=lambda prompt: -len(prompt.ids)))]
    while stack:
        start, family = stack.pop()
        if len(family) <= 1 or len(family[0].ids) <= start:
            ordered += family
            continue
        branches: dict[tuple[int, ...], list[Prompt]] = {}
        for prompt in family:
            branches.setdefault(tuple(prompt.ids[start : start + _BLOCK]), []).append(prompt)
        stack += [(start + _BLOCK, branch) for branch in reversed(branches.values())]
    return ordered


def _is_out_of_memory(error: Exception) -> bool:
    # Only cuda has a class for it. The last sign is that of mps, for one tensor that is too large.
    signs = "out of memory", "can't allocate memory", "not enough memory", "invalid buffer size"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error).lower() for sign in signs)


class Batcher:
    """An iterable of what the pipeline's `forward` gives for each input alone. It goes on after an error."""

    def __init__(
        self, stages: Stages, rules: BatchRules, inputs: Any, num_workers: int, *params: Mapping[str, Any]
    ) -> None:
        self._stages, self._rules, self._inputs, self._num_workers = stages, rules, inputs, num_workers
        self._numbered = stages.numbered(inputs)
        self._preprocess_params, self._params = params[0], {**params[1], **rules.changes}
        self._budget = rules.budget

    def __len__(self) -> int:
        return len(self._inputs)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return raised(self._outcomes())

    def _outcomes(self) -> Iterator[dict[str, Any] | Failure]:
        is_list = isinstance(self._inputs, list)
        with progress_bar(self._inputs, "Generating", "prompt") as bar:
            for window in self._list_windows() if is_list else windows(self._prompts(), _LAZY_WINDOW):
                yield from self._window_outcomes(window, bar)
                if call_mode().is_over:
                    return

    def _window_outcomes(self, window: list[Prompt | Failure], bar: Any) -> Iterator[dict[str, Any] | Failure]:
        """A batch runs only when a prompt of its queue is due, so a faulty prompt fails after those before it."""
        kinds: dict[Any, deque[Prompt]] = {}
        for prompt in by_prefix_and_length([item for item in window if isinstance(item, Prompt)]):
            kinds.setdefault(prompt.kind, deque()).append(prompt)
        queues = {prompt: queue for queue in kinds.values() for prompt in queue}
        outcomes: dict[Prompt, dict[str, Any] | Failure] = {}
        for item in window:
            while isinstance(item, Prompt) and item not in outcomes:
                done = self._serve(queues[item], queues)
                if call_mode().is_over:
                    return
                outcomes.update(done)
                bar.update(len(done))
            yield outcomes.pop(item) if isinstance(item, Prompt) else item

    def _list_windows(self) -> Iterator[list[Prompt | Failure]]:
        """A list gives no answer after an error, so all its prompts are checked before the first is served."""
        for place in range(_LIST_WINDOW, len(self)):
            self._encode(place, self._inputs[place])
        return windows(raised(self._prompts()), _LIST_WINDOW)

    def _prompts(self) -> Iterator[Prompt | Failure]:
        numbered: Any = self._numbered
        if isinstance(self._inputs, Sized) and self._num_workers:
            numbered = DataLoader(numbered, batch_size=None, num_workers=self._num_workers, collate_fn=tuple)
        entries = iter(numbered) if isinstance(numbered, DataLoader) else entries_of(numbered)
        return attempts(starmap(self._prompt, entries))

    def _encode(self, place: int, given: Any) -> Any:
        try:
            return self._stages.preprocess((place, given), **self._preprocess_params)
        except Exception as error:
            name_in(error, "prompt", place, f", {reprlib.repr(getattr(given, 'messages', given))}")
            raise

    def _prompt(self, place: int, given: Any) -> Prompt:
        rules, encoded, per_row = self._rules, self._encode(place, given), self._stages.per_row
        ids, mask = encoded["input_ids"][0].tolist(), encoded.get("attention_mask")
        row = dict(per_row[place] or {}) if per_row is not None else {}
        if isinstance(row.get("seed"), torch.Generator):  # rows may share one, so it is read in their order
            row["seed"] = as_integer(row["seed"])
        limit = row.get("max_new_tokens") or rules.limit(len(ids))
        kind: Any = None
        has_holes = rules.is_rowwise and mask is not None and not mask.all()
        if not ids or mask is None or has_holes or rules.limit(len(ids)) < 1 or len(ids) + limit > rules.positions:
            kind = "alone", place
        elif rules.padding_fallback or len(ids) < rules.reach_in_tokens or self._is_short_text(ids) or not mask.all():
            kind = len(ids), bool(mask.all())
        return Prompt(place, encoded["prompt_text"], ids, mask, row, limit, kind)

    def _is_short_text(self, ids: list[int]) -> bool:
        if not (reach := self._rules.reach_in_bytes):
            return False
        return len(self._stages.tokenizer.decode(ids[-4 * reach :], skip_special_tokens=True).encode()) <= reach

    def _take(self, waiting: deque[Prompt]) -> list[Prompt]:
        batch = [waiting.popleft()]
        width, limit = len(batch[0].ids), batch[0].limit
        while waiting:
            width, limit = max(width, len(waiting[0].ids)), max(limit, waiting[0].limit)
            rows = (len(batch) + 1) * self._rules.rows_per_prompt
            # A row that has ended may stay in the batch, and must not run out of positions there.
            if rows > _MOST_ROWS or rows * (width + limit) > self._budget or width + limit > self._rules.positions:
                break
            batch.append(waiting.popleft())
        return batch

    def _serve(self, waiting: deque[Prompt], queues: dict[Prompt, deque[Prompt]]) -> dict[Prompt, Any]:
        """Runs the next batch. One that fails waits again in halves, until the error is down to one prompt."""
        batch, listener = self._take(waiting), call_mode().listener
        steps_before = listener and listener.steps
        try:
            return dict(zip(batch, self._run(batch), strict=False))
        except Exception as error:
            if len(batch) == 1:
                traceback.clear_frames(error.__traceback__)  # they hold its tensors while the others run
                return {batch[0]: Failure(error)}
            if listener and listener.steps > steps_before:  # a stream cannot take its pieces back
                error.args = (f"In the batch of the prompts at positions {[one.place for one in batch]}: {error}",)
                raise
            is_out_of_memory = _is_out_of_memory(error)
        half = (len(batch) + 1) // 2
        if is_out_of_memory:  # all later batches are half as big too
            gc.collect()  # the error's frames hold the batch's tensors
            tokens = max(len(prompt.ids) for prompt in batch) + max(prompt.limit for prompt in batch)
            self._budget = half * self._rules.rows_per_prompt * tokens
            waiting.extendleft(reversed(batch))
        else:
            for part in (batch[:half], batch[half:]):
                queues.update(dict.fromkeys(part, deque(part)))
        return {}

    def _run(self, batch: list[Prompt]) -> list[dict[str, Any]]:
        rules, stages = self._rules, self._stages
        params = {"tokenizer": stages.tokenizer, **self._params, LEVEL: True}
        pad = rules.pad_token_id
        if len(batch) > 1 and not rules.can_feed_pad:
            pad = params["pad_token_id"] = _SPARE_PAD
        ids = [torch.tensor(prompt.ids, dtype=torch.long) for prompt in batch]
        inputs = {"input_ids": _padded(ids, pad), "prompt_text": None, "attention_mask": None}
        if batch[0].mask is not None:
            inputs["attention_mask"] = _padded([prompt.mask[0] for prompt in batch], 0)  # type: ignore[index]
        if stages.per_row is not None:
            params["per_row"] = [prompt.row for prompt in batch]
        if rules.limit_counts_prompt and len({len(prompt.ids) for prompt in batch}) > 1:
            params["per_row"] = [{**prompt.row, "max_new_tokens": prompt.limit} for prompt in batch]
        mask = inputs["attention_mask"]
        outputs, prompts = stages.run(inputs, [prompt.place for prompt in batch], params, rules.is_rowwise)
        if call_mode().is_over:
            return []

        sequences, start = outputs["generated_sequence"], prompts.record.prompt_length  # [prompts, samples, length]
        sample_ends = prompts.record.generated_lengths.view(len(batch), -1).cpu() + start
        if pad != rules.pad_token_id:  # a sample that is shorter than its prompt's others shows the call's own
            is_after_end = torch.arange(sequences.shape[2], device="cpu") >= sample_ends[:, :, None]
            sequences = sequences.masked_fill(is_after_end & (sequences == pad), rules.pad_token_id)
        ends, extras = sample_ends.amax(1).tolist(), stages.extras(prompts, mask)
        return [
            {
                "generated_sequence": sequences[row, None, :, start - len(one) if len(one) else 0 : end].clone(),
                "input_ids": one[None] if len(one) else None,
                "prompt_text": prompt.text,
                EXTRAS: extras[row],
            }
            for row, (prompt, one, end) in enumerate(zip(batch, ids, ends, strict=True))
        ]


def _padded(rows: list[torch.Tensor], value: int) -> torch.Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")
