"""What `generate` returns when nobody wants its answer: to `prepare`, and after a stream is closed."""

from functools import partial
from typing import Any

import torch
from transformers.generation import (
    GenerateBeamDecoderOnlyOutput,
    GenerateBeamEncoderDecoderOutput,
    GenerateDecoderOnlyOutput,
    GenerateEncoderDecoderOutput,
)

from hf_fastgen.engine.preparation.configs import stock_setting
from hf_fastgen.planning.call import Call

_MOST_LATE_CALLS = 10_000


class Abandoned(BaseException):
    """The last resort against a wrapper that calls `generate` until it likes the answer."""


def late_reply(call: Call) -> Any:
    """Answers a wrapper that goes on when nobody waits for it, as Whisper does with each further segment."""
    if next(call.mode.late_calls) > _MOST_LATE_CALLS:
        raise Abandoned
    return empty_reply(call)


def _prompts(call: Call) -> torch.Tensor:
    """The tokens [inputs, length] that the returned sequences begin with."""
    model, inputs = call.model, call.inputs
    is_seq2seq = model.config.is_encoder_decoder
    for ids in [call.arguments.get("decoder_input_ids")] if is_seq2seq else inputs[:1]:
        if ids is not None and ids.dim() == 2 and not ids.is_floating_point():
            return ids
    return torch.zeros(len(inputs[0]) if inputs else 1, int(is_seq2seq), dtype=torch.long, device=model.device)


def empty_reply(call: Call) -> Any:
    """What `generate` would return if each row ended at once."""
    model, setting = call.model, partial(stock_setting, call.model, call.arguments)
    prompts = _prompts(call).repeat_interleave(setting("num_return_sequences") or 1, 0)
    eos = setting("eos_token_id")
    endings = [] if eos is None else torch.as_tensor(eos).flatten().tolist()
    sequences = torch.nn.functional.pad(prompts, (0, 1), value=endings[0] if endings else 0)
    if not setting("return_dict_in_generate"):
        return sequences

    rows, is_seq2seq = len(sequences), model.config.is_encoder_decoder
    step = torch.zeros(rows, call.facts.vocabulary, device=sequences.device)
    keys: dict[str, Any] = {name: (step,) for name in ("scores", "logits") if setting(f"output_{name}")}
    if (setting("num_beams") or 1) == 1:
        return (GenerateEncoderDecoderOutput if is_seq2seq else GenerateDecoderOnlyOutput)(sequences, **keys)
    keys.update(sequences_scores=step[:, 0], beam_indices=torch.arange(rows, device=step.device)[:, None])
    return (GenerateBeamEncoderDecoderOutput if is_seq2seq else GenerateBeamDecoderOnlyOutput)(sequences, **keys)
