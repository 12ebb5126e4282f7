"""Decides whether a pipeline's prompts run in batches, or one by one as in stock."""

from collections.abc import Mapping, Sized
from itertools import count
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, Pipeline, TextGenerationPipeline

from hf_fastgen.controls.processors.rows import is_fastgen
from hf_fastgen.engine.preparation.prepare import planned_call
from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.options.settings import LEVEL
from hf_fastgen.planning import plan, report
from hf_fastgen.planning.call import Call, settings_of
from hf_fastgen.planning.reasons.model import why_not_change_inputs
from hf_fastgen.planning.reasons.precision import keeps_bits, may_round, why_not_rowwise
from hf_fastgen.planning.reasons.samples import why_rows_keep_bits
from hf_fastgen.tasks.text_generation.batch_rules import (
    BATCHING,
    PADDING,
    BatchRules,
    is_changed,
    passed_by_hand,
    rules_of,
)
from hf_fastgen.tasks.text_generation.settings import is_requested, setting
from hf_fastgen.tasks.text_generation.stages import Stages
from hf_fastgen.utils.reason import ALLOW_ROUNDING, USE_STOCK_CODE, Reason

_STAGES = "preprocess", "forward", "_forward", "postprocess"
# Any other keyword goes to the model or to a streamer, and so holds for a whole call.
_KEYWORDS = {*vars(GenerationConfig()), *OPTIONS, LEVEL, "generation_config", "logits_processor", "stopping_criteria"}
_KEYWORDS |= {"tokenizer", "prefix_length", "assistant_model", "assistant_tokenizer"}
# The settings of stock that hold for a whole call, each with its value when off.
_PER_CALL = {"max_time": None, "guidance_scale": 1, "watermarking_config": None, "cache_implementation": "dynamic"}
_OWN_GENERATE = Reason("the model has a `generate` of its own", USE_STOCK_CODE)
_USE_AUTO = 'Pass `batch_size="auto"` to the pipeline.'
_USE_OPTION = "Use an option of `generate`, or one of hf_fastgen's classes, in its place."
_USE_STREAM = "Use `hf_fastgen.stream(pipeline, prompts)` in place of the streamer."


def rules_for(
    pipeline: TextGenerationPipeline, inputs: Any, batch_size: Any, params: Mapping[str, Any]
) -> BatchRules | None:
    """The rules for a list, or None if its prompts are left to stock. `batch_size` is None if the call has none."""
    reason = _why_not_these_inputs(pipeline, inputs, batch_size, params) or _why_not_this_pipeline(pipeline, params)
    rules = reason or _probed_rules(Stages(pipeline, params), params, is_asked=batch_size == "auto")
    if isinstance(rules, Reason):
        report.publish_list(pipeline, {BATCHING: rules})
        return None
    report.publish_list(pipeline, {BATCHING: None, PADDING: rules.against_padding})
    return rules


def _why_not_these_inputs(pipeline: Pipeline, inputs: Any, batch_size: Any, params: Mapping[str, Any]) -> Reason | None:
    if batch_size not in (None, "auto"):
        return Reason(f"`batch_size` is {batch_size}", _USE_AUTO)
    if isinstance(inputs, Sized) and len(inputs) < 2:
        return plan.ONE_INPUT
    if batch_size is None and not isinstance(inputs, Sized):
        return Reason('a generator may wait for earlier answers, so reading ahead needs `batch_size="auto"`', _USE_AUTO)
    if not is_requested(pipeline, params):
        return Reason("hf_fastgen is not installed", "Call `hf_fastgen.install()`.")
    return None


