"""A new option is never ignored: it works, or the call names the conflict, or warns that it has no effect."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig, PreTrainedModel, StopStringCriteria

from hf_fastgen.options.declarations import OPTIONS, TABLE, Option, is_on
from hf_fastgen.options.per_row import PerRow
from hf_fastgen.options.settings import Settings
from hf_fastgen.options.values import FLAG
from hf_fastgen.planning.call import Call
from hf_fastgen.utils.reason import Reason
from hf_fastgen.utils.warning import warn

_STREAM = Option("stream", FLAG, loop="sampling")  # `hf_fastgen.stream` conflicts as an option would
_LOGPROBS = "output_logprobs", "top_logprobs", "prompt_logprobs"
_HOW_TO_TURN_ON = {"do_sample": "`do_sample=True`", "length_penalty": "a `length_penalty` other than 0"}


def options_in_use(call: Call | None, settings: Settings) -> list[Option]:
    options = [OPTIONS[name] for name, value in settings.options.items() if is_on(name, value)]
    is_stream = call is not None and call.mode.listener is not None
    return [*options, _STREAM] if is_stream else options


def needs_our_loop(call: Call) -> bool:
    return any(option.loop != "any" for option in options_in_use(call, call.settings))


def refuse_conflicts(
    model: PreTrainedModel,
    call: Call | None,
    config: GenerationConfig,
    settings: Settings,
    against_loop: Reason | None,
) -> None:
    has_processors = bool(settings.level) and call is not None
    for option in options_in_use(call, settings):
        if against_loop and (option.loop != "any" or not has_processors):
            conflict = f"hf_fastgen does not run this call's loop: {against_loop}"
        elif option.loop == "sampling" and config.num_beams > 1:
            conflict = f"it does not work with beam search, and `num_beams` is {config.num_beams}"
        elif option.loop == "beams" and config.num_beams == 1:
            conflict = "it applies to beam search, and `num_beams` is 1"
        elif option.name in _LOGPROBS and not _can_return(option.name, call, config):
            conflict = "`return_dict_in_generate` is not True, so there is no output to hold them"
        elif option.name in ("per_row", *_LOGPROBS) and model.config.model_type == "whisper":
            conflict = "Whisper's own `generate` regroups the rows and rebuilds the output"
        else:
            continue
        raise ValueError(f"Cannot use `{option.name}`: {conflict}.")


def _can_return(name: str, call: Call | None, config: GenerationConfig) -> bool:
    """A pipeline's results hold any log-probabilities, and a stream's pieces hold those of their own tokens."""
    if config.return_dict_in_generate:
        return True
    if call is None:
        return False
    is_in_pieces = name != "prompt_logprobs" and "output_logprobs" in call.settings.options
    return call.mode.prompts is not None or (call.mode.listener is not None and is_in_pieces)


def warn_if_unused(config: GenerationConfig, options: dict[str, Any], per_row: PerRow, criteria: list) -> None:
    """An option that only modifies others has no effect without them."""
    common = {**vars(config), **dict.fromkeys(OPTIONS), **options}
    if any(isinstance(criterion, StopStringCriteria) for criterion in criteria):
        common["stop_strings"] = True
    entries = [{name: value for name, value in row.items() if value is not None} for row in per_row.rows]
    rows = [common | entry for entry in entries] or [common]

    for name, value in options.items():
        if is_on(name, value) and not any(_has_effect(name, row) for row in rows):
            warn(f"`{name}` has no effect without {_needed_by(name)}.")
    unused = (
        name
        for entry, row in zip(entries, rows, strict=False)
        for name, value in entry.items()
        if is_on(name, value) and not _has_effect(name, row)
    )
    for name in dict.fromkeys(unused):
        warn(f"`{name}` in `per_row` has no effect on a row without {_needed_by(name)}.")


def _has_effect(name: str, row: Mapping[str, Any]) -> bool:
    """Whether an option that it modifies is on in this row, and has an effect itself."""
    modified = TABLE[name].modifies if name in TABLE else ()
    return not modified or any(is_on(other, row.get(other)) and _has_effect(other, row) for other in modified)


def _needed_by(name: str) -> str:
    modified = TABLE[name].modifies
    needed = " or ".join(_HOW_TO_TURN_ON.get(other, f"`{other}`") for other in modified)
    is_chain = modified[0] in TABLE and TABLE[modified[0]].modifies
    return f"{needed} and {_needed_by(modified[0])}" if is_chain else needed
