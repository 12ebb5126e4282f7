"""`RowProcessor`: how a processor says that it can run on some of a batch's rows, or on some of its columns."""

import copy
from typing import Any, ClassVar

import torch
import transformers

from hf_fastgen.options.declarations import OPTIONS


class RowProcessor:
    """Treats rows apart, and depends on its arguments, `input_ids` and `scores` alone."""

    # Attributes that may hold a tensor with a value for each row, or for each input, or a list of processors.
    row_attributes: ClassVar[tuple[str, ...]] = ()
    # A warper looks only at the values in a row, so neither the columns' order nor those at -inf matter to it.
    is_warper: ClassVar[bool] = False


_STOCK_WARPERS = {
    transformers.TemperatureLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.LogitNormalization,
}
_STOCK_ROW_WISE = _STOCK_WARPERS | {
    transformers.ExponentialDecayLengthPenalty,
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
}


_OTHER_WARPERS = ("TopHLogitsWarper", "WatermarkLogitsProcessor", "SynthIDTextWatermarkLogitsProcessor")


def checked(name: str, value: Any) -> Any:
    """A value that the option of this name accepts, or a tensor with one for each row."""
    if not isinstance(value, torch.Tensor):
        OPTIONS[name].require(value)
    return value


def is_fastgen(item: Any) -> bool:
    """False for a caller's subclass, which may do anything."""
    return (item if isinstance(item, type) else type(item)).__module__.partition(".")[0] == "hf_fastgen"


def is_row_wise(processor: Any) -> bool:
    return type(processor) in _STOCK_ROW_WISE or (is_fastgen(processor) and isinstance(processor, RowProcessor))


def is_warper(processor: Any) -> bool:
    return type(processor) in _STOCK_WARPERS or (is_row_wise(processor) and getattr(processor, "is_warper", False))


def first_warper(processors: list, own: list) -> int:
    """Where the warpers that `generate` built begin."""
    warps = [is_warper(item) or type(item).__name__ in _OTHER_WARPERS for item in processors]
    is_built = [not any(item is other for other in own) for item in processors]
    return [*map(all, zip(warps, is_built, strict=True)), True].index(True)


def for_rows(processor: Any, rows: torch.Tensor, batch_size: int) -> Any:
    """A row-wise processor for a batch of `batch_size`, made for its `rows` alone."""
    is_temperature = type(processor) is transformers.TemperatureLogitsWarper
    attributes = ("temperature",) if is_temperature else getattr(processor, "row_attributes", ())
    names = [name for name in attributes if isinstance(getattr(processor, name), torch.Tensor | list)]
    if names:
        processor = copy.copy(processor)
    for name in names:
        values = getattr(processor, name)
        if isinstance(values, list):
            setattr(processor, name, [for_rows(inner, rows, batch_size) for inner in values])
        elif values.dim():  # one for each row, or for each input
            setattr(processor, name, values.to(rows.device)[rows // (batch_size // len(values))])
    return processor
