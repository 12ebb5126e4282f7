"""Why each sequence ended, worked out afterwards for a call that one of stock's loops ran."""

from typing import Any

import torch
from transformers import MaxTimeCriteria, StopStringCriteria

from hf_fastgen.planning.call import Call
from hf_fastgen.processors.rows import is_fastgen


def finish_reasons(call: Call, output: Any) -> list[str] | None:
    """None if a loop of the caller's has returned something else than sequences."""
    sequences = getattr(output, "sequences", output)
    if not (call.processor_arguments and torch.is_tensor(sequences) and sequences.dim() == 2):
        return None
    return [_finish_reason(call, sequence) for sequence in sequences]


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
