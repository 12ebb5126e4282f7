"""Runs the model for tasks: generators that yield queries and are sent the replies, so that many share a batch."""

import functools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch

from hf_fastgen.planning.call import installed
from hf_fastgen.planning.model.facts import ModelFacts
from hf_fastgen.runtime.kernels import matmul
from hf_fastgen.tasks.fill_mask.batching import Encoded, batches, collate
from hf_fastgen.tasks.fill_mask.heads import NO_MODULE, limits_of, logits_of, states_at
from hf_fastgen.tasks.fill_mask.targets import logger
from hf_fastgen.tasks.fill_mask.texts import Text, Window
from hf_fastgen.utils.iterables import windows
from hf_fastgen.utils.reason import Reason

# The output layer is the model's largest matrix, so it is read once for this many masks, from however many batches.
_MASKS_PER_HEAD = 128


@dataclass(frozen=True)
class Query:
    encoded: Encoded
    places: list[int]
    reply: Callable[[torch.Tensor], Any]  # makes the task's reply from the logits [places, vocabulary or tokens]
    tokens: np.ndarray | None = None  # the only tokens whose logits are needed, or None for all


T = TypeVar("T")
Task = Generator[list[Query], list[Any], T]


def together(tasks: Iterable[Task[T]]) -> Task[list[T]]:
    """Joins tasks into one, which asks all of their queries in each round, and returns all of their results."""
    running = dict(enumerate(tasks))
    results: list[Any] = [None] * len(running)
    replies: dict[int, Any] = dict.fromkeys(running)
    while True:
        asked = {}
        for index, reply in replies.items():
            try:
                asked[index] = running[index].send(reply)
            except StopIteration as end:
                results[index] = end.value
        if not asked:
            return results
        received = iter((yield [query for queries in asked.values() for query in queries]))
        replies = {index: list(islice(received, len(queries))) for index, queries in asked.items()}


def why_not_matmul(model: Any, option: bool | None) -> Reason | None:
    is_module = isinstance(model, torch.nn.Module)
    option = installed().speed.get("fast_matmul") if option is None else option
    return matmul.why_unavailable(model, option) if is_module else NO_MODULE


