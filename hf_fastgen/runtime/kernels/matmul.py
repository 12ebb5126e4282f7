"""`fast_matmul`: which product serves which linear layer on a CPU."""

import contextlib
import functools
import math
import platform
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from hf_fastgen.runtime.kernels import checks, onednn, product
from hf_fastgen.runtime.kernels.library import library, why_missing
from hf_fastgen.runtime.kernels.program import DTYPES
from hf_fastgen.utils.device import has_kernel
from hf_fastgen.utils.namespaces import file_of
from hf_fastgen.utils.quantized import quantizer_of
from hf_fastgen.utils.reason import ALLOW_ROUNDING, Reason

SMALLEST_WEIGHT = 2**16  # below it, calling our product from Python costs more than it saves
_LARGEST_WIDENED = 2**26  # values, of a weight that is copied to float32 for one product
_FEW_ROWS = 16  # up to which reading the weights is the limit, and no other product can do much better


@dataclass(frozen=True)
class Products:
    """The products that a call allows its linear layers."""

    keeps_bits: bool  # half precision has to round as in stock
    rule: onednn.Rule | None
    spared_outputs: int | None = None  # a layer with so many never goes to oneDNN

    @property
    def stays_close(self) -> bool:
        """Fill-mask's tolerance is hardly wider than stock's own rounding, and leaves no room for further orders."""
        return self.spared_outputs is not None

    @property
    def rows_for_ours(self) -> int:
        """Up to so many rows, our own product is the quickest."""
        return self.rule.rows_for_ours if self.rule else _FEW_ROWS


_PRODUCTS: ContextVar[Products | None] = ContextVar("hf_fastgen_matmul", default=None)
current, choose = _PRODUCTS.get, _PRODUCTS.set  # a choice lasts until the `using` around it ends


def why_unavailable(model: torch.nn.Module, option: bool | None) -> Reason | None:
    if option is False:
        return Reason("`fast_matmul` is False", "Leave out `fast_matmul=False`.")
    weight = next((weight for weight in model.parameters() if not weight.is_meta), None)
    if weight is None or not weight.is_cpu or weight.dtype not in DTYPES or torch.is_autocast_enabled("cpu"):
        return Reason("it serves float32, bfloat16 and float16 on a CPU, without autocast", is_moot=True)
    if library() is None and not (weight.dtype == torch.float32 and onednn.rule()):
        return why_missing()
    if _is_product_replaced():
        return Reason(
            "another library has replaced the linear layers' product", "Generate without that library's patches."
        )
    return None


def _is_product_replaced() -> bool:
    if torch.nn.functional.linear is not torch._C._nn.linear or has_kernel(torch.ops.aten.linear.default, "CPU"):
        return True
    is_patched = any(kind.forward not in (_STOCK[kind], _OURS[kind]) for kind in _STOCK)
    was_patched_before_us = any(file_of(forward) != kind.__module__ for kind, forward in _STOCK.items())
    return is_patched or was_patched_before_us


def other_bits(modules: Iterable[torch.nn.Module]) -> Reason | None:
    """Names a layer in half precision on which our product does not give one row the bits that torch gives it."""
    layers: list[Any] = []
    for module in modules:
        if quantizer := quantizer_of(module):
            return Reason(f"{quantizer} has its own product for its weights", ALLOW_ROUNDING)
        if type(module) in _OURS and hasattr(module, "weight"):  # compressed-tensors unpacks it in the first pass
            layers.append(module)
    by_shape = {(type(one), one.weight.dtype, one.weight.shape, one.bias is None): one for one in layers}
    for (kind, dtype, shape, _), layer in by_shape.items():
        if dtype.itemsize != 2 or not layer.weight.is_cpu or shape.numel() < SMALLEST_WEIGHT:
            continue
        is_conv1d = kind is Conv1D
        inputs = checks.one_row(shape[0] if is_conv1d else shape[1], dtype)
        if _is_plain(inputs, layer) and not checks.torchs_order(inputs, layer.weight, layer.bias, is_conv1d):
            what = f"a layer of {shape[0]} by {shape[1]} in {str(dtype).removeprefix('torch.')}"
            return Reason(f"on this CPU, torch sums {what} in another order than we do", ALLOW_ROUNDING)
    return None


def _is_plain(inputs: torch.Tensor, layer: Any) -> bool:
    weight = layer.weight
    return (
        type(weight) is torch.nn.Parameter  # not a quantized one
        and type(inputs) is torch.Tensor
        and inputs.dim() > 1
        and weight.is_contiguous()
        and product.can_multiply(inputs, weight, layer.bias, isinstance(layer, Conv1D))
    )


@functools.cache
def _has_tiles(dtype: torch.dtype) -> bool:
    """Whether torch multiplies this type with Intel's AMX."""
    name = "_is_amx_tile_supported" if dtype == torch.bfloat16 else "_is_amx_fp16_supported"
    return getattr(torch.cpu, name, bool)()


