"""The fill-mask pipeline."""

from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from transformers import FillMaskPipeline
from transformers.pipelines.pt_utils import PipelineDataset, PipelineIterator

from hf_fastgen.fill_mask.batching import Encoded, batches, collate
from hf_fastgen.fill_mask.heads import Limits, limits_of, logits_of, states_at
from hf_fastgen.fill_mask.targets import target_ids
from hf_fastgen.processors.columns import largest

# Texts that are sorted by length together. A list has its whole answer at once; a dataset should yield soon.
_LIST_WINDOW, _DATASET_WINDOW = 4096, 128
# The output layer is the model's largest matrix, so it is read once for this many masks, from however many batches.
_MASKS_PER_HEAD = 128
_BY_TOKEN_BUDGET = 0  # as a batch size


class FastFillMaskPipeline(FillMaskPipeline):
    """`FillMaskPipeline` that batches by length, runs the head at the masks alone, and remembers its targets."""

    def __call__(self, inputs: Any, **kwargs: Any) -> Any:
        batch_size = kwargs.get("batch_size")
        if batch_size is None:
            batch_size = self._batch_size
        if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
            raise ValueError(f"`batch_size` has to be a positive integer, but is {batch_size!r}.")
        if isinstance(inputs, list) and not inputs:
            return []
        return super().__call__(inputs, **{**kwargs, "batch_size": batch_size or _BY_TOKEN_BUDGET})

    def get_target_ids(self, targets: Any) -> np.ndarray:
        return target_ids(self.tokenizer, targets)

    def run_single(self, inputs: Any, preprocess_params: dict, forward_params: dict, postprocess_params: dict) -> Any:
        if self._is_customised():
            return super().run_single(inputs, preprocess_params, forward_params, postprocess_params)
        return self._fill([self.preprocess(inputs, **preprocess_params)], 1, postprocess_params)[0]

    def get_iterator(
        self,
        inputs: Any,
        num_workers: int,
        batch_size: int,
        preprocess_params: dict,
        forward_params: dict,
        postprocess_params: dict,
    ) -> Any:
        if self._is_customised():
            params = preprocess_params, forward_params, postprocess_params
            return super().get_iterator(inputs, num_workers, batch_size or 1, *params)
        if isinstance(inputs, Sized):
            window = _LIST_WINDOW if isinstance(inputs, list) else _DATASET_WINDOW
            window = max(window // batch_size, 1) * batch_size if batch_size else window
        else:
            window = batch_size or 1  # a generator may depend on earlier answers, so read ahead only as stock does

        def answers() -> Iterator[Any]:
            for texts in _windows(self._encode(inputs, num_workers, preprocess_params), window):
                yield from self._fill(texts, batch_size or None, postprocess_params)

        return PipelineIterator(_Restartable(answers, inputs), lambda answer: answer, {})

    def _is_customised(self) -> bool:
        """Whether stages that the fast path goes around were overridden."""
        stages = "forward", "_forward", "postprocess"
        return any(
            getattr(getattr(self, stage), "__func__", None) is not getattr(FillMaskPipeline, stage) for stage in stages
        )

    def _encode(self, inputs: Any, num_workers: int, params: dict) -> Iterator[Encoded]:
        if not isinstance(inputs, Sized):
            return (self.preprocess(text, **params) for text in inputs)
        texts = PipelineDataset(inputs, self.preprocess, params)
        if num_workers:
            return iter(torch.utils.data.DataLoader(texts, batch_size=None, num_workers=num_workers, collate_fn=dict))
        return (texts[index] for index in range(len(texts)))

    def _fill(self, texts: list[Encoded], batch_size: int | None, params: dict) -> list[Any]:
        limits = limits_of(self.model)
        answers: list[Any] = [None] * len(texts)
        with self.device_placement(), self.get_inference_context()():
            for indices, states in self._mask_states(texts, 1 if limits.batching else batch_size, limits):
                best = _best_tokens(logits_of(self.model, states, limits), **params)
                for index in indices:
                    answers[index] = self._answer(texts[index]["input_ids"][0].tolist(), best)
        return answers

    def _mask_states(
        self, texts: list[Encoded], batch_size: int | None, limits: Limits
    ) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Runs the model. Yields some texts' indices with the states at their masks, in that order."""
        indices: list[int] = []
        states: list[torch.Tensor] = []
        for batch in batches(texts, self.device, batch_size, may_pad=not limits.padding):
            inputs = collate([texts[index] for index in batch], self.tokenizer.pad_token_id or 0)
            is_mask = inputs["input_ids"] == self.tokenizer.mask_token_id
            if states and sum(map(len, states)) + is_mask.sum() > _MASKS_PER_HEAD:
                yield indices, torch.cat(states)
                indices, states = [], []
            indices += batch
            states.append(states_at(self.model, self.ensure_tensor_on_device(**inputs), is_mask, limits))
        yield indices, torch.cat(states)

    def _answer(self, ids: list[int], best: Iterator[list[tuple[float, int]]]) -> list[Any]:
        """Stock's structure for one text. Takes one entry of `best` for each of its masks."""
        tokenizer = self.tokenizer
        mask_id, pad_id = tokenizer.mask_token_id, tokenizer.pad_token_id
        masks = [place for place, token in enumerate(ids) if token == mask_id]

        def candidate(place: int, score: float, token: int) -> dict[str, Any]:
            filled = [index for index in (*ids[:place], token, *ids[place + 1 :]) if index != pad_id]
            sequence = tokenizer.decode(filled, skip_special_tokens=len(masks) == 1)
            return {"score": score, "token": token, "token_str": tokenizer.decode([token]), "sequence": sequence}

        answers = [[candidate(place, score, token) for score, token in next(best)] for place in masks]
        return answers[0] if len(masks) == 1 else answers


def _best_tokens(
    logits: torch.Tensor, top_k: int = 5, target_ids: np.ndarray | None = None
) -> Iterator[list[tuple[float, int]]]:
    """For each mask, its best (probability, token) pairs."""
    probabilities = logits.softmax(-1)
    if target_ids is not None:
        probabilities = probabilities[:, torch.from_numpy(target_ids).to(logits.device)]
        top_k = min(top_k, len(target_ids))
    if not 0 <= top_k <= probabilities.shape[1]:  # a RuntimeError, as in stock
        raise RuntimeError(f"`top_k` has to be from 0 to the vocabulary's {logits.shape[1]} tokens, but is {top_k}.")
    scores, columns = largest(probabilities, top_k)
    tokens = columns.cpu().numpy() if target_ids is None else target_ids[columns.cpu().numpy()]
    return (list(zip(*row, strict=True)) for row in zip(scores.tolist(), tokens.tolist(), strict=True))


def _windows(texts: Iterator[Encoded], size: int) -> Iterator[list[Encoded]]:
    """Lists of up to `size` texts. The texts before a faulty one are served before its error is raised."""
    while True:
        window: list[Encoded] = []
        try:
            window.extend(islice(texts, size))
        except Exception:
            if window:
                yield window
            raise
        if not window:
            return
        yield window


class _Restartable:
    """Like stock's loader, has its inputs' length and can be iterated again."""

    def __init__(self, start: Callable[[], Iterator[Any]], inputs: Iterable[Any]) -> None:
        self._start, self._inputs = start, inputs

    def __iter__(self) -> Iterator[Any]:
        return self._start()

    def __len__(self) -> int:
        return len(self._inputs)  # type: ignore[arg-type]