def _probed_rules(stages: Stages, params: Mapping[str, Any], is_asked: bool) -> BatchRules | Reason:
    """The rules for a call with those forward parameters, or why its prompts run one by one."""
    try:
        call = _probe(stages, params, next(iter(stages.per_row or ()), None))
    except ValueError:
        if not stages.per_row:
            raise
        # A fault of the first entry is raised in that prompt's turn. The call's `tool_choice` may count on rows' tools.
        call = _probe(stages, params, {"tools": [], "tool_choice": "none"})
    if call is None:
        return _OWN_GENERATE
    if reason := call.paths[plan.LOOP]:
        return reason
    config = call.processor_arguments["generation_config"]
    options = settings_of(config).options
    if reason := _why_not_these_options(config, options) or why_not_change_inputs(call.model, config):
        return reason
    if call.samples_freely and why_rows_keep_bits(config, options, stages.per_row):  # the probe had one entry
        return _probed_rules(stages, {**params, "exact": True}, is_asked)
    is_rowwise = not (is_asked or may_round(call))
    reason = _why_not_in_half_precision(call, config) if is_rowwise else None
    return reason or rules_of(call, stages, is_rowwise)


def _probe(stages: Stages, params: Mapping[str, Any], entry: Any) -> Call | None:
    """The call that the pipeline makes for a prompt of one token, with that entry in `per_row`."""
    token = next(token for token in count() if token not in stages.tokenizer.all_special_ids)
    prompt = {"input_ids": torch.tensor([[token]]), "attention_mask": torch.tensor([[1]]), "prompt_text": ""}
    if stages.per_row is not None:
        params = {**params, "per_row": [entry]}
    return planned_call(lambda: stages.run(prompt, [0], params))


def _why_not_this_pipeline(pipeline: TextGenerationPipeline, params: Mapping[str, Any]) -> Reason | None:
    for name in _STAGES:
        if getattr(getattr(pipeline, name), "__func__", None) is not getattr(TextGenerationPipeline, name):
            return Reason(f"the pipeline overrides `{name}`", USE_STOCK_CODE)
    model = pipeline.model
    if type(model).__module__.startswith("peft.") and "generate" not in vars(model):
        model = model.get_base_model()
    if getattr(model.generate, "__func__", None) is not GenerationMixin.generate or model.config.is_encoder_decoder:
        return _OWN_GENERATE
    if unknown := [name for name, value in params.items() if name not in _KEYWORDS and value is not None]:
        return Reason(f"the call has `{unknown[0]}`", _USE_STREAM if unknown[0] == "streamer" else None)
    if setting(pipeline, params, "token_healing"):
        return Reason("`token_healing` is set", "Leave out `token_healing`, unless you need it.")
    if others := [item for item in passed_by_hand(params) if not is_fastgen(item)]:
        return Reason(f"the caller passed a {type(others[0]).__name__}", _USE_OPTION)
    return None


def _why_not_in_half_precision(call: Call, config: GenerationConfig) -> Reason | None:
    if call.settings.options.get(plan.DRAFTS):
        return Reason("in half precision, prompts take drafts one at a time", "Leave out `speculate=True`.")
    if not keeps_bits(call, config):
        return Reason(
            "in half precision, the beams or samples of several prompts round differently in one batch", ALLOW_ROUNDING
        )
    return why_not_rowwise(call, call.paths[plan.REPLAY])


def _why_not_these_options(config: GenerationConfig, options: dict[str, Any]) -> Reason | None:
    if name := next((name for name, off in _PER_CALL.items() if is_changed(config, name, off)), None):
        return Reason(f"`{name}` is set, and holds for a whole call", f"Leave out `{name}`, unless you need it.")
    if config.return_dict_in_generate and (config.output_scores or config.output_logits or config.num_beams > 1):
        return Reason(
            "the results hold tensors that have the shape of their batch", "Leave out `return_dict_in_generate`."
        )
    if config.num_beams > 1 and config.do_sample and "seed" in options:
        return Reason("beam sampling draws for a whole batch from one stream", "Leave out `seed`.")
    scorer, merger = options.get("beam_scorer"), options.get("beam_merge", "text")
    if (scorer and not is_fastgen(scorer)) or not (merger == "text" or is_fastgen(merger)):
        return Reason("the caller passed a scorer or a merger of their own", _USE_OPTION)
    return None