class Reader:
    """Answers the queries of one call's tasks, in batches."""

    def __init__(
        self, pipeline: Any, batch_size: int | None, fast_matmul: bool | None = None, stock_shapes: Reason | None = None
    ) -> None:
        """`stock_shapes` is the reason to give the model whole texts, one at a time."""
        self._pipeline = pipeline
        self.tokenizer = pipeline.tokenizer
        self._limits = limits_of(pipeline.model).closed(stock_shapes)
        self._batch_size = batch_size
        self.keeps_order = bool(self._limits.batching)  # dynamic RoPE remembers earlier texts
        self._keeps_bits = bool(stock_shapes)
        self.ranks_on_cpu = bool(stock_shapes)  # as stock does: ties are common in half precision
        self._has_warned = False
        self._vocabulary = getattr(pipeline.model.config.get_text_config(), "vocab_size", None) or len(self.tokenizer)
        self._pad_id = self._choose_pad()
        reason = why_not_matmul(pipeline.model, fast_matmul)
        if fast_matmul and reason:
            raise ValueError(f"Cannot use `fast_matmul`: {reason}.")
        self._fast_matmul = reason is None

    def _choose_pad(self) -> int:
        config = self._pipeline.model.config
        # Some models find a text's end by their own pad id, whatever the attention mask says.
        model_pad = None if self._limits.padding else getattr(config, "pad_token_id", None)
        pads = model_pad, self.tokenizer.pad_token_id
        return next((pad for pad in pads if isinstance(pad, int) and 0 <= pad < self._vocabulary), 0)

    def window(self, text: Text, first: int, end: int) -> Window | None:
        """What the model sees of a text for the tokens from `first` to `end`, or None if these do not fit."""
        size = self._limits.length
        if size is None or len(text.ids) <= size:
            return Window(text.encoded, shift=0)
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The text at position {text.position} has {len(text.ids):,} tokens, but the model takes {size:,}. "
                "For this and any other long text, the model sees only a window around each mask."
            )
        return text.window(first, end, size, self.tokenizer)

    def query(
        self, text: Text, mask: int, reply: Callable, length: int = 1, known: int = 0, tokens: np.ndarray | None = None
    ) -> Query:
        """Asks for the next token at one mask, which has become `length` tokens, of which `known` are filled in."""
        first = text.masks[mask]
        if (window := self.window(text, first, first + length)) is None:
            raise ValueError(f"A target of {length} tokens does not fit the model's {self._limits.length} tokens.")
        return Query(window.encoded, [first + known - window.shift], reply, tokens)

    def run(self, task: Task[T]) -> T:
        replies: Any = None
        pipeline = self._pipeline
        # oneDNN rounds a sum twice as much as torch's default. In the output layer, that moves scores by over 1e-5.
        with (
            pipeline.device_placement(),
            pipeline.get_inference_context()(),
            matmul.products(pipeline.model, self._fast_matmul, self._keeps_bits, spared_outputs=self._vocabulary),
        ):
            while True:
                try:
                    queries = task.send(replies)
                except StopIteration as end:
                    return end.value
                replies = [None] * len(queries)
                for indices, states in self._states(queries):
                    group = [queries[index] for index in indices]
                    for index, query, logits in zip(indices, group, self._logits(group, states), strict=True):
                        replies[index] = query.reply(logits)

    def _logits(self, queries: list[Query], states: torch.Tensor) -> Iterator[torch.Tensor]:
        needed = [query.tokens for query in queries if query.tokens is not None]
        tokens = np.unique(np.concatenate(needed)) if len(needed) == len(queries) else None
        logits = logits_of(self._pipeline.model, states, self._limits, tokens)
        for query, part in zip(queries, logits.split([len(query.places) for query in queries]), strict=True):
            if query.tokens is not None:
                columns = query.tokens if tokens is None else np.searchsorted(tokens, query.tokens)
                part = part[:, torch.from_numpy(columns).to(part.device)]
            yield part

    def _batches(self, texts: list[Encoded], most_places: float) -> Iterator[list[int]]:
        if self.keeps_order:
            size = self._batch_size if self._limits.is_watched and self._batch_size else 1
            return windows(iter(range(len(texts))), size)
        # Where the head cannot run apart, each token of a batch gets logits.
        token_limit = most_places if self._limits.head else math.inf
        return batches(texts, self._pipeline.device, self._batch_size, not self._limits.padding, token_limit)

    def _states(self, queries: list[Query]) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Runs the model. Yields some queries' indices with the states at their places, in that order."""
        pipeline = self._pipeline
        texts = [query.encoded for query in queries]
        indices: list[int] = []
        states: list[torch.Tensor] = []
        most_places = self._most_places if len(queries) > 1 else math.inf
        held = 0  # the number of places in `states`
        for batch in self._batches(texts, most_places):
            inputs = collate([texts[index] for index in batch], self._pad_id)
            places = [(row, place) for row, index in enumerate(batch) for place in queries[index].places]
            found = states_at(pipeline.model, pipeline.ensure_tensor_on_device(**inputs), places, self._limits)
            for index, part in zip(batch, found.split([len(queries[index].places) for index in batch]), strict=True):
                if states and held + len(part) > min(most_places, _MASKS_PER_HEAD):
                    yield indices, torch.cat(states)
                    indices, states, held = [], [], 0
                indices.append(index)
                states.append(part)
                held += len(part)
        yield indices, torch.cat(states)

    @functools.cached_property
    def _most_places(self) -> int:
        """The most tokens whose logits are held at one time."""
        model = self._pipeline.model
        if not isinstance(model, torch.nn.Module):
            return _MASKS_PER_HEAD
        return max(ModelFacts(model).most_logits // self._vocabulary, 1)
