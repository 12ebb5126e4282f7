"""The reasons against running a call in our loops, and not stock's."""

import torch
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
)

from hf_fastgen.options.settings import Settings
from hf_fastgen.planning.call import ASSISTANT, HOOK_MARK, Call
from hf_fastgen.utils.reason import USE_STOCK_CODE, Reason

# The method that runs each mode of generation that we serve.
LOOPS = {"greedy_search": "_sample", "sample": "_sample", "beam_search": "_beam_search", "beam_sample": "_beam_search"}
_LOOP_METHODS = (
    *("_sample", "_beam_search", "_has_unfinished_sequences", "_get_logits_processor", "_get_stopping_criteria"),
    *("_get_top_k_continuations", "_get_running_beams_for_next_iteration", "_update_finished_beams"),
)
SYNCED = Reason("`synced_gpus` keeps all processes in step")


def level_reason(settings: Settings) -> Reason:
    return Reason(f"`fastgen` is {settings.level!r}", "Remove `fastgen=` from the call, its config or `install()`.")


def why_not_our_loop(
    model: PreTrainedModel, call: Call | None, config: GenerationConfig, settings: Settings
) -> Reason | None:
    kind = type(model)
    if settings.level is not True:
        return level_reason(settings)
    if call is None:
        return Reason(
            f"the `generate` of {kind.__name__} is its own, or was looked up before the hooks were attached",
            "Call transformers' `model.generate` itself, not an override or a copy of it that was taken earlier.",
        )
    if call.arguments.get("custom_generate") is not None:
        return Reason(
            "`custom_generate` replaces the loop",
            "Leave out `custom_generate`. Beam groups and forced words are built in.",
        )
    mode = config.get_generation_mode(call.arguments.get(ASSISTANT)).value
    if mode == "assisted_generation" and (reason := call.paths.get(ASSISTANT)):
        return reason
    if config.is_assistant or mode == "assisted_generation":
        return Reason(
            "the call uses assisted generation", "Leave out the assistant. Drafts from the text so far need none."
        )
    if mode not in LOOPS:
        return Reason(f"the call uses {mode.replace('_', ' ')}")
    for name in _LOOP_METHODS:
        if getattr(kind, name) is not getattr(GenerationMixin, name):
            return Reason(f"{kind.__name__} overrides `{name}`", USE_STOCK_CODE)
    if not hasattr(kind._beam_search if config.num_beams > 1 else kind._sample, HOOK_MARK):
        return Reason("another library has replaced the loop", USE_STOCK_CODE)
    if config.prefill_chunk_size is not None:
        return Reason("`prefill_chunk_size` is set", "Leave out `prefill_chunk_size`, unless you need it.")
    if config.num_beams > 1 and config.low_memory:
        return Reason("`low_memory` is set", "Leave out `low_memory`, unless you need it.")
    criteria = call.arguments.get("stopping_criteria") or ()
    if config.num_beams > 1 and any(isinstance(item, EosTokenCriteria) for item in criteria):
        return Reason("the caller passed an EOS criterion", "Pass `eos_token_id=` in its place.")
    return None


def why_not_our_loop_late(input_ids: torch.Tensor, synced_gpus: bool) -> Reason | None:
    """The reasons that show only once `generate` calls the loop."""
    if synced_gpus:
        return SYNCED
    if input_ids.dim() != 2 or not len(input_ids):
        return Reason(f"`input_ids` has the shape {list(input_ids.shape)}")
    return None
