"""A sample without a seed has other tokens than stock's anyway, so nobody can tell how its logits were rounded."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from transformers import GenerationConfig

from hf_fastgen.options.declarations import is_on
from hf_fastgen.planning.call import Call

# People pass such values to get greedy search. They leave nearly every step one token.
_GREEDY_RANGES = {
    "top_k": (1, 1),
    "temperature": (0, 0.1),
    "top_p": (0, 0.1),
    "typical_p": (0, 0.1),
    "top_h": (0, 0.1),
    "top_n_sigma": (1e-30, 0.1),
    "min_p": (0.9, 1),
    "epsilon_cutoff": (0.5, 1),
    "eta_cutoff": (0.5, 1),
}
_STOCK_OUTPUTS = "output_scores", "output_logits", "output_hidden_states", "output_attentions"
_OUR_OUTPUTS = "output_logprobs", "top_logprobs", "prompt_logprobs"


def why_keep_bits(call: Call, config: GenerationConfig) -> str | None:
    """Why a call that our loop runs has to round as in stock, or None if it may round in any way."""
    if (exact := call.speed_option("exact")) is not None:
        return "`exact` is True" if exact else None
    options, prompts = call.settings.options, call.mode.prompts
    if (config.num_beams or 1) > 1:
        return "the call uses beam search"
    if why := why_rows_keep_bits(config, options, options.get("per_row")):
        return why
    outputs = [name for name in _STOCK_OUTPUTS if config.return_dict_in_generate and getattr(config, name)]
    outputs += [name for name in _OUR_OUTPUTS if is_on(name, options.get(name))]
    if outputs:
        return f"the call has `{outputs[0]}`"
    if call.arguments.get("logits_processor"):
        return "the caller's processors see the scores"
    if call.has_custom_cache:
        return "the caller keeps the cache"
    if prompts and prompts.are_separate:
        return "another prompt of the list needs them"
    return None


def why_rows_keep_bits(
    config: GenerationConfig, options: Mapping[str, Any], per_row: Iterable[Mapping[str, Any] | None] | None
) -> str | None:
    common = {**vars(config), "seed": None, "top_n_sigma": None, **options}
    for entry in per_row or [None]:
        row = common | {name: value for name, value in (entry or {}).items() if value is not None}
        if not row["do_sample"]:
            return "a row is greedy"
        if row["seed"] is not None:
            return "a row has a `seed`"
        for name, (low, high) in _GREEDY_RANGES.items():
            if isinstance(row.get(name), Real) and low <= row[name] <= high:
                return f"`{name}={row[name]}` makes a row greedy in effect"
    return None
