"""Each function gives the reason against a path."""

from transformers import PreTrainedModel

from hf_fastgen.planning import tested
from hf_fastgen.planning.plan import model_fallback  # noqa: F401


def padding_fallback(model: PreTrainedModel) -> str | None:
    return None if tested.UNPADDED in tested.traits_of(model) else "the model's answer may depend on its padding"
