"""Turns a call that `generate` has prepared into a job for one of our loops, and runs it."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import ForcedEOSTokenLogitsProcessor, GenerationConfig, MaxLengthCriteria

from hf_fastgen.beam.loop import BeamLoop
from hf_fastgen.drafts.build import with_drafts
from hf_fastgen.engine.job import Job, Runner
from hf_fastgen.engine.loop import SamplingLoop, pad_token_of
from hf_fastgen.engine.request import Request
from hf_fastgen.generation.early_exit import end_dry_run
from hf_fastgen.planning import fallbacks, plan, report, tested
from hf_fastgen.planning.call import Call
from hf_fastgen.processors.suppression import RowForcedEos
from hf_fastgen.runner import buckets
from hf_fastgen.runner.encoder import encode_distinct
from hf_fastgen.runner.forward import Forward
from hf_fastgen.runner.model_runner import ModelRunner
from hf_fastgen.runner.rowwise import RowwiseRunner
from hf_fastgen.sampling.sampler import narrowing_cut, split_warpers
from hf_fastgen.utils import compat
from hf_fastgen.utils.reason import Reason
from hf_fastgen.utils.rows import index_of

_ENDLESS = 2**23  # tokens, for a limit of infinity
_NO_CUT = Reason(
    "`top_k` is off, or another warper needs all tokens",
    "Pass a `top_k`, such as 50, if there is none and the distribution may be cut there.",
)


def run(
    call: Call, input_ids: torch.Tensor, processors: list, criteria: list, config: GenerationConfig, kwargs: dict
) -> Any:
    """`kwargs` are the further keywords of stock's loop."""
    model, (rows, length) = call.model, input_ids.shape
    model_kwargs = {name: value for name, value in kwargs.items() if name not in ("streamer", "synced_gpus")}
    if config.use_cache and tested.POOLED in tested.traits_of(model):
        compat.ensure_cache(model, model_kwargs)
    loop_ids, parts = _prefix_parts(call, input_ids, config, model_kwargs)
    row_limits = _row_limits(call, config, rows, length, parts)
    limits = _limits(config, criteria, rows, length, row_limits)
    is_static = getattr(model_kwargs.get(compat.CACHE), "is_compileable", False)
    if is_static and row_limits and length + max(row_limits) > config.max_length:
        raise ValueError(
            "`per_row` asks for more tokens than the static cache holds. Raise the call's `max_new_tokens`."
        )

    tokenizer, own = call.arguments.get("tokenizer"), list(call.arguments.get("logits_processor") or ())
    warpers = split_warpers(processors, own)[1]
    if config.do_sample and config.num_beams == 1:
        call.paths[plan.NARROWING] = None if narrowing_cut(warpers) else _NO_CUT
    if "per_row" in call.settings.options and (config.watermarking_config or getattr(config, "top_h", None)):
        raise ValueError("Cannot use `per_row`: `watermarking_config` and `top_h` apply to the whole batch.")
    _check_logprobs(call, model_kwargs, bool(parts))
    has_pad = config.num_beams > 1 or pad_token_of(config, tokenizer) is not None
    call_plan = plan.make_plan(call, config, loop_ids, model_kwargs, max(limits), has_pad)
    call.paths = dict(call_plan.fallback_reasons)
    report.log_plan(model, call.paths)
    if call.mode.dry_run is not None:
        return end_dry_run(call)
    if call.mode.listener is not None:
        criteria = [*criteria, call.mode.listener.stops]

    def runner_of(ids: torch.Tensor, kwargs: dict) -> ModelRunner:
        own_plan = plan.make_plan(call, config, ids, kwargs, max(limits), has_pad)
        return ModelRunner(
            call, config, replace(own_plan, fallback_reasons=call_plan.fallback_reasons), kwargs, with_drafts
        )

    runner: Runner
    if parts:
        runner = buckets.runner_for(runner_of, model.config.model_type, loop_ids, parts, model_kwargs)
        processors = buckets.processors_by_part(
            processors,
            own + warpers,
            parts,
            lambda part: _processors_for_part(call, config, part, row_limits or limits),
        )
    else:
        if call_plan.is_rowwise and rows > 1:
            runner = RowwiseRunner(runner_of, Forward(call, call_plan, input_ids.device), model_kwargs)
        else:
            runner = ModelRunner(call, config, call_plan, model_kwargs, with_drafts)
        processors = _with_limits(processors, own, length, row_limits, input_ids.device)
    job = Job(
        model=model,
        config=config,
        options=call.settings.options,
        per_row=call.per_row,
        input_ids=loop_ids,
        prompts=input_ids,
        requests=_requests(call, config, limits),
        has_row_limits=row_limits is not None,
        pipeline=call.mode.prompts,
        processors=processors,
        custom_processors=own,
        criteria=criteria,
        custom_criteria=list(call.arguments.get("stopping_criteria") or ()),
        runner=runner,
        plan=call_plan,
        tokenizer=tokenizer,
        streamer=kwargs.get("streamer"),
        listener=call.mode.listener,
    )
    if config.num_beams > 1:
        return BeamLoop(job).run()
    if job.pipeline is None or job.pipeline.refill is None:
        return SamplingLoop(job).run()
    job.pipeline.refill.run(call, SamplingLoop(job), Forward(call, call_plan, input_ids.device))
    return input_ids  # the pipeline takes the answers from the loop's record


