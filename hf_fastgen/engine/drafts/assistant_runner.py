"""`AssistantRunner`: the passes and the cache of an `assistant_model`."""

import contextlib
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from hf_fastgen.planning.call import Call
from hf_fastgen.planning.plan import GRAPHS, Plan
from hf_fastgen.planning.reasons.model import can_attend_pools
from hf_fastgen.planning.reasons.replay import why_not_replay
from hf_fastgen.planning.splitting import device_costs, plan_prefill
from hf_fastgen.runtime.cache.prefix_tree import common_length
from hf_fastgen.runtime.cache.shared import SharedCache
from hf_fastgen.runtime.kernels import matmul
from hf_fastgen.runtime.replay.replayer import Replayer
from hf_fastgen.runtime.runner.feeders import DirectFeeder
from hf_fastgen.runtime.runner.forward import Forward
from hf_fastgen.runtime.runner.inputs import InputBuilder, last_tokens
from hf_fastgen.runtime.runner.prefill import run_prefill, slots_for
from hf_fastgen.utils import compat

_MARGIN = 128  # tokens that a sliding window can take back: a draft, and all by which a row has run ahead


class AssistantRunner:
    """Caches each row's text, or only its end. It catches up with the model only when it is asked for a draft."""

    def __init__(self, call: Call, plan: Plan, device: torch.device, vocabulary: int) -> None:
        """`call` is the assistant's own. `plan` and `vocabulary` are the model's."""
        self._model, self._config, self._device = call.model, call.facts.text_config, device
        self._steps = plan.feeding.max_new_tokens
        # Either embedding may have padding that the other lacks. It is never guessed, and never fed.
        self._vocabulary = min(vocabulary, call.facts.fed_vocabulary)
        replayer = None
        if why_not_replay(call) is None:
            replayer = Replayer(call.facts.modules, device, plan.takes(GRAPHS), plan.has_callbacks)
        self._forward = Forward(call.model, device, replayer, call.adapters, call.tally)
        self.positions = int(min(call.facts.positions, 2**31))
        self._skipped: dict[int, int] = {}  # by row, the tokens at the start of its text that it has not read
        self._held: dict[int, np.ndarray] = {}  # by row, the tokens after those
        self._build: InputBuilder

    def products(self) -> contextlib.AbstractContextManager[Any]:
        """Switches to the quickest matrix products, unless the call has to use torch's."""
        return matmul.products(self._model, matmul.current() is not None, keeps_bits=False)

    @property
    def has_whole_texts(self) -> bool:
        return bool(self._held) and not any(self._skipped.values())

    def _lengths(self, rows: list[int], texts: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
        """For each row, how many of the tokens that it has to read are cached, and how many there are in all."""
        parts = [np.array(text[self._skipped[row] :], np.int64) for row, text in zip(rows, texts, strict=True)]
        common = [common_length(part[:-1], self._held[row]) for row, part in zip(rows, parts, strict=True)]
        return np.array(common), np.array([len(part) for part in parts])

    def lag(self, rows: list[int], texts: list[list[int]], guesses: int) -> int | None:
        """The width of the pass that would catch up, or None if only `start` leaves room for so many guesses."""
        if not self._held:
            return None
        kept, ends = self._lengths(rows, texts)
        if ends.min() <= 0 or ends.max() + guesses > self.positions:
            return None
        return int((ends - kept).max())

    def start(self, rows: list[int], texts: list[list[int]], context: int) -> torch.Tensor:
        """Reads so many last tokens of each text into a new cache. Gives the next logits [rows, vocabulary]."""
        parts = [np.array(text[-context:], np.int64) for text in texts]
        self._skipped = {row: max(len(text) - context, 0) for row, text in zip(rows, texts, strict=True)}
        self._held = dict(zip(rows, parts, strict=True))
        model, no_padding = self._model, np.zeros(len(rows), np.int64)
        prefill = plan_prefill(list(map(self._readable, parts)), [], device_costs(self._device), is_recurrent=False)
        stock = DynamicCache(config=self._config)
        longest = max(map(len, parts))
        slots = slots_for(prefill) if len(rows) > 1 else None
        cache = SharedCache(stock, self._device, no_padding, longest, self._steps, 1, can_attend_pools(model), slots)
        cache.margin = _MARGIN
        self._build = InputBuilder(model, cache, {compat.CACHE: stock, "use_cache": True}, no_padding)
        logits = run_prefill(DirectFeeder(self._build, self._forward), prefill, None)
        cache.fork(list(range(len(rows))))
        return logits[:, : self._vocabulary]

    def catch_up(self, rows: list[int], texts: list[list[int]]) -> torch.Tensor:
        """Takes back the wrong guesses, and feeds what has come since."""
        cache = self._build.cache
        cache.forget_uploads()
        kept, ends = self._lengths(rows, texts)
        if len(rows) < len(self._held):
            places = {row: place for place, row in enumerate(self._held)}
            indices = [places[row] for row in rows]
            self._build.filter(indices)
            cache.filter(indices)
        cache.trim(kept)
        self._held = {row: np.array(text[self._skipped[row] :]) for row, text in zip(rows, texts, strict=True)}
        tokens = last_tokens(list(self._held.values()), ends, int((ends - kept).max()))
        return self._feed(cache.upload(self._readable(tokens)), ends)

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """Feeds a guess [rows, 1] without reading it from the device, so `note_fed` has to follow."""
        return self._feed(tokens, self._build.cache.ends + 1)

    def note_fed(self, guesses: np.ndarray) -> None:
        """Notes the tokens [rows, steps] that `step` has fed."""
        for row, tokens in zip(self._held, guesses, strict=True):
            self._held[row] = np.append(self._held[row], tokens)

    def _readable(self, tokens: np.ndarray) -> np.ndarray:
        """The assistant's last token stands in for those that only the model has."""
        return tokens.clip(max=self._vocabulary - 1)

    def _feed(self, tokens: torch.Tensor, ends: np.ndarray) -> torch.Tensor:
        inputs = self._build(tokens, ends, 1)
        if tokens.shape[1] > 2:  # too rare for a recording
            return self._forward.prefill(inputs)[:, 0, : self._vocabulary]
        return self._forward.in_lanes([inputs], self._steps)[0][:, 0, : self._vocabulary]
