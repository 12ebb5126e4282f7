"""The reasons against giving PEFT's `adapter_names` other rows than stock gives them."""

from typing import Any

from hf_fastgen.planning.call import Call
from hf_fastgen.planning.reasons.inputs import media_in
from hf_fastgen.utils.reason import Reason


def why_not_follow_adapters(call: Call, model_kwargs: dict[str, Any], rows: int, repeats: int) -> Reason | None:
    """`generate` has made `repeats` rows of each input."""
    names = call.adapters.names
    if not call.adapters.hooks:
        return None
    if len(names) != rows:
        return Reason(f"PEFT has {len(names)} `adapter_names` for {rows} rows", "Pass one name for each row.")
    if any(name != names[row - row % repeats] for row, name in enumerate(names)):
        return Reason("PEFT's `adapter_names` differ among the samples of one prompt", "Repeat the prompt instead.")
    if media_in(call.model, model_kwargs):
        return Reason("PEFT's `adapter_names` also go to the layers for images and audio", "Use `set_adapter` instead.")
    return None
