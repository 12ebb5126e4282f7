"""Importing this module registers the model `hf-fastgen` with lm-eval."""

from typing import Any

import numpy as np
import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from hf_fastgen.api import patches
from hf_fastgen.api.scoring import score_pairs
from hf_fastgen.planning.report import Report, logger, publish
from hf_fastgen.tasks.scoring.pairs import Pair
from hf_fastgen.tasks.scoring.plan import BATCHING, plan_scoring
from hf_fastgen.tasks.scoring.seq2seq import start_token
from hf_fastgen.utils.reason import Reason


@register_model("hf-fastgen")
class FastHFLM(HFLM):
    """lm-eval's `hf` model, with the same arguments, tokens and truncation. Log-likelihoods need no `batch_size`."""

    _has_warned = False

    def _loglikelihood_tokens(
        self, requests: list, disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        dtype = self.mixed_precision_dtype
        with patches.attached(), torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            call = plan_scoring(self.model, {})
            if reason := call.paths[BATCHING] or self._why_not_score():
                self._report_fallback(reason)
                return super()._loglikelihood_tokens(requests, disable_tqdm, override_bs)
            pairs, cut = [], 0
            for index, (_, context, continuation) in enumerate(requests):
                pairs.append(self._pair(index, context, continuation))
                cut += len(pairs[-1].context) < len(context)
            if cut:
                logger.warning("%d contexts were cut at the left, to fit into %d tokens.", cut, self.max_length)
            scores = score_pairs(call, pairs, is_quiet=disable_tqdm or self.rank != 0)
        answers = list(zip(scores.logprobs.tolist(), scores.is_greedy.tolist(), strict=True))
        for (texts, *_), answer in zip(requests, answers, strict=True):
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, answer)
        return answers

    def _pair(self, index: int, context: list[int], continuation: list[int]) -> Pair:
        if not context or not 0 < len(continuation) <= self.max_length:
            raise ValueError(
                f"The request at position {index} has a context of {len(context)} tokens and a continuation of "
                f"{len(continuation)}. Each needs one or more, and the continuation at most {self.max_length}."
            )
        room = self.max_length if self.backend == "seq2seq" else self.max_length + 1 - len(continuation)
        return Pair(np.array(context[-room:], np.int64), np.array(continuation, np.int64), index)

    def _why_not_score(self) -> Reason | None:
        """Finds the cases in which `hf` feeds the model other tokens than `score` would."""
        model, is_seq2seq = self.model, self.backend == "seq2seq"
        if is_seq2seq != model.config.is_encoder_decoder:
            return Reason(f"the backend is {self.backend!r}, which is not the model's own")
        if is_seq2seq and hasattr(model, "prepare_decoder_input_ids_from_labels"):
            start = start_token(model)
            shifted = model.prepare_decoder_input_ids_from_labels(labels=torch.full((1, 2), start + 1))
            if shifted[0, 0] != start:
                return Reason("the model takes its decoder's first token from the labels")
        return None

    def _report_fallback(self, reason: Reason) -> None:
        publish(Report({BATCHING: reason}, 0, 0))
        if not self._has_warned:
            logger.warning("`hf-fastgen` leaves log-likelihoods to `hf`: %s.", reason)
        self._has_warned = True

    def _model_generate(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        with patches.attached():
            return super()._model_generate(*args, **{"fastgen": True, **kwargs})
