"""Stock's output classes, with attributes that are worked out when first read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers.generation import (
    GenerateBeamDecoderOnlyOutput,
    GenerateBeamEncoderDecoderOutput,
    GenerateDecoderOnlyOutput,
    GenerateEncoderDecoderOutput,
)

from hf_fastgen.engine.text import TextReader
from hf_fastgen.text.calls.reply import Reply


@dataclass
class Record:
    """What a loop knows about each returned sequence."""

    sequences: torch.Tensor  # [sequences, length]
    prompt_length: int
    generated_lengths: torch.Tensor  # [sequences], 0 for a beam that was not found
    limits: list[int]  # of generated tokens
    eos_ids: set[int]
    is_out_of_time: bool
    reader: TextReader
    named_criteria: list  # each has a `finish_reason`, and `ends(row, prompt, generated)` on the host
    logprobs: torch.Tensor | None = None
    top_logprobs: torch.Tensor | None = None  # [sequences, steps, n]
    top_token_ids: torch.Tensor | None = None
    prompt_logprobs: torch.Tensor | None = None  # [prompts, prompt length]
    cached_tokens: torch.Tensor | None = None  # [prompts]
    live_sequences: torch.Tensor | None = None
    live_scores: torch.Tensor | None = None

    @cached_property
    def _rows(self) -> list[tuple[list[int], list[int]]]:
        start = self.prompt_length
        pairs = zip(self.sequences.tolist(), self.generated_lengths.tolist(), strict=True)
        return [(ids[:start], ids[start : start + length]) for ids, length in pairs]

    def _reading(self, row: int, prompt: list[int], generated: list[int]) -> tuple[str | None, bool]:
        text = self.reader.row(row, prompt)
        pieces = [text.add(token, count == len(generated)) for count, token in enumerate(generated, 1)]
        return "".join(pieces) if generated else None, text.met_stop_string

    @cached_property
    def texts(self) -> list[str | None]:
        return [self._reading(row, *ids)[0] for row, ids in enumerate(self._rows)]

    @cached_property
    def replies(self) -> list[Reply]:
        return [self.reader.calls.read(row, *ids) for row, ids in enumerate(self._rows)]

    @property
    def tool_calls(self) -> list[list[dict[str, Any]]]:
        return [reply.tool_calls for reply in self.replies]

    @property
    def invalid_tool_calls(self) -> list[list[dict[str, Any]]]:
        return [reply.invalid_tool_calls for reply in self.replies]

    @cached_property
    def finish_reasons(self) -> list[str]:
        return [self.finish_reason(row, *ids) for row, ids in enumerate(self._rows)]

    def finish_reason(self, row: int, prompt: list[int], generated: list[int]) -> str:
        if not generated:
            return "empty"
        if generated[-1] in self.eos_ids:
            return "eos"
        if self.reader.has_stop_strings and self.reader.can_read and self._reading(row, prompt, generated)[1]:
            return "stop_string"
        for criterion in self.named_criteria:
            if criterion.ends(row, prompt, generated):
                return criterion.finish_reason
        if len(generated) >= self.limits[row]:
            return "length"
        steps = self.sequences.shape[1] - self.prompt_length
        return "time" if self.is_out_of_time and len(generated) >= steps else "criteria"


class _Attribute:
    """Reads the output's record. An attribute, not a key: pipelines fail on keys that they do not know."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, output: Any, owner: type) -> Any:
        if output is None:
            return self
        if "_record" not in vars(output):
            raise AttributeError(f"`{self._name}` is lost, because the model's own `generate` rebuilt this output.")
        return getattr(output._record, self._name)


class _Attributes:
    texts = _Attribute()
    tool_calls = _Attribute()
    invalid_tool_calls = _Attribute()
    finish_reasons = _Attribute()
    generated_lengths = _Attribute()
    logprobs = _Attribute()
    top_logprobs = _Attribute()
    top_token_ids = _Attribute()
    prompt_logprobs = _Attribute()
    cached_tokens = _Attribute()
    live_sequences = _Attribute()
    live_scores = _Attribute()


@dataclass
class DecoderOnlyOutput(_Attributes, GenerateDecoderOnlyOutput): ...


@dataclass
class EncoderDecoderOutput(_Attributes, GenerateEncoderDecoderOutput): ...


@dataclass
class BeamDecoderOnlyOutput(_Attributes, GenerateBeamDecoderOnlyOutput): ...


@dataclass
class BeamEncoderDecoderOutput(_Attributes, GenerateBeamEncoderDecoderOutput): ...


def output_of(record: Record, is_seq2seq: bool, **keys: Any) -> Any:
    output: Any
    if "beam_indices" in keys:
        output = BeamEncoderDecoderOutput(**keys) if is_seq2seq else BeamDecoderOnlyOutput(**keys)
    else:
        output = EncoderDecoderOutput(**keys) if is_seq2seq else DecoderOnlyOutput(**keys)
    output._record = record
    return output
