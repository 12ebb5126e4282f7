"""A new option is never ignored: it works, or the call names the conflict, or warns that it has no effect."""

from typing import Any

from transformers import (
    GenerationConfig,
    PreTrainedModel,
    StopStringCriteria,
)

from hf_fastgen.options.declarations import OPTIONS
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.options.settings import Settings
from hf_fastgen.planning.call import Call
from hf_fastgen.utils.reason import Reason
from hf_fastgen.utils.warning import warn

_OUTPUTS = "output_logprobs", "top_logprobs", "prompt_logprobs"
_SWITCHES = "fast_matmul", "speculate", "replay", "prefix_cache", "prompt_logprobs", "stop_on_loop"


def _needs(call: Call | None, settings: Settings) -> dict[str, str]:
    """What each option that is on needs of hf_fastgen."""
    needs: dict[str, str] = {
        name: OPTIONS[name].needs
        for name, value in settings.options.items()
        if value is not False or name not in _SWITCHES
    }
    if settings.options.get("exact"):  # every path keeps that promise, stock's too
        del needs["exact"]
    if call is not None and call.mode.listener is not None:
        needs["stream"] = "sampling"
    return needs


def _needs_loop(name: str, need: str) -> bool:
    return need != "processors" and name != "fast_matmul"


def needs_our_loop(call: Call) -> bool:
    return any(_needs_loop(name, need) for name, need in _needs(call, call.settings).items())


def refuse_conflicts(
    model: PreTrainedModel,
    call: Call | None,
    config: GenerationConfig,
    settings: Settings,
    fallback_reason: Reason | None,
) -> None:
    """`fallback_reason` is the one against our loops."""
    held = set(_OUTPUTS if call is not None and call.mode.prompts else ())  # by a pipeline's results
    if call is not None and call.mode.listener is not None:
        held.add("output_logprobs")
    for name, need in _needs(call, settings).items():
        conflict = None
        if fallback_reason and (_needs_loop(name, need) or not settings.level or call is None):
            conflict = f"hf_fastgen does not run this call's loop: {fallback_reason}"
        elif need == "sampling" and config.num_beams > 1:
            conflict = f"it does not work with beam search, and `num_beams` is {config.num_beams}"
        elif need == "beams" and config.num_beams == 1:
            conflict = "it applies to beam search, and `num_beams` is 1"
        elif name in _OUTPUTS and not (config.return_dict_in_generate or name in held):
            conflict = "`return_dict_in_generate` is not True, so there is no output to hold them"
        elif name in ("per_row", *_OUTPUTS) and model.config.model_type == "whisper":
            conflict = "Whisper's own `generate` regroups the rows and rebuilds the output"
        if conflict:
            raise ValueError(f"Cannot use `{name}`: {conflict}.")


def warn_if_unused(config: GenerationConfig, options: dict[str, Any], per_row: PerRow, criteria: list) -> None:
    """An option that only modifies another has no effect alone."""

    def is_on(name: str, off: Any) -> bool:
        value = getattr(config, name, None)
        return any(one not in (None, off) for one in per_row.values(name, value) or [value])

    repeats = is_on("repetition_penalty", 1) or is_on("no_repeat_ngram_size", 0)
    needs = {
        "bad_words_match": ("bad_words" in options, "`bad_words`"),
        "bad_words_ignore_case": ("bad_words" in options, "`bad_words`"),
        "repetition_scope": (repeats, "`repetition_penalty` or `no_repeat_ngram_size`"),
        "repetition_window": (repeats, "`repetition_penalty` or `no_repeat_ngram_size`"),
        "stop_scope": (any(isinstance(item, StopStringCriteria) for item in criteria), "`stop_strings`"),
        "seed": (is_on("do_sample", False), "`do_sample=True`"),
        "brevity_penalty": (is_on("length_penalty", 0), "a `length_penalty` other than 0"),
    }
    for name, (is_met, needed) in needs.items():
        if name in options and not is_met:
            warn(f"`{name}` has no effect without {needed}.")
    greedy = [
        row for row in per_row.rows if not (config.do_sample if row.get("do_sample") is None else row["do_sample"])
    ]
    for name in ("temperature", "top_k", "top_p", "min_p", "seed"):
        if any(row.get(name) is not None for row in greedy):
            warn(f"`{name}` in `per_row` has no effect on a row without `do_sample=True`.")
