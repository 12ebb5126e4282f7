"""Why each sequence ended, and its tool calls, worked out afterwards for a call that one of stock's loops ran."""

from typing import Any

import torch
from transformers import MaxTimeCriteria, StopStringCriteria

from hf_fastgen.controls.processors.rows import is_fastgen
from hf_fastgen.planning.call import Call
from hf_fastgen.text.calls.call_reader import CallReader
from hf_fastgen.text.calls.reply import Reply


def _sequences_of(call: Call, output: Any) -> list[torch.Tensor]:
    """The output's sequences, or none if a loop of the caller's has returned something else."""
    sequences = getattr(output, "sequences", output)
    return list(sequences) if call.processor_arguments and torch.is_tensor(sequences) and sequences.dim() == 2 else []


def finish_reasons(call: Call, output: Any) -> list[str]:
    return [_finish_reason(call, sequence) for sequence in _sequences_of(call, output)]


def replies(call: Call, output: Any) -> list[Reply]:
    reader = CallReader(call.arguments.get("tokenizer"), call.settings.options, call.per_row)
    start = call.processor_arguments.get("input_ids_seq_length")
    return [reader.read(0, ids[:start].tolist(), ids[start:].tolist()) for ids in _sequences_of(call, output)]


def _finish_reason(call: Call, sequence: torch.Tensor) -> str:
    config, start = (call.processor_arguments[name] for name in ("generation_config", "input_ids_seq_length"))
    eos_ids = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
    pad = None if config._pad_token_tensor is None else int(config._pad_token_tensor)
    ids = sequence.tolist()
    end = next((place for place in range(start, len(ids)) if ids[place] in eos_ids), len(ids))
    has_eos = end < len(ids)
    while not has_eos and end > start and ids[end - 1] == pad:
        end -= 1

    # These come first, since the padding after a row that they have ended may be the EOS token.
    for criterion in call.criteria if end > start else ():
        name = getattr(criterion, "finish_reason", None) if is_fastgen(criterion) else None
        name = "stop_string" if isinstance(criterion, StopStringCriteria) else name
        if name and criterion(sequence[None, :end], None).any():
            return name
    if has_eos:
        return "eos"
    if end >= config.max_length:
        return "length"
    timers = [criterion for criterion in call.criteria if isinstance(criterion, MaxTimeCriteria)]
    return "time" if any(timer(sequence[None], None).any() for timer in timers) else "criteria"
