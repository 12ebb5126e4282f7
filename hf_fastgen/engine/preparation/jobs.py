"""Turns a call that `generate` has prepared into a `Job`."""

import copy
import functools
import math
from dataclasses import replace
from typing import Any

import torch
from transformers import ForcedEOSTokenLogitsProcessor, GenerationConfig, MaxLengthCriteria

from hf_fastgen.controls.processors.rows import is_among
from hf_fastgen.controls.processors.suppression import RowForcedEos
from hf_fastgen.controls.sampling.sampler import narrowing_cut, split_warpers
from hf_fastgen.engine.beam.loop import search_beams
from hf_fastgen.engine.drafts.build import with_drafts
from hf_fastgen.engine.job import Job
from hf_fastgen.engine.sampling_loop import pad_token_of, sample
from hf_fastgen.planning import plan, report
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.model import tested
from hf_fastgen.planning.plan import Plan
from hf_fastgen.planning.planner import Planner
from hf_fastgen.planning.reasons.inputs import why_not_select_rows
from hf_fastgen.runtime.replay.replayer import Replayer
from hf_fastgen.runtime.runner.buckets import LengthBucket, processors_by_bucket, runner_for, split_by_length
from hf_fastgen.runtime.runner.forward import Forward
from hf_fastgen.runtime.runner.model_runner import ModelRunner
from hf_fastgen.runtime.runner.own_cache import OwnCacheRunner
from hf_fastgen.runtime.runner.request import Request
from hf_fastgen.runtime.runner.rowwise import RowwiseRunner
from hf_fastgen.runtime.runner.runner import Runner
from hf_fastgen.utils import compat
from hf_fastgen.utils.reason import Reason
from hf_fastgen.utils.rows import index_of

ENDLESS = 2**23  # tokens, for a limit of infinity
_NO_CUT = Reason(
    "`top_k` is off, or another warper needs all tokens",
    "Pass a `top_k`, such as 50, if there is none and the distribution may be cut there.",
)


def make_job(
    call: Call, input_ids: torch.Tensor, processors: list, criteria: list, config: GenerationConfig, kwargs: dict
) -> Job:
    """Takes the arguments of stock's loop. `kwargs` are its further keywords."""
    rows, length = input_ids.shape
    model_kwargs = {name: value for name, value in kwargs.items() if name not in ("streamer", "synced_gpus")}
    if config.use_cache and tested.POOLED in call.facts.traits:
        compat.ensure_cache(call.model, model_kwargs)
    loop_ids, buckets = _split_decoder_prefixes(call, input_ids, config, model_kwargs)
    row_limits = _row_limits(call, config, rows, length, buckets)
    limits = _limits(config, criteria, rows, length, row_limits)
    _refuse_row_conflicts(call, config, model_kwargs, length + max(row_limits) if row_limits else 0)
    _refuse_logprob_conflicts(call, model_kwargs, bool(buckets))

    custom = list(call.arguments.get("logits_processor") or ())
    _, warpers = split_warpers(processors, custom)
    if config.do_sample and config.num_beams == 1:
        call.paths[plan.NARROWING] = None if narrowing_cut(warpers) else _NO_CUT
    has_pad = config.num_beams > 1 or pad_token_of(config, call.arguments.get("tokenizer")) is not None
    planner = Planner(call, config, loop_ids, model_kwargs, max(limits), has_pad)
    job_plan = planner.make_plan()
    call.paths = dict(job_plan.paths)
    report.log_plan(call.model, call.paths)

    if buckets:
        rebuild = functools.partial(_processors_for_bucket, call, config, row_limits or limits)
        processors = processors_by_bucket(processors, custom + warpers, buckets, rebuild)
    else:
        processors = _with_limits(processors, custom, length, row_limits, input_ids.device)
    if call.mode.listener is not None:
        criteria = [*criteria, call.mode.listener.stops]
    forward = _forward(call, job_plan, input_ids.device)
    return Job(
        call,
        job_plan,
        config,
        input_ids=loop_ids,
        prompts=input_ids,
        requests=_requests(call, config, limits),
        has_row_limits=row_limits is not None,
        processors=processors,
        criteria=criteria,
        streamer=kwargs.get("streamer"),
        runner=_runner(planner, job_plan, forward, buckets),
        forward=forward,
        loop=search_beams if config.num_beams > 1 else sample,
    )


def _forward(call: Call, job_plan: Plan, device: torch.device) -> Forward:
    replayer = None
    if job_plan.takes(plan.REPLAY):
        replayer = Replayer(call.facts.modules, device, job_plan.takes(plan.GRAPHS), job_plan.has_callbacks)
    return Forward(call.model, device, replayer, call.adapters, call.tally)


def _runner(planner: Planner, job_plan: Plan, forward: Forward, buckets: list[LengthBucket]) -> Runner:
    call, config, model_kwargs = planner.call, planner.config, planner.model_kwargs

    def runner_of(own_plan: Plan, kwargs: dict) -> ModelRunner:
        add_drafts = functools.partial(with_drafts, call, config, own_plan)
        kind = OwnCacheRunner if call.has_custom_cache else ModelRunner
        return kind(forward, config, own_plan.feeding, kwargs, add_drafts)

    def runner_of_bucket(input_ids: torch.Tensor, kwargs: dict) -> ModelRunner:
        feeding = replace(planner, input_ids=input_ids, model_kwargs=kwargs).feeding()
        return runner_of(replace(job_plan, feeding=feeding), kwargs)

    if buckets:
        return runner_for(runner_of_bucket, call.model.config.model_type, planner.input_ids, buckets, model_kwargs)
    if job_plan.is_rowwise and len(planner.input_ids) > 1:
        return RowwiseRunner(runner_of_bucket, model_kwargs)
    return runner_of(job_plan, model_kwargs)