def run_encoder(
    call: Call | None, config: GenerationConfig, encode: Callable[[Any, dict], dict], inputs: Any, model_kwargs: dict
) -> dict:
    """On the distinct inputs without their padding, where the model allows it."""
    if call is None or len(inputs) < 2 or fallbacks.loop_fallback(call.model, call, config, call.settings):
        return encode(inputs, model_kwargs)
    model, given = call.model, {name: value for name, value in model_kwargs.items() if name != "decoder_input_ids"}
    closed = fallbacks.inputs_fallback(model, given, len(inputs)) or fallbacks.model_fallback(model, config, call)
    padded = call.paths[plan.UNPADDED] = closed or fallbacks.padding_fallback(model)
    if closed or tested.ROWS not in tested.traits_of(model):
        return encode(inputs, model_kwargs)
    model_kwargs, is_trimmed = encode_distinct(encode, inputs, model_kwargs, may_trim=not padded)
    if not (padded or is_trimmed):
        call.paths[plan.UNPADDED] = plan.LITTLE_PADDING
    return model_kwargs


def _requests(call: Call, config: GenerationConfig, limits: list[int]) -> list[Request]:
    entries = call.per_row.rows or [{}] * len(limits)
    is_sampled = call.per_row.values("do_sample", bool(config.do_sample)) or [bool(config.do_sample)] * len(limits)
    rows = zip(limits, is_sampled, entries, strict=True)
    return [Request(limit, sampled, entry.get("seed"), entry) for limit, sampled, entry in rows]


def _check_logprobs(call: Call, model_kwargs: dict, has_padded_prefixes: bool) -> None:
    options = call.settings.options
    if options.get("top_logprobs", 0) > (
        size := getattr(call.model.config.get_text_config(decoder=True), "vocab_size", math.inf)
    ):
        raise ValueError(f"`top_logprobs` is {options['top_logprobs']}, but the vocabulary has {size} tokens.")
    conflicts = {
        "the caller's cache stands for a part of the prompt": call.has_custom_cache,
        "the prompts are embeddings": not call.model.config.is_encoder_decoder and "inputs_embeds" in model_kwargs,
        "the decoder's prefixes are padded": has_padded_prefixes,
    }
    for conflict, holds in conflicts.items():
        if holds and options.get("prompt_logprobs"):
            raise ValueError(f"Cannot use `prompt_logprobs`: {conflict}.")


def _prefix_parts(
    call: Call, input_ids: torch.Tensor, config: GenerationConfig, model_kwargs: dict
) -> tuple[torch.Tensor, list[buckets.LengthBucket]]:
    mask, model_config = model_kwargs.get("decoder_attention_mask"), call.model.config
    # Whisper pads its own prefixes, and neither it nor Donut begins one with the start token.
    is_special = model_config.model_type in ("whisper", "vision-encoder-decoder")
    if mask is None or is_special or mask.shape != input_ids.shape or mask.all():
        return input_ids, []
    fallback_reason = call.paths[plan.PREFIXES] = fallbacks.rows_fallback(call, config, model_kwargs, len(input_ids))
    return (input_ids, []) if fallback_reason else buckets.split(input_ids, mask, config._decoder_start_token_tensor)


def _tokens_until(max_length: float, length: int) -> int:
    """Stock compares lengths with a limit that may be any number, and only after the first token."""
    return max(math.ceil(min(max_length - length, _ENDLESS)), 1)


def _row_limits(
    call: Call, config: GenerationConfig, rows: int, length: int, parts: list[buckets.LengthBucket]
) -> list[int] | None:
    """What stands for `max_new_tokens` in each row, unless the config's does in all."""
    common = [_tokens_until(config.max_length, length)] * rows
    limits = list(common)
    if config.max_new_tokens is None and config.max_length == call.given_max_length:  # padding does not count
        for part in parts:
            for row in part.rows:
                limits[row] = _tokens_until(config.max_length, part.prefixes.shape[1])
    if own := call.per_row.values("max_new_tokens", 0):
        return [int(row_limit or limit) for row_limit, limit in zip(own, limits, strict=True)]
    return None if limits == common else limits


def _limits(
    config: GenerationConfig, criteria: list, rows: int, length: int, row_limits: list[int] | None
) -> list[int]:
    """The most tokens that each row will generate. The caller's own length criterion replaces the built one."""
    if config.num_beams > 1 and config.max_length == math.inf:
        raise ValueError("Beam search needs a finite `max_length` or `max_new_tokens`.")
    bounds = [item.max_length for item in criteria if type(item) is MaxLengthCriteria and config.num_beams == 1]
    return row_limits or [_tokens_until(min(bounds, default=config.max_length), length)] * rows


def _with_limits(processors: list, own: list, length: int, limits: list[int] | None, device: torch.device) -> list:
    if limits is None:
        return processors
    return [
        RowForcedEos(index_of(limits, device)[:, None] + length, processor.eos_token_id.to(device).reshape(-1))
        if type(processor) is ForcedEOSTokenLogitsProcessor and not any(processor is other for other in own)
        else processor
        for processor in processors
    ]


def _processors_for_part(call: Call, config: GenerationConfig, part: buckets.LengthBucket, limits: list[int]) -> list:
    length, alone = part.prefixes.shape[1], copy.copy(config)
    if config.min_new_tokens is not None:
        alone.min_length = length + config.min_new_tokens
    changes = {"generation_config": alone, "input_ids_seq_length": length, "model_kwargs": {}}
    arguments = call.processor_arguments
    processors = call.model._get_logits_processor(**{**arguments, **changes})
    call.processor_arguments = arguments
    own = arguments.get("logits_processor") or []
    return _with_limits(processors, own, length, limits, part.index.device)
