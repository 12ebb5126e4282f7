"""Which calls of transformers' `sdpa` function our C attention serves, and how it reads their keys and masks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from hf_fastgen.runtime.cache.attention import JoinedKeys, PoolLayout, SharedKeys, attention, padding_of, with_bias
from hf_fastgen.runtime.kernels import attention_checks, matmul, onednn
from hf_fastgen.runtime.kernels.attention import MASK_DTYPES, Reading, as_mask, attend, packed_entries
from hf_fastgen.runtime.kernels.attention_checks import Case
from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.runtime.kernels.program import DTYPES, Settings
from hf_fastgen.utils.device import is_host
from hf_fastgen.utils.holes import RECORDER, attention_hole
from hf_fastgen.utils.namespaces import file_of

_KNOWN = {"module", "query", "key", "value", "attention_mask", "scaling", "is_causal", "position_bias"}
_NEVER_KNOWN = {"softcap", "s_aux", "head_mask", "output_attentions"}  # stock looks for these among its other keywords
_FEW_TOKENS = 16  # of a row. With more, the products of a matrix library compete
_LEAST_CHECKED_SCORES = 2**12  # of one head. A shorter prompt would not pay for the check of its shape


def sdpa(
    stock: Callable,
    module: Any,
    query: torch.Tensor,  # [rows, heads, tokens, features]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stands in for `stock`, which is transformers' `sdpa` function."""
    products = None if torch.compiler.is_compiling() else matmul.current()
    if products is not None and not (args or products.stays_close) and _is_plain_call(stock, kwargs):
        tensors = query, key, value, attention_mask, kwargs.get("position_bias")
        with torch._C.DisableTorchFunction():  # a recording needs the choice, and not how it was made
            settings = _settings(products.keeps_bits, module, kwargs, *tensors)
        if settings is not None:
            return attention_hole(attend_natively, settings, *tensors)
    return attention_hole(attention, stock, module, query, key, value, attention_mask, *args, **kwargs)


@functools.lru_cache(8)
def _unknown_keywords(stock: Callable) -> set[str] | None:
    """The keywords that mean something to it and nothing to us, or None if it is not transformers' own."""
    if file_of(stock) != "transformers.integrations.sdpa_attention":
        return None
    parameters = set(inspect.signature(stock).parameters)
    return (parameters ^ _KNOWN) | _NEVER_KNOWN


def _is_plain_call(stock: Callable, kwargs: dict[str, Any]) -> bool:
    unknown = _unknown_keywords(stock)
    if unknown is None or functional.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return False
    given = (kwargs[name] for name in unknown.intersection(kwargs))
    is_unused = all(value is None or (isinstance(value, int | float) and not value) for value in given)
    return is_unused and library() is not None and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def _settings(
    keeps_bits: bool, module: Any, kwargs: dict[str, Any], query: Any, key: Any, value: Any, mask: Any, bias: Any
) -> Settings | None:
    """How the kernel computes what stock would, or None if it cannot, or would be slower."""
    if not (_can_read(query, DTYPES) and is_host(query.device) and fits(query, key, value)):
        return None
    if not all(part is None or _can_read(part, MASK_DTYPES) for part in (mask, bias)):
        return None
    (_, heads, tokens, features), (_, key_heads, slots, _) = query.shape, key.shape
    is_causal, scale = kwargs.get("is_causal"), kwargs.get("scaling")
    may_be_causal = tokens > 1 and mask is None and not isinstance(key, SharedKeys)
    if (is_causal and not may_be_causal) or not isinstance(scale, int | float | None):
        return None  # the versions of transformers differ on the first
    is_causal = may_be_causal and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    settings = Settings(key_heads=key_heads, is_causal=is_causal, scale=features**-0.5 if scale is None else scale)
    if tokens > _FEW_TOKENS and not _gains_on_prompts(query.dtype):
        return None
    if not keeps_bits:
        return settings

    if query.dtype == torch.float32 or isinstance(key, SharedKeys):
        return None
    mask_dtype = None if mask is None else mask.dtype
    case = Case(query.dtype, heads // key_heads, features, settings.scale, mask_dtype, bias is not None)
    if tokens > 1:  # the check holds for this one shape, and a recording would meet others
        if RECORDER.get() is not None or tokens * slots < _LEAST_CHECKED_SCORES:
            return None
        case = case._replace(tokens=tokens, slots=slots, is_causal=is_causal)
    orders = attention_checks.torchs_orders(case)
    return None if orders is None else settings._replace(order=orders)


def _gains_on_prompts(dtype: torch.dtype) -> bool:
    """torch hands many queries to a matrix library. MKL is slow on AMD, and on half precision that it has to widen."""
    make = onednn.cpu_make()
    return make == "AMD" or (make == "Intel" and dtype != torch.float32 and not matmul.has_half_instructions(dtype))


def _can_read(tensor: Any, dtypes: dict) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
    return is_plain and tensor.dtype in dtypes and tensor.dim() == 4 and tensor.numel() > 0


def fits(query: torch.Tensor, key: Any, value: Any) -> bool:
    """Whether the kernel stays within these keys and values."""
    if type(key) not in (torch.Tensor, SharedKeys, JoinedKeys) or not _can_read(value, DTYPES):
        return False
    rows, heads, _, features = query.shape
    pools, key_heads, _, width = value.shape
    has_its_pools = type(key) is JoinedKeys or pools == (key.pool_layout.pools if type(key) is SharedKeys else rows)
    has_lines = key.shape == value.shape and key.stride(-1) == value.stride(-1) == 1 and width == features
    is_alike = key.dtype == value.dtype == query.dtype and key.is_cpu
    return has_its_pools and has_lines and is_alike and heads % key_heads == 0


def reading_of(
    query: torch.Tensor, rows: range, slots: range, layout: PoolLayout | None, mask: Any, bias: Any
) -> Reading:
    """How these rows of a pass attend to those slots, under the model's mask and position bias."""
    _, heads, tokens, _ = query.shape
    if layout is None:
        added = as_mask(with_bias(mask, bias, query.dtype), len(rows), heads, tokens, len(slots))
        return Reading(rows, len(rows), slots, mask=added)
    added = as_mask(layout.mask(mask, bias, query, 1), layout.pools, heads, layout.pool_rows * tokens, len(slots))
    return Reading(rows, layout.pools, slots, layout.pool_rows, layout.row_of_line, added)


def readings_of(query: torch.Tensor, key: torch.Tensor, mask: Any, bias: Any) -> list[Reading]:
    if not isinstance(key, JoinedKeys):
        layout = getattr(key, "pool_layout", None)
        return [reading_of(query, range(len(query)), range(key.shape[2]), layout, mask, bias)]
    readings = []
    for rows, keys, _, padding in key.pool_layout:
        layout, slots = getattr(keys, "pool_layout", None), keys.shape[2]
        own_mask = padding_of(padding, layout, slots)
        readings.append(reading_of(query, range(len(query))[rows], range(slots), layout, own_mask, bias))
    return readings


def entries_of(key: torch.Tensor, value: torch.Tensor) -> bytes:
    if isinstance(key, JoinedKeys):
        return b"".join(packed_entries(keys, values) for _, keys, values, _ in key.pool_layout)
    return packed_entries(key, value)


def attend_natively(
    settings: Settings, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, bias: Any
) -> tuple[torch.Tensor, None]:
    return attend(settings, query, entries_of(key, value), readings_of(query, key, mask, bias)), None