def _requests(call: Call, config: GenerationConfig, limits: list[int]) -> list[Request]:
    entries = call.per_row.rows or [{}] * len(limits)
    is_sampled = call.per_row.values("do_sample", bool(config.do_sample)) or [bool(config.do_sample)] * len(limits)
    rows = zip(limits, is_sampled, entries, strict=True)
    return [Request(limit, sampled, entry.get("seed"), entry) for limit, sampled, entry in rows]


def _refuse_row_conflicts(call: Call, config: GenerationConfig, model_kwargs: dict, longest_row: int) -> None:
    is_static = getattr(model_kwargs.get(compat.CACHE), "is_compileable", False)
    if is_static and longest_row > config.max_length:
        raise ValueError(
            "`per_row` asks for more tokens than the static cache holds. Raise the call's `max_new_tokens`."
        )
    if "per_row" in call.settings.options and (config.watermarking_config or getattr(config, "top_h", None)):
        raise ValueError("Cannot use `per_row`: `watermarking_config` and `top_h` apply to the whole batch.")


def _refuse_logprob_conflicts(call: Call, model_kwargs: dict, has_padded_prefixes: bool) -> None:
    options = call.settings.options
    if "top_logprobs" in options and options["top_logprobs"] > call.facts.vocabulary:
        raise ValueError(
            f"`top_logprobs` is {options['top_logprobs']}, but the vocabulary has {call.facts.vocabulary} tokens."
        )
    conflicts = {
        "the caller's cache stands for a part of the prompt": call.has_custom_cache,
        "the prompts are embeddings": not call.model.config.is_encoder_decoder and "inputs_embeds" in model_kwargs,
        "the decoder's prefixes are padded": has_padded_prefixes,
    }
    for conflict, holds in conflicts.items():
        if holds and options.get("prompt_logprobs"):
            raise ValueError(f"Cannot use `prompt_logprobs`: {conflict}.")


def _split_decoder_prefixes(
    call: Call, input_ids: torch.Tensor, config: GenerationConfig, model_kwargs: dict
) -> tuple[torch.Tensor, list[LengthBucket]]:
    """The ids for the loop, and a bucket for each length if `decoder_input_ids` are padded."""
    mask = model_kwargs.get("decoder_attention_mask")
    # Whisper pads its own prefixes, and neither it nor Donut begins one with the start token.
    is_special = call.model.config.model_type in ("whisper", "vision-encoder-decoder")
    if mask is None or is_special or mask.shape != input_ids.shape or mask.all():
        return input_ids, []
    call.paths[plan.PREFIXES] = why_not_select_rows(call, config, model_kwargs, len(input_ids))
    if call.paths[plan.PREFIXES]:
        return input_ids, []
    return split_by_length(input_ids, mask, config._decoder_start_token_tensor)


def _tokens_until(max_length: float, length: int) -> int:
    """Stock compares lengths with a limit that may be any number, and only after the first token."""
    return max(math.ceil(min(max_length - length, ENDLESS)), 1)


def _row_limits(
    call: Call, config: GenerationConfig, rows: int, length: int, buckets: list[LengthBucket]
) -> list[int] | None:
    """What stands for `max_new_tokens` in each row, unless the config's does in all."""
    common = [_tokens_until(config.max_length, length)] * rows
    limits = list(common)
    if config.max_new_tokens is None and config.max_length == call.given_max_length:  # padding does not count
        for bucket in buckets:
            for row in bucket.rows:
                limits[row] = _tokens_until(config.max_length, bucket.prefixes.shape[1])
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


def _with_limits(processors: list, custom: list, length: int, limits: list[int] | None, device: torch.device) -> list:
    """Makes the processor for `forced_eos_token_id` heed each row's own limit."""
    if limits is None:
        return processors

    def for_rows(processor: Any) -> Any:
        if type(processor) is not ForcedEOSTokenLogitsProcessor or is_among(processor, custom):
            return processor
        return RowForcedEos(index_of(limits, device)[:, None] + length, processor.eos_token_id.to(device).reshape(-1))

    return list(map(for_rows, processors))


def _processors_for_bucket(call: Call, config: GenerationConfig, limits: list[int], bucket: LengthBucket) -> list:
    """The processors that `generate` would build if every prefix had this bucket's length."""
    length, alone = bucket.prefixes.shape[1], copy.copy(config)
    if config.min_new_tokens is not None:
        alone.min_length = length + config.min_new_tokens
    arguments = call.processor_arguments
    changes = {"generation_config": alone, "input_ids_seq_length": length, "model_kwargs": {}}
    processors = call.model._get_logits_processor(**{**arguments, **changes})
    call.processor_arguments = arguments  # which our hook has overwritten
    return _with_limits(processors, arguments.get("logits_processor") or [], length, limits, bucket.index.device)
