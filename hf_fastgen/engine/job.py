"""`Job`: a call that is prepared and planned, and has only to be decoded."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, MaxTimeCriteria, PreTrainedModel

from hf_fastgen.controls.processors.rows import is_fastgen
from hf_fastgen.controls.sampling.rng import as_integer
from hf_fastgen.engine.outputs import Record
from hf_fastgen.engine.text import TextReader
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.planning import report
from hf_fastgen.planning.call import Call, Prompts
from hf_fastgen.planning.plan import DROPPING, REPLAY, Plan
from hf_fastgen.runtime.runner.batch import Batch
from hf_fastgen.runtime.runner.forward import Forward
from hf_fastgen.runtime.runner.request import Request
from hf_fastgen.runtime.runner.runner import Read, Runner, Steps
from hf_fastgen.utils.rows import index_of

# Is told of each step: the job's requests, and the log-probabilities of their new tokens if those are wanted.
OnStep = Callable[[list[Request], list[float] | None], None]
PAUSE = Read(torch.empty(0, device="cpu"))  # a job that yields it asks for nothing, and lets the others go on


class Listener(Protocol):
    """Follows the rows of jobs that search greedily or sample."""

    def follow(self, job: "Job", prompts: list[list[int]]) -> OnStep: ...


@dataclass(eq=False)
class Job:
    call: Call
    plan: Plan
    config: GenerationConfig
    input_ids: torch.Tensor  # [rows, length] as the loop sees them, each prompt repeated for its beams or samples
    prompts: torch.Tensor  # the same, as they are returned
    requests: list[Request]  # one for each row
    has_row_limits: bool  # no criterion in `criteria` stands for their limits
    processors: list
    criteria: list
    streamer: Any
    runner: Runner
    forward: Forward
    loop: Callable[["Job"], Steps[Any]]  # the sampling loop, or beam search
    batch: Batch = field(init=False)
    pauses_after_prompts: bool = False  # it yields `PAUSE` before its processors first run
    # The scheduler sets one of these at the end.
    output: Any = None
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.batch = Batch(self.input_ids, self.requests)

    def steps(self) -> Steps[Any]:
        """Yields the passes and reads that the job needs, and returns what `generate` does."""
        with contextlib.closing(self.runner):
            output = yield from self.loop(self)
        replayer = self.forward.replayer
        if replayer is not None and replayer.failure is not None:
            self.call.paths[REPLAY] = replayer.failure
        report.publish_call(self.call)
        return output

    def result(self) -> Any:
        """Returns the output, or raises the error."""
        error, self.error = self.error, None  # its traceback refers to this job
        if error is None:
            return self.output
        # Python replaces a `StopIteration` that leaves a generator, and a caller's streamer may stop a call with one.
        is_replaced = isinstance(error.__cause__, StopIteration) and error.args == ("generator raised StopIteration",)
        try:
            raise error.__cause__ if is_replaced else error  # type: ignore[misc]
        finally:
            del error

    @property
    def rows(self) -> int:
        """The number of rows that the model is still fed."""
        return len(self.batch.rows)

    @property
    def tokens(self) -> int:
        """The most tokens that those rows may come to have."""
        return self.rows * (self.input_ids.shape[1] + max(self.limits))

    @cached_property
    def limits(self) -> list[int]:
        """The most tokens that each row generates."""
        return [request.limit for request in self.requests]

    @property
    def model(self) -> PreTrainedModel:
        return self.call.model

    @property
    def options(self) -> dict[str, Any]:
        return self.call.settings.options

    @property
    def per_row(self) -> PerRow:
        return self.call.per_row

    @property
    def tokenizer(self) -> Any:
        return self.call.arguments.get("tokenizer")

    @property
    def listener(self) -> Listener | None:
        return self.call.mode.listener

    @property
    def pipeline(self) -> Prompts | None:
        """The part of a pipeline's input that this job serves."""
        return self.call.mode.prompts

    @property
    def custom_processors(self) -> list:
        """Those among `processors` that the caller passed."""
        return list(self.call.arguments.get("logits_processor") or ())

    @property
    def custom_criteria(self) -> list:
        return list(self.call.arguments.get("stopping_criteria") or ())

    def wants(self, flag: str) -> bool:
        """Whether the output is to hold what a flag such as `output_scores` asks for."""
        return bool(self.config.return_dict_in_generate and getattr(self.config, flag))

    @property
    def drops_rows(self) -> bool:
        return self.plan.takes(DROPPING)

    @property
    def wants_record(self) -> bool:
        return bool(self.config.return_dict_in_generate or self.pipeline or "output_logprobs" in self.options)

    @property
    def _rows_per_prompt(self) -> int:
        return max(self.config.num_beams, self.config.num_return_sequences)

    @property
    def list_indices(self) -> list[int]:
        """Each prompt's position in the pipeline's list, or else in the batch."""
        count = len(self.input_ids) // self._rows_per_prompt
        if self.pipeline and len(self.pipeline.list_indices) == count:
            return self.pipeline.list_indices
        return list(range(count))

    def seed(self) -> int | None:
        """The call's seed. A `torch.Generator` gives one for a pipeline's whole list."""
        seed = self.options.get("seed")
        drawn = self.pipeline.seeds if self.pipeline else {}
        if seed is not None and seed not in drawn:
            drawn[seed] = as_integer(seed)
        return drawn.get(seed)

    def criteria_but_length(self) -> list:
        """The criteria without the length limit that `generate` built, which `limits` stands for."""
        custom = set(map(id, self.custom_criteria))
        return [item for item in self.criteria if type(item) is not MaxLengthCriteria or id(item) in custom]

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
        """What an output's attributes are worked out from. A pipeline gets it too."""
        prompt_length, repeats = self.input_ids.shape[1], self._rows_per_prompt
        custom_limits = [
            criterion.max_length - prompt_length
            for criterion in self.criteria_but_length()
            if isinstance(criterion, MaxLengthCriteria)
        ]
        timers = [item for item in self.criteria if isinstance(item, MaxTimeCriteria)]
        prompt_logprobs = self.runner.prompt_logprobs
        record = Record(
            sequences,
            prompt_length,
            lengths,
            limits=[min([limit, *custom_limits]) for limit in limits],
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
