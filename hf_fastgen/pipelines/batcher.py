"""`batch_size="auto"`: sorts a pipeline's prompts, runs them in batches, and gives their outputs in order."""

import gc
import reprlib
import traceback
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from hf_fastgen.generation.refill import Refill
from hf_fastgen.options.settings import LEVEL
from hf_fastgen.pipelines.batch_rules import BatchRules
from hf_fastgen.pipelines.prompts import Prompt, by_prefix_and_length
from hf_fastgen.pipelines.stages import EXTRAS, Stages
from hf_fastgen.planning.call import Prompts, call_mode
from hf_fastgen.runner.sharing import MOST_ROWS
from hf_fastgen.sampling.rng import as_integer
from hf_fastgen.utils.failures import Failure, attempts, name_in, raised
from hf_fastgen.utils.iterables import entries_of, progress_bar, windows

# Prompts that are sorted together. A list has its whole answer at once; a dataset should yield soon.
_LIST_WINDOW, _LAZY_WINDOW = 4096, 256
_REFILL_AT = 0.75  # of a full batch. Each refill takes a pass for its prompts, so it waits for several places
_SPARE_PAD = 1  # for a pad token that the model lacks. Beam search would take 0 for no pad token


@dataclass(eq=False)
class _Running:
    """A batch whose `generate` call has been made."""

    batch: list[Prompt]
    prompts: Prompts
    mask: torch.Tensor | None
    pad: int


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
        self._budget, self._most_rows = rules.budget, min(rules.most_rows, MOST_ROWS)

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
                for done in self._serve(queues[item], queues):
                    outcomes.update(done)
                    bar.update(len(done))
                if call_mode().is_over:
                    return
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

    def _fits(self, prompts: int, tokens: int, load: tuple[int, int]) -> bool:
        """Whether so many prompts, of so many tokens each, fit beside the rows and tokens that are running."""
        rows = prompts * self._rules.rows_per_prompt
        return load[0] + rows <= self._most_rows and load[1] + rows * tokens <= self._budget

    def _has_room(self, waiting: deque[Prompt], rows: int, tokens: int) -> bool:
        if not waiting or max(rows / self._most_rows, tokens / max(self._budget, 1)) > _REFILL_AT:
            return False
        return self._fits(1, len(waiting[0].ids) + waiting[0].limit, (rows, tokens))

    def _take(self, waiting: deque[Prompt], load: tuple[int, int]) -> list[Prompt]:
        batch = [waiting.popleft()]
        width, limit = len(batch[0].ids), batch[0].limit
        while waiting:
            width, limit = max(width, len(waiting[0].ids)), max(limit, waiting[0].limit)
            # A row that has ended may stay in the batch, and must not run out of positions there.
            if not self._fits(len(batch) + 1, width + limit, load) or width + limit > self._rules.positions:
                break
            batch.append(waiting.popleft())
        return batch

    def _serve(self, waiting: deque[Prompt], queues: dict[Prompt, deque[Prompt]]) -> Iterator[dict[Prompt, Any]]:
        """Runs the next batch, and refills it from `waiting` as rows end. Gives the outputs as batches finish."""
        refill, listener = Refill(partial(self._has_room, waiting), self._rules.is_rowwise), call_mode().listener
        can_refill = listener is None and self._rules.config.num_beams == 1
        running: list[_Running] = []
        while waiting:
            batch, steps_before = self._take(waiting, refill.load), listener and listener.steps
            try:
                running.append(self._run(batch, refill if can_refill and (waiting or running) else None))
            except Exception as error:
                if len(batch) > 1 and listener and listener.steps > steps_before:  # a stream cannot take pieces back
                    places = [one.place for one in batch]
                    error.args = (f"In the batch of the prompts at positions {places}: {error}",)
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold its tensors while the others run
                yield self._after_error(error, [*(one.batch for one in running), batch], waiting, queues)
                return
            if call_mode().is_over:
                return
            for one in [one for one in running if one.prompts.record is not None]:
                running.remove(one)
                yield dict(zip(one.batch, self._outputs(one), strict=True))
            if not running:
                return
        waiting.extend(prompt for one in running for prompt in one.batch)  # the last call could not take them along

    def _after_error(
        self, error: Exception, batches: list[list[Prompt]], waiting: deque[Prompt], queues: dict[Prompt, deque[Prompt]]
    ) -> dict[Prompt, Failure]:
        """What ran together waits again in smaller parts, until the error is down to one prompt."""
        prompts = [prompt for batch in batches for prompt in batch]
        if len(prompts) == 1:
            return {prompts[0]: Failure(error)}
        half = (len(prompts) + 1) // 2
        if _is_out_of_memory(error):  # all later batches are half as big too
            gc.collect()
            tokens = max(len(prompt.ids) for prompt in prompts) + max(prompt.limit for prompt in prompts)
            self._budget = min(half * self._rules.rows_per_prompt * tokens, self._budget * 3 // 4)
            waiting.extendleft(reversed(prompts))
        else:
            for part in batches if len(batches) > 1 else (prompts[:half], prompts[half:]):
                queues.update(dict.fromkeys(part, deque(part)))
        return {}

    def _run(self, batch: list[Prompt], refill: Refill | None) -> _Running:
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
        mask, places = inputs["attention_mask"], [prompt.place for prompt in batch]
        _, prompts = stages.run(inputs, places, params, rules.is_rowwise, refill)
        return _Running(batch, prompts, mask, pad)

    def _outputs(self, finished: _Running) -> list[dict[str, Any]]:
        rules, batch, prompts, pad = self._rules, finished.batch, finished.prompts, finished.pad
        ids = [torch.tensor(prompt.ids, dtype=torch.long) for prompt in batch]
        sequences = prompts.record.sequences.cpu().unflatten(0, (len(batch), -1))  # [prompts, samples, length]
        start = prompts.record.prompt_length
        sample_ends = prompts.record.generated_lengths.view(len(batch), -1).cpu() + start
        if pad != rules.pad_token_id:  # a sample that is shorter than its prompt's others shows the call's own
            is_after_end = torch.arange(sequences.shape[2], device="cpu") >= sample_ends[:, :, None]
            sequences = sequences.masked_fill(is_after_end & (sequences == pad), rules.pad_token_id)
        ends, extras = sample_ends.amax(1).tolist(), self._stages.extras(prompts, finished.mask)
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
