"""Leaves a call before its end, for `explain` and for a closed `stream`.

The call returns, and does not raise: a wrapper such as PEFT's cleans up only after a `generate` that has returned.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.generation import (
    GenerateBeamDecoderOnlyOutput,
    GenerateBeamEncoderDecoderOutput,
    GenerateDecoderOnlyOutput,
    GenerateEncoderDecoderOutput,
)

from hf_fastgen.generation.preparation import stock_setting
from hf_fastgen.planning.call import CALL_MODE, CURRENT, Call, CallMode, DryRun

_MOST_LATE_CALLS = 10_000


class LoopAvoided(BaseException):
    """Goes from a hook to our own hook on `generate`, where the next thing would be a loop that we do not wrap."""


class Abandoned(BaseException):
    """The last resort against a wrapper that calls `generate` until it likes the answer."""


def dry_run(work: Callable[[], Any]) -> Call | None:
    """The first `generate` call of `work`, prepared for real and with its plan. None if our hooks saw none."""
    run = DryRun()
    mode, current = CALL_MODE.set(CallMode(dry_run=run)), CURRENT.set(None)
    try:
        work()
    except (Exception, Abandoned):
        if run.call is None:  # or else it is about the empty reply, which is not the caller's fault
            raise
    finally:
        CURRENT.reset(current)
        CALL_MODE.reset(mode)
    return run.call


def end_dry_run(call: Call) -> Any:
    assert call.mode.dry_run is not None
    call.mode.dry_run.call = call
    return empty_reply(call)


def late_reply(call: Call) -> Any:
    """For a wrapper that goes on when nobody waits for its answer, as Whisper does with each further segment."""
    if next(call.mode.late_calls) > _MOST_LATE_CALLS:
        raise Abandoned
    return empty_reply(call)


def _prompts(call: Call) -> torch.Tensor:
    """[inputs, length] what each returned sequence begins with."""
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
    vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", 1)
    step = torch.zeros(rows, vocabulary, device=sequences.device)
    keys: dict[str, Any] = {name: (step,) for name in ("scores", "logits") if setting(f"output_{name}")}
    if (setting("num_beams") or 1) == 1:
        return (GenerateEncoderDecoderOutput if is_seq2seq else GenerateDecoderOnlyOutput)(sequences, **keys)
    keys.update(sequences_scores=step[:, 0], beam_indices=torch.arange(rows, device=step.device)[:, None])
    return (GenerateBeamEncoderDecoderOutput if is_seq2seq else GenerateBeamDecoderOnlyOutput)(sequences, **keys)