@functools.cache
def has_half_instructions(dtype: torch.dtype) -> bool:
    """Whether torch multiplies this type without widening it, as with AVX-512 BF16, AMX or Arm's BFMMLA."""
    is_bfloat16 = dtype == torch.bfloat16
    if platform.machine().lower() in ("aarch64", "arm64"):  # where torch reaches them through oneDNN alone
        name = "_is_mkldnn_bf16_supported" if is_bfloat16 else "_is_mkldnn_fp16_supported"
        return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)()
    return _has_tiles(dtype) or (is_bfloat16 and torch.cpu._is_avx512_bf16_supported())


def _widened(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool
) -> torch.Tensor:
    """torch's product in float32, on a copy of one layer."""
    wide_bias = None if bias is None else bias.float()
    return checks.torch_product(inputs.float(), weight.float(), wide_bias, is_transposed).to(inputs.dtype)


def _product_for(inputs: torch.Tensor, layer: Any, is_conv1d: bool) -> Callable | None:
    """The function that multiplies these inputs by the layer's weight, or None for torch's default."""
    products, weight = None if torch.compiler.is_compiling() else current(), layer.weight
    if products is None or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return None
    size, rows = weight.numel(), math.prod(inputs.shape[:-1])
    if rows * size < SMALLEST_WEIGHT or not _is_plain(inputs, layer):
        return None
    has_ours = library() is not None and size >= SMALLEST_WEIGHT
    is_spared = weight.shape[1 if is_conv1d else 0] == products.spared_outputs
    order = product.OWN_ORDER if products.stays_close else product.orders_for(inputs, weight, is_conv1d)[0]
    quickest = functools.partial(product.linear, order=order)
    reach = 1 if order == product.OWN_ORDER else 2  # the other kernels stay ahead for twice as many rows
    if weight.dtype == torch.float32:
        if products.keeps_bits:  # such as LoRA in a half model, whose next cast would show another order of summation
            return None
        if has_ours and rows <= reach * products.rows_for_ours:
            return quickest
        is_served = products.rule is not None and products.rule.serves(rows, size, is_conv1d)
        return onednn.linear if is_served and not is_spared else None

    # Their small lead would not pay for a check of each number of rows, and Intel's tiles leave them none.
    most_rows = _FEW_ROWS * (1 if products.keeps_bits or _has_tiles(weight.dtype) else reach)
    is_torch_quicker = rows > most_rows and torch.backends.mkldnn.enabled and has_half_instructions(weight.dtype)
    if not has_ours or is_torch_quicker:
        return None
    if products.keeps_bits:
        is_checkable = type(rows) is int and inputs.is_contiguous()  # in a recording, `rows` may be a symbol
        checked = checks.torchs_order(inputs, weight, layer.bias, is_conv1d) if is_checkable else None
        return functools.partial(product.linear, order=checked) if checked else None
    is_wide = order == product.OWN_ORDER and rows >= 4 * products.rows_for_ours
    return _widened if is_wide and size <= _LARGEST_WIDENED else quickest


def _linear(self: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
    chosen = _product_for(input, self, False)
    return _STOCK[torch.nn.Linear](self, input) if chosen is None else chosen(input, self.weight, self.bias, False)


def _conv1d(self: Conv1D, x: torch.Tensor) -> torch.Tensor:
    chosen = _product_for(x, self, True)
    return _STOCK[Conv1D](self, x) if chosen is None else chosen(x, self.weight, self.bias, True)


_OURS: dict[Any, Callable] = {torch.nn.Linear: _linear, Conv1D: _conv1d}
_STOCK: dict[Any, Callable] = {kind: kind.forward for kind in _OURS}
for _kind, _forward in _OURS.items():
    functools.update_wrapper(_forward, _STOCK[_kind], assigned=(), updated=())
_users: set[object] = set()
_lock = threading.Lock()


def _swap(old: dict[Any, Callable], new: dict[Any, Callable]) -> None:
    for kind in old:
        if kind.forward is old[kind]:
            kind.forward = new[kind]


@contextlib.contextmanager
def patched_layers() -> Iterator[None]:
    """Lets linear layers choose their product. The classes are patched for as long as any thread needs that."""
    user = object()
    try:
        with _lock:
            _users.add(user)
            _swap(_STOCK, _OURS)
        yield
    finally:
        with _lock:
            _users.discard(user)
            if not _users:
                _swap(_OURS, _STOCK)


@contextlib.contextmanager
def using(allowed: Products | None) -> Iterator[None]:
    """Says what this thread's patched layers may choose. None leaves them torch's product."""
    token = _PRODUCTS.set(allowed)
    try:
        yield
    finally:
        _PRODUCTS.reset(token)


@contextlib.contextmanager
def products(
    model: torch.nn.Module, option: bool | None, keeps_bits: bool, spared_outputs: int | None = None
) -> Iterator[None]:
    """Patches the layers and lets them choose, if `fast_matmul` can serve the model."""
    is_open = why_unavailable(model, option) is None
    allowed = Products(keeps_bits, onednn.rule(), spared_outputs) if is_open else None
    with using(allowed), patched_layers() if is_open else contextlib.nullcontext():
        yield
