"""Decides whose loop serves a call that has an `assistant_model`."""

from dataclasses import replace
from typing import Any

from transformers import GenerationConfig

from hf_fastgen.engine.preparation.configs import why_synced
from hf_fastgen.planning import conflicts, plan
from hf_fastgen.planning.call import ASSISTANT, Call, CallMode
from hf_fastgen.planning.reasons import assistants, precision
from hf_fastgen.planning.reasons.loop import LOOPS, why_not_our_loop
from hf_fastgen.planning.reasons.replay import why_not_replay
from hf_fastgen.utils.reason import Reason
from hf_fastgen.utils.warning import warn


def take_assistant(call: Call, config: GenerationConfig, model_kwargs: dict[str, Any]) -> None:
    """Our drafts stand in for stock's assisted generation, where both models can take them."""
    if (model := call.arguments.get(ASSISTANT)) is None or call.settings.level is not True:
        return
    if (config.num_beams or 1) > 1:  # stock warns that it ignores the assistant
        call.paths[ASSISTANT] = Reason("the call uses beam search", is_moot=True)
        return
    if config.get_generation_mode().value not in LOOPS:  # such as prompt lookup, which wins in stock
        return
    plain = replace(call, arguments={**call.arguments, ASSISTANT: None})
    assistant = Call(model, {}, CallMode(), call.defaults, settings=call.settings)
    reason = why_not_our_loop(call.model, plain, config, call.settings) or why_synced(call)
    reason = reason or assistants.why_not_any_assistant(call, config, model_kwargs)
    if reason := reason or assistants.why_not_this_assistant(assistant, call, config):
        _leave_to_stock(call, reason)
    elif reason := assistants.why_too_costly(model, call.model):
        call.takes_assistant, call.paths[ASSISTANT] = True, reason
    elif not (reason := _why_not_widen(call, config)):
        call.takes_assistant, call.assistant = True, assistant
    elif _stock_can_serve(call, config):  # which may be much quicker than no assistant
        _leave_to_stock(call, reason)
    else:
        call.takes_assistant, call.paths[ASSISTANT] = True, reason
        warn(f"`assistant_model` has no effect, since {reason}. {reason.advice}")


def _why_not_widen(call: Call, config: GenerationConfig) -> Reason | None:
    if call.speed_option(plan.DRAFTS) or precision.may_round(call):
        return None
    return precision.why_not_widen(call, config, why_not_replay(call))


def _stock_can_serve(call: Call, config: GenerationConfig) -> bool:
    rows = (len(call.inputs[0]) if call.inputs else 1) * (config.num_return_sequences or 1)
    has_one_size = len(assistants.vocabulary_sizes(call.arguments[ASSISTANT], call.model)) == 1
    accepts_assistant = has_one_size or call.arguments.get("assistant_tokenizer") is not None
    return rows == 1 and accepts_assistant and not conflicts.needs_our_loop(call)


def _leave_to_stock(call: Call, reason: Reason) -> None:
    call.paths[ASSISTANT] = Reason(f"{reason}, so assisted generation is stock's", reason.advice)
