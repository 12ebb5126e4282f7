"""Everything that one run of a decoding loop works with."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, MaxTimeCriteria, PreTrainedModel

from hf_fastgen.engine.batch import Batch
from hf_fastgen.engine.outputs import Record
from hf_fastgen.engine.request import Request
from hf_fastgen.engine.text import TextReader
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.planning.call import Prompts
from hf_fastgen.planning.plan import DROPPING, Plan
from hf_fastgen.processors.rows import is_fastgen
from hf_fastgen.sampling.rng import as_integer
from hf_fastgen.utils.rows import index_of


class Listener(Protocol):
    """Follows each row of the sampling loop."""

    def start(self, reader: TextReader, prompts: list[list[int]]) -> None: ...

    def step(self, requests: list[Request], logprobs: list[float] | None) -> None: ...


class Runner:
    """All that a loop knows of the model: a batch in, logits out. `indices` count among the batch's fed rows."""

    is_compiled = can_trim = False
    can_join = False  # it has `next_passes`
    steps_left = 0
    prompt_logprobs: torch.Tensor | None = None  # [rows, length]
    cached_tokens: list[int]  # of each row's prompt

    def logits(self, batch: Batch) -> torch.Tensor:
        """[fed rows, vocabulary] for the next token."""
        raise NotImplementedError

    def next_passes(self, batch: Batch) -> list[Any]:
        """In place of `logits`, for whoever runs these passes together with others."""
        raise NotImplementedError

    def logits_of(self, batch: Batch, results: list[torch.Tensor]) -> torch.Tensor:
        """[fed rows, vocabulary] from the results of those passes."""
        return results[0][:, 0]

    def prefetched(self, batch: Batch) -> list[tuple[list[int], torch.Tensor]]:
        """For each further step that needs no pass: the token that each fed row has to choose first, and the logits."""
        return []

    def reorder(self, parents: list[int]) -> None:
        """Each fed row takes the history of the one at its entry in `parents`, a beam of the same input."""
        raise NotImplementedError

    def filter(self, batch: Batch, indices: list[int]) -> None:
        """Go on with these rows."""
        raise NotImplementedError

    def trim(self, steps: int) -> None:
        """Take back the last passes, which ran past the end."""
        raise NotImplementedError

    def release(self, batch: Batch, indices: list[int]) -> None:
        """These rows have ended."""

    def outputs(self, batch: Batch) -> dict[str, Any]:
        """The keys of stock's output that come from the model."""
        return {}


@dataclass
class Job:
    model: PreTrainedModel
    config: GenerationConfig
    options: dict[str, Any]
    per_row: PerRow
    input_ids: torch.Tensor  # [rows, length] as the loop sees them, each prompt repeated for its beams or samples
    prompts: torch.Tensor  # the same, as they are returned
    requests: list[Request]
    has_row_limits: bool  # no criterion in `criteria` stands for their limits
    pipeline: Prompts | None
    processors: list
    custom_processors: list  # those among them that the caller passed
    criteria: list
    custom_criteria: list
    runner: Runner
    plan: Plan
    tokenizer: Any = None
    streamer: Any = None
    listener: Listener | None = None

    def wants(self, flag: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, flag))

    @property
    def limits(self) -> list[int]:
        return [request.limit for request in self.requests]

    @property
    def drops_rows(self) -> bool:
        return self.plan.takes(DROPPING)

    @property
    def wants_record(self) -> bool:
        return bool(self.config.return_dict_in_generate or self.pipeline or "output_logprobs" in self.options)

    @property
    def list_indices(self) -> list[int]:
        prompts = len(self.input_ids) // max(self.config.num_beams, self.config.num_return_sequences)
        return (
            self.pipeline.list_indices
            if self.pipeline and len(self.pipeline.list_indices) == prompts
            else list(range(prompts))
        )

    def seed(self) -> int | None:
        """A generator gives one seed for a pipeline's whole list."""
        seed, drawn = self.options.get("seed"), self.pipeline.seeds if self.pipeline else {}
        if seed is not None and seed not in drawn:
            drawn[seed] = as_integer(seed)
        return drawn.get(seed)

    def criteria_but_length(self) -> list:
        """Without the length criterion that `generate` built, which `limits` stands for."""
        own = set(map(id, self.custom_criteria))
        return [item for item in self.criteria if type(item) is not MaxLengthCriteria or id(item) in own]

    @cached_property
    def eos_ids(self) -> set[int]:
        tensors = [item.eos_token_id for item in self.criteria if isinstance(item, EosTokenCriteria)]
        return {token for ids in tensors for token in ids.reshape(-1).tolist()}

    def reader(self) -> TextReader:
        return TextReader(self.tokenizer, self.criteria, self.input_ids.shape[1], self.options, self.per_row)

    def returned(self, sequences: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        """`sequences`, which continue those `rows`, with the prompts as the caller laid them out."""
        return torch.cat([self.prompts[rows], sequences[:, self.prompts.shape[1] :]], 1)

    def record(self, sequences: torch.Tensor, lengths: torch.Tensor, limits: list[int], **more: Any) -> Record:
        length = self.input_ids.shape[1]
        bounds = [
            item.max_length - length for item in self.criteria_but_length() if isinstance(item, MaxLengthCriteria)
        ]
        timers = [item for item in self.criteria if isinstance(item, MaxTimeCriteria)]
        repeats = max(self.config.num_beams, self.config.num_return_sequences)
        prompt_logprobs = self.runner.prompt_logprobs
        record = Record(
            sequences,
            length,
            lengths,
            limits=[min([limit, *bounds]) for limit in limits],
            eos_ids=self.eos_ids,
            is_out_of_time=any(time.time() - timer.initial_timestamp > timer.max_time for timer in timers),
            reader=self.reader(),
            named_criteria=[item for item in self.criteria if is_fastgen(item) and hasattr(item, "finish_reason")],
            prompt_logprobs=None if prompt_logprobs is None else prompt_logprobs[::repeats],
            cached_tokens=index_of(self.runner.cached_tokens[::repeats], sequences.device),
            **more,
        )
        if self.pipeline is not None:
            self.pipeline.record = record
        return record
