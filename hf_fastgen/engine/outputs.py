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


@dataclass
class Record:
    """What a loop knows about each returned sequence."""

    sequences: torch.Tensor  # [sequences, length]
    prompt_length: int
    generated_lengths: torch.Tensor  # [sequences], 0 for a beam that was not found
    limits: list[int]  # of generated tokens
    eos_ids: list[torch.Tensor]
    is_out_of_time: bool
    reader: TextReader
    named_criteria: list  # each has a `finish_reason`, and `ends(row, prompt, generated)` on the host
    logprobs: torch.Tensor | None = None
    live_sequences: torch.Tensor | None = None
    live_scores: torch.Tensor | None = None

    @cached_property
    def _rows(self) -> list[tuple[list[int], list[int]]]:
        start = self.prompt_length
        pairs = zip(self.sequences.tolist(), self.generated_lengths.tolist(), strict=True)
        return [(ids[:start], ids[start : start + length]) for ids, length in pairs]

    @cached_property
    def _readings(self) -> list[tuple[str | None, bool]]:
        readings = []
        for row, (prompt, generated) in enumerate(self._rows):
            text = self.reader.row(row, prompt)
            pieces = [text.add(token, count == len(generated)) for count, token in enumerate(generated, 1)]
            readings.append(("".join(pieces) if generated else None, text.met_stop_string))
        return readings

    @cached_property
    def texts(self) -> list[str | None]:
        return [text for text, _ in self._readings]

    @cached_property
    def finish_reasons(self) -> list[str]:
        eos_ids = {token for ids in self.eos_ids for token in ids.reshape(-1).tolist()}
        steps = self.sequences.shape[1] - self.prompt_length

        def reason(row: int, generated: list[int]) -> str:
            if not generated:
                return "empty"
            if generated[-1] in eos_ids:
                return "eos"
            if self.reader.has_stop_strings and self.reader.can_read and self._readings[row][1]:
                return "stop_string"
            for criterion in self.named_criteria:
                if criterion.ends(row, *self._rows[row]):
                    return criterion.finish_reason
            if len(generated) >= self.limits[row]:
                return "length"
            return "time" if self.is_out_of_time and len(generated) == steps else "criteria"

        return [reason(row, generated) for row, (_, generated) in enumerate(self._rows)]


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
    finish_reasons = _Attribute()
    generated_lengths = _Attribute()
    logprobs = _Attribute()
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
    kinds = (
        (BeamDecoderOnlyOutput, BeamEncoderDecoderOutput)
        if "beam_indices" in keys
        else (DecoderOnlyOutput, EncoderDecoderOutput)
    )
    output = kinds[is_seq2seq](**keys)
    output._record = record
    return output
