"""`speculate`: a draft is a prefetch of logits. The loop steps as always, and a guessed token's step is free."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig

from hf_fastgen.engine.batch import Batch
from hf_fastgen.engine.forward import Forward, last_tokens
from hf_fastgen.engine.guesses import CONTEXT, Guesser
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.plan import Plan
from hf_fastgen.processors.replacements import are_token_ids
from hf_fastgen.utils import matmul
from hf_fastgen.utils.device import is_host

_MOST_AHEAD = 32  # tokens of a row whose logits wait for the loop
_LEAST_GAIN = 1.05
_POSITION_LIMITS = "max_position_embeddings", "max_target_positions", "max_seq_len"


class _Prefetched(NamedTuple):
    token: int
    logits: torch.Tensor  # [vocabulary] for the token after it
    best: int  # their argmax, where rows run ahead of each other


@dataclass
class DraftRow:
    text: list[int]  # a token for each of its columns in the cache, and the newest
    guesser: Guesser  # the samples of a prompt share one
    limit: int  # of `text`
    ahead: deque[_Prefetched] = field(default_factory=deque)


class Speculator:
    """Where rows may differ in length, each runs ahead of the loop for as long as the model agrees with its guesses."""

    def __init__(
        self, forward: Forward, rows: list[DraftRow], cost_of: Callable[[int], float], is_ragged: bool, most: int | None
    ) -> None:
        self._forward, self._rows, self._cost_of, self._is_ragged = forward, rows, cost_of, is_ragged
        widths = (1, 2, 3, 4, 6, 8, 12, 16) if is_host(forward.cache.device) else (1, 2, 4, 8, 16)
        self._widths = sorted({min(width, (most or 16) + 1) for width in widths})
        self._steps = 0

    def logits(self, batch: Batch) -> torch.Tensor:
        """[fed rows, vocabulary]. A row that has had its closing token gets the logits of any other."""
        self._steps += 1
        rows = [self._rows[row] for row in batch.rows]
        found: dict[int, _Prefetched | None] = {}
        for place, (number, row) in enumerate(zip(batch.rows, rows, strict=True)):
            if len(batch.generated[number]) == self._steps:
                token = batch.generated[number][-1]
                row.guesser.add(row.text[-CONTEXT:], token)
                row.text.append(token)
                found[place] = row.ahead.popleft() if row.ahead and row.ahead[0].token == token else None
            if found.get(place) is None:
                row.ahead.clear()
        if None in found.values():
            self._run(rows, found, [batch.is_live[number] for number in batch.rows])
        logits = {place: entry.logits for place, entry in found.items() if entry is not None}
        spare = next(iter(logits.values()))
        return spare[None] if len(rows) == 1 else torch.stack([logits.get(place, spare) for place in range(len(rows))])

    def _run(self, rows: list[DraftRow], found: dict[int, _Prefetched | None], is_live: list[bool]) -> None:
        """One pass. It gives each row that has missed its logits, and takes the others further."""
        texts, starts, drafts = [], [], []
        for place, row in enumerate(rows):
            if not self._is_ragged:  # all rows start again from this step
                row.ahead.clear()
                row.text += row.text[-1:] * (max(len(other.text) for other in rows) - len(row.text))
                found.update({place: None} if place in found else {})
            text, sure = row.text[-2 * _MOST_AHEAD :], 0
            if (entry := found.get(place)) is None:
                sure = int(place in found or not self._is_ragged)
            else:
                agreed = 0
                while agreed < len(row.ahead) and row.ahead[agreed].token == entry.best:
                    entry, agreed = row.ahead[agreed], agreed + 1
                row.ahead = deque(list(row.ahead)[:agreed])
                sure = int(is_live[place] and agreed < _MOST_AHEAD and len(row.text) + agreed < row.limit)
                text = text + [one.token for one in row.ahead] + [entry.best] * sure
            starts.append(len(row.text) + len(row.ahead) - (sure if entry is None else 0))
            room = min(row.limit - starts[-1] - 1, self._widths[-1] - 1) if sure and is_live[place] else 0
            texts.append((text, sure))
            drafts.append(row.guesser.draft(text, room))

        width = self._best_width([chances for (_, chances), live in zip(drafts, is_live, strict=True) if live])
        guesses = [tokens[: width - 1] for tokens, _ in drafts]
        if not self._is_ragged:
            guesses = [
                (tokens + text[-1:] * width)[: width - 1] for tokens, (text, _) in zip(guesses, texts, strict=True)
            ]
        counts = np.array([sure + len(tokens) for (_, sure), tokens in zip(texts, guesses, strict=True)])
        full = [text + tokens for (text, _), tokens in zip(texts, guesses, strict=True)]
        cache, width = self._forward.cache, int(counts.max())
        cache.trim(np.array(starts) + cache.pads)
        cache.margin = 1 + max(len(row.ahead) for row in rows) + width
        tokens = last_tokens(full, np.array(list(map(len, full))), width)
        logits = self._forward(cache.upload(tokens), cache.ends + counts, width)
        best = logits.argmax(2).tolist() if self._is_ragged and len(rows) > 1 else tokens.tolist()
        for place, row in enumerate(rows):
            for column in range(width - counts[place], width):
                row.ahead.append(_Prefetched(int(tokens[place, column]), logits[place, column], best[place][column]))
            if place in found and found[place] is None:
                found[place] = row.ahead.popleft()

    def _best_width(self, chances: list[list[float]]) -> int:
        """The most tokens for their cost. Rows that keep in step gain only what all of them do."""
        table = np.zeros((max(len(chances), 1), self._widths[-1]))
        for line, own in zip(table, chances, strict=False):
            line[: len(own) + 1] = [1, *own]
        gains = (table.mean(0) if self._is_ragged else table.prod(0)).cumsum()
        rows, longest = len(self._forward.cache.ends), 1 + max(map(len, chances), default=0)
        widths = [width for width in self._widths if width <= longest]
        return max(widths, key=lambda w: gains[w - 1] / self._cost_of(rows * w) / (_LEAST_GAIN if w > 1 else 1))

    def settle(self, batch: Batch, places: list[int]) -> None:
        """Take the guesses of these rows, which have ended, out of the cache."""
        cache = self._forward.cache
        ends = cache.ends.copy()
        ends[places] = [len(self._rows[batch.rows[place]].text) for place in places]
        cache.trim(ends + cache.pads)


def speculator_for(call: Call, config: GenerationConfig, plan: Plan, forward: Forward) -> Speculator | None:
    if plan.ids is None or plan.max_new_tokens < 3:
        return None
    model, repeats = call.model, config.num_return_sequences
    prompts = [prompt.tolist() for prompt in (plan.ids if plan.prefill is None else plan.prefill.prompts)]
    guessers = [Guesser(bool(config.do_sample)) for _ in prompts]
    sources = call.processor_arguments.get("encoder_input_ids") if model.config.is_encoder_decoder else None
    if sources is not None and are_token_ids(sources) and len(sources) * repeats == len(plan.groups):
        for group, source in dict(zip(plan.groups[::repeats], sources.tolist(), strict=True)).items():
            guessers[group].read(source)
    for guesser, prompt in zip(guessers, prompts, strict=True):
        guesser.read(prompt)
    text_config = model.config.get_text_config(decoder=True)
    positions = min(getattr(text_config, name, None) or 2**31 for name in _POSITION_LIMITS)
    limits = call.per_row.values("max_new_tokens", plan.max_new_tokens) or [plan.max_new_tokens] * len(plan.groups)
    # A row's last token is never fed, and some models start their positions at 2.
    rows = [
        DraftRow(list(prompts[group]), guessers[group], min(len(prompts[group]) + limit - 1, positions - 2))
        for group, limit in zip(plan.groups, limits, strict=True)
    ]
    cost_of = matmul.pass_cost(forward.cache.device, (module for _, module in call.modules))
    return Speculator(forward, rows, cost_of, plan.is_ragged, call.lookup_tokens)
