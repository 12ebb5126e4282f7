"""`RowProcessor`: how a processor says that it can run on some of a batch's rows, or on some of its columns."""

import copy
from typing import Any, ClassVar

import torch
import transformers

from hf_fastgen.options.declarations import OPTIONS


class RowProcessor:
    """A processor that treats each row by itself, and depends only on its arguments, `input_ids` and `scores`."""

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


def as_column(values: list[Any], dtype: torch.dtype, device: torch.device | None) -> torch.Tensor:
    """[rows, 1] a value for each row."""
    return torch.tensor(values, dtype=dtype)[:, None].to(device)


def is_fastgen(item: Any) -> bool:
    """Whether a class or an instance is one of ours. False for a caller's subclass, which may do anything."""
    return (item if isinstance(item, type) else type(item)).__module__.partition(".")[0] == "hf_fastgen"


def is_row_wise(processor: Any) -> bool:
    return type(processor) in _STOCK_ROW_WISE or (is_fastgen(processor) and isinstance(processor, RowProcessor))


def is_warper(processor: Any) -> bool:
    return type(processor) in _STOCK_WARPERS or (is_row_wise(processor) and getattr(processor, "is_warper", False))


def is_among(item: Any, items: list) -> bool:
    """Whether `items` holds this very object. A caller's class may define `==` in any way."""
    return any(item is candidate for candidate in items)


def first_warper(processors: list, custom: list) -> int:
    """Where the warpers that `generate` built begin. `custom` has the processors that the caller passed."""
    for place, item in enumerate(processors):
        if (is_warper(item) or type(item).__name__ in _OTHER_WARPERS) and not is_among(item, custom):
            return place
    return len(processors)


def for_rows(processor: Any, rows: torch.Tensor, batch_size: int) -> Any:
    """A row-wise processor that was made for `batch_size` rows, cut down to `rows`. The original is not changed."""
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
