"""The fill-mask pipeline."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from transformers import FillMaskPipeline
from transformers.pipelines.pt_utils import PipelineIterator

from hf_fastgen.planning.call import installed
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.tasks.fill_mask.corpora import Answers
from hf_fastgen.tasks.fill_mask.heads import limits_of
from hf_fastgen.tasks.fill_mask.modes import build as modes
from hf_fastgen.tasks.fill_mask.modes.likelihood import likelihoods
from hf_fastgen.tasks.fill_mask.reader import Reader, why_not_matmul
from hf_fastgen.tasks.fill_mask.targets import TargetLists, target_ids
from hf_fastgen.tasks.fill_mask.task_runner import TaskRunner
from hf_fastgen.text.entries import listed, plain
from hf_fastgen.utils.device import is_host
from hf_fastgen.utils.iterables import is_indexed
from hf_fastgen.utils.reason import ALLOW_ROUNDING, USE_STOCK_CODE, Paths, Reason

_BY_TOKEN_BUDGET = 0  # the batch size of a call that names none. Stock would turn None into 1


class FastFillMaskPipeline(FillMaskPipeline):
    """`FillMaskPipeline` that batches by length, runs the head at the masks alone, and remembers its targets.

    It also takes `whole_targets`, `length_normalize`, `joint`, `num_beams`, `fast_matmul`, `exact`, and a list of
    `targets` for each text.
    """

    def __call__(self, inputs: Any, *, squeeze: bool = True, **kwargs: Any) -> Any:
        """With `squeeze`, a list of one text gives that text's answer, as in stock."""
        kwargs["batch_size"] = self._checked_batch_size(kwargs.get("batch_size"))
        inputs = plain(inputs)
        if isinstance(inputs, list) and not inputs:
            return []
        if isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | list | Mapping | Dataset):
            if is_indexed(inputs):
                return self._column_answers(inputs, **kwargs)
            inputs = (text for text in inputs)
        answers = super().__call__(inputs, **kwargs)
        return [answers] if not squeeze and isinstance(inputs, list) and len(inputs) == 1 else answers

    def score(
        self,
        texts: Any,
        targets: Any,
        normalize: str | None = None,
        batch_size: int | None = None,
        tokenizer_kwargs: dict[str, Any] | None = None,
        fast_matmul: bool | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        """The log-probabilities of whole targets, [texts, targets] on the CPU, or a list if each text has its own.

        With `normalize="targets"`, each text's probabilities add up to 1.
        """
        self._require_stock_stages("`score`")
        texts = [texts] if isinstance(texts, str) else plain(texts)
        lists = TargetLists(targets)
        size = self._checked_batch_size(batch_size) or None
        params = dict(self._preprocess_params)
        if tokenizer_kwargs:
            params["tokenizer_kwargs"] = tokenizer_kwargs
        reader = self._reader(size, fast_matmul)
        runner = TaskRunner(self, reader, modes.scoring(reader, lists, normalize), lists, params, size, is_scoring=True)
        runner.check(texts)
        rows = (row.astype(np.float32) for row in runner(0, texts))
        if lists.is_per_text:
            return list(map(torch.from_numpy, rows))
        return torch.from_numpy(np.fromiter(rows, np.dtype((np.float32, (len(lists.words),)))))

    def pseudo_log_likelihood(
        self, texts: Any, method: str = "word-l2r", batch_size: int | None = None, fast_matmul: bool | None = None
    ) -> torch.Tensor:
        """[texts] on the CPU: the sum of each token's log-probability, when it is masked and the others are not.

        With "word-l2r", the later tokens of its word are masked too. "original" masks it alone.
        """
        self._require_stock_stages("`pseudo_log_likelihood`")
        reader = self._reader(self._checked_batch_size(batch_size) or None, fast_matmul)
        return likelihoods(reader, [texts] if isinstance(texts, str) else listed("texts", texts), method)

    def _reader(self, batch_size: int | None, fast_matmul: bool | None, stock_shapes: Reason | None = None) -> Reader:
        modes.OPTIONS["fast_matmul"].check("fast_matmul", fast_matmul)
        if fast_matmul is None:
            fast_matmul = self._postprocess_params.get("fast_matmul")
        return Reader(self, batch_size, fast_matmul, stock_shapes)

    def _why_not_in_half_precision(self, batch_size: int, params: dict) -> Reason | None:
        """Why a call has to give the model the very shapes that stock gives it."""
        is_stocks_call = not (params.get("whole_targets") or params.get("joint"))
        may_round = batch_size > 1 or params.get("exact", installed().speed.get("exact")) is False
        if is_stocks_call and not may_round and (dtype := ModelFacts(self.model).half_precision):
            return Reason(
                f"other shapes round differently in {dtype}, so it needs a `batch_size` or `exact=False`",
                ALLOW_ROUNDING,
            )
        return None

    def _paths(self, batch_size: int | None = None, **kwargs: Any) -> Paths:
        """For `explain`: why each part takes stock's path, or None where it takes ours."""
        _, _, given = self._sanitize_parameters(**kwargs)
        params = {**self._postprocess_params, **given}
        stock_shapes = self._why_not_in_half_precision(self._checked_batch_size(batch_size), params)
        limits = limits_of(self.model).closed(stock_shapes)
        no_tail = None if limits.tail else Reason("the model has no last layer that is known to bear it")
        no_host = None if is_host(self.device) else Reason("it serves a CPU", is_moot=True)
        reasons = {
            "head at the masks": limits.head,
            "last layer at the masks": limits.head or no_tail or no_host,
            "batching": limits.batching,
            "padding": limits.padding,
            "fast_matmul": why_not_matmul(self.model, params.get("fast_matmul")),
        }
        customised = Reason("a stage of the pipeline is overridden", USE_STOCK_CODE) if self._is_customised() else None
        return {"remembered targets": None, **{part: customised or reason for part, reason in reasons.items()}}

    def __getstate__(self) -> dict[str, Any]:
        # `Dataset.map` finds its cache by a hash of the pickled function.
        return {**vars(self), "call_count": 0}

    def get_target_ids(self, targets: Any) -> np.ndarray:
        return target_ids(self.tokenizer, targets)

    def _sanitize_parameters(self, top_k: Any = None, targets: Any = None, **kwargs: Any) -> tuple[dict, dict, dict]:
        """Targets stay words, since the options that say how to read them may come with a later call."""
        options = {name: value for name in modes.OPTIONS if (value := kwargs.pop(name, None)) is not None}
        for name, value in options.items():
            modes.OPTIONS[name].require(name, value)
        if targets is not None:
            options["targets"] = TargetLists(targets)
        preprocess_params, forward_params, postprocess_params = super()._sanitize_parameters(top_k, **kwargs)
        return preprocess_params, forward_params, {**postprocess_params, **options}

    def run_single(self, inputs: Any, preprocess_params: dict, forward_params: dict, postprocess_params: dict) -> Any:
        if self._is_customised():
            return super().run_single(inputs, preprocess_params, forward_params, self._for_stock(postprocess_params))
        return next(self._runner([inputs], preprocess_params, postprocess_params, _BY_TOKEN_BUDGET)(0, [inputs]))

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
            params = preprocess_params, forward_params, self._for_stock(postprocess_params)
            return super().get_iterator(inputs, num_workers, batch_size or 1, *params)
        runner = self._runner(inputs, preprocess_params, postprocess_params, batch_size, num_workers)
        return PipelineIterator(Answers(runner, inputs), lambda answer: answer, {})

    def _column_answers(self, column: Any, batch_size: int, num_workers: int | None = None, **kwargs: Any) -> Any:
        """Answers each text of a `datasets` column. Stock takes the whole column for one text, and fails."""
        given = self._sanitize_parameters(**kwargs)
        stored = self._preprocess_params, self._forward_params, self._postprocess_params
        params = [{**defaults, **overrides} for defaults, overrides in zip(stored, given, strict=True)]
        answers = self.get_iterator(column, num_workers or self._num_workers or 0, batch_size, *params)
        return answers if self._is_customised() else answers.loader

    def _checked_batch_size(self, batch_size: int | None) -> int:
        batch_size = self._batch_size if batch_size is None else batch_size
        if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
            raise ValueError(f"`batch_size` has to be a positive integer, but is {batch_size!r}.")
        return batch_size or _BY_TOKEN_BUDGET

    def _is_customised(self) -> bool:
        """Whether stages that the fast path goes around were overridden."""
        stages = "forward", "_forward", "postprocess"
        return any(
            getattr(getattr(self, stage), "__func__", None) is not getattr(FillMaskPipeline, stage) for stage in stages
        )

    def _require_stock_stages(self, feature: str) -> None:
        if self._is_customised():
            raise ValueError(
                f"{feature} cannot work in a pipeline that overrides `forward`, `_forward` or `postprocess`."
            )

    def _for_stock(self, params: dict) -> dict:
        params = dict(params)
        params.pop("exact", None)  # stock's stages are exact, which suits either value
        for name in modes.OPTIONS:
            if params.pop(name, None):
                self._require_stock_stages(f"`{name}`")
        if (lists := params.pop("targets", None)) is not None:
            if lists.is_per_text:
                self._require_stock_stages("A list of `targets` for each text")
            params["target_ids"] = self.get_target_ids(lists.words)
        return params

    def _runner(
        self, inputs: Any, preprocess_params: dict, params: dict, batch_size: int, num_workers: int = 0
    ) -> TaskRunner:
        stock_shapes = self._why_not_in_half_precision(batch_size, params)
        reader = self._reader(batch_size or None, params.get("fast_matmul"), stock_shapes)
        params = {name: value for name, value in params.items() if name not in ("fast_matmul", "exact")}
        mode = modes.answering(reader, self.get_target_ids, **params)
        runner = TaskRunner(
            self, reader, mode, params.get("targets"), preprocess_params, batch_size or None, num_workers
        )
        runner.check(inputs)
        return runner
