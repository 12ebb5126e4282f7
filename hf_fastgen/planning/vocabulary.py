"""What follows from the size of a model's vocabulary."""

from typing import Any

from hf_fastgen.utils.device import is_host

_LEAST_LOGITS, _MOST_LOGITS = 2**22, 2**26  # in float32, 16 MiB and 256 MiB


def vocabulary_of(model: Any) -> int:
    """The number of tokens that have both an embedding and a logit."""
    rows = len(model.get_input_embeddings().weight)
    return min(rows, getattr(model.config.get_text_config(decoder=True), "vocab_size", rows))


def most_logits(model: Any) -> int:
    """The most logits that one pass may give. Processing them takes a few copies more.

    A CPU allows an eighth of the weights' memory, since only large weights repay a large batch there.
    """
    if not is_host(model.device) and model.device.type != "meta":
        return _MOST_LOGITS
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    return min(max(weight_bytes // 8 // 4, _LEAST_LOGITS), _MOST_LOGITS)
