"""Everything that one run of a decoding loop works with."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, MaxTimeCriteria, PreTrainedModel

from hf_fastgen.engine.outputs import Record
from hf_fastgen.engine.prefixes import BucketedRunner
from hf_fastgen.engine.text import TextReader
from hf_fastgen.planning.call import Prompts
from hf_fastgen.planning.plan import DROPPING, Plan
from hf_fastgen.processors.rows import is_ours
from hf_fastgen.runner.model_runner import ModelRunner
from hf_fastgen.runner.rowwise import RowwiseRunner
from hf_fastgen.sampling.rng import as_integer
from hf_fastgen.utils.options import PerRow
from hf_fastgen.utils.rows import index_of


class Listener(Protocol):
    """Follows each row of the sampling loop."""

    def start(self, reader: TextReader, prompts: list[list[int]]) -> None: ...

    def step(
        self,
        tokens: list[int],
        was_live: list[bool],
        is_live: list[bool],
        logprobs: list[float] | None,
        reason_of: Callable[[int], str],
    ) -> None: ...


@dataclass
class Job:
    model: PreTrainedModel
    config: GenerationConfig
    options: dict[str, Any]
    per_row: PerRow
    input_ids: torch.Tensor  # [rows, length] as the loop sees them, each prompt repeated for its beams or samples
    prompts: torch.Tensor  # the same, as they are returned
    limits: list[int]  # [rows] of generated tokens
    has_row_limits: bool  # no criterion in `criteria` stands for `limits`
    pipeline: Prompts | None
    processors: list
    own_processors: list  # those among them that the caller passed
    criteria: list
    own_criteria: list
    runner: ModelRunner | BucketedRunner | RowwiseRunner
    plan: Plan
    tokenizer: Any = None
    streamer: Any = None
    listener: Listener | None = None

    def wants(self, flag: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, flag))

    @property
    def drops_rows(self) -> bool:
        return self.plan.takes(DROPPING)

    @property
    def wants_record(self) -> bool:
        return bool(self.config.return_dict_in_generate or self.pipeline or "output_logprobs" in self.options)

    @property
    def places(self) -> list[int]:
        prompts = len(self.input_ids) // max(self.config.num_beams, self.config.num_return_sequences)
        return self.pipeline.places if self.pipeline and len(self.pipeline.places) == prompts else list(range(prompts))

    def seed(self) -> int | None:
        """A generator gives one seed for a pipeline's whole list."""
        seed, drawn = self.options.get("seed"), self.pipeline.seeds if self.pipeline else {}
        if seed is not None and seed not in drawn:
            drawn[seed] = as_integer(seed)
        return drawn.get(seed)

    def criteria_but_length(self) -> list:
        """Without the length criterion that `generate` built, which `limits` stands for."""
        own = set(map(id, self.own_criteria))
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
            named_criteria=[item for item in self.criteria if is_ours(item) and hasattr(item, "finish_reason")],
            prompt_logprobs=None if prompt_logprobs is None else prompt_logprobs[::repeats],
            cached_tokens=index_of(self.runner.cached_tokens[::repeats], sequences.device),
            **more,
        )
        if self.pipeline is not None:
            self.pipeline.record = record
        return record
