"""Our matrix product as an op of torch, so that a recording, a profiler or a mode sees it like any other."""

import functools
from typing import Any

import torch

from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.runtime.kernels.program import DTYPES, PLAIN, Code, Operand, Order, Settings, instruction

_OPS = torch.library.Library("hf_fastgen", "FRAGMENT")
_OPS.define("linear(Tensor input, Tensor weight, Tensor? bias, bool is_transposed, int[] order) -> Tensor")
_PLAIN = {torch.Tensor, torch.nn.Parameter, type(None)}
# The kernels for other orders than our own read whole cache lines, and finish a strip of outputs at a time.
_LINE, _STRIP, _MOST_ROWS = 64, 48, 256
_FEWEST_COLUMNS = 12
ProductOrder = tuple[int, int]  # an `Order`, and the features in one of its blocks
OWN_ORDER: ProductOrder = PLAIN.order
IN_COLUMNS: ProductOrder = Order.IN_TURN, 0
# oneDNN's on a CPU with AVX-512 BF16. It takes the first for one row from torch 2.16 on.
_PAIR_ORDERS: list[ProductOrder] = [(Order.PAIRS_IN_LANES, 0), (Order.PAIRS_IN_TURN, 512), (Order.PAIRS_IN_TURN, 1024)]


def can_multiply(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool) -> bool:
    """Whether the kernel may read these tensors. `weight` is [outputs, features], or transposed as in `Conv1D`."""
    # A quantized weight may report a float's shape and type, and have other values at its address, or none.
    if not _PLAIN.issuperset(map(type, (inputs, weight, bias))) or weight.dim() != 2 or not inputs.dim():
        return False
    features, outputs = weight.shape if is_transposed else weight.shape[::-1]
    return (
        inputs.dtype == weight.dtype
        and weight.dtype in DTYPES
        and inputs.is_cpu
        and weight.is_cpu
        and inputs.layout == weight.layout == torch.strided
        and 1 in weight.stride()
        and inputs.shape[-1] == features
        and weight.numel() > 0
        and (bias is None or (bias.dtype == weight.dtype and bias.is_cpu and bias.shape == (outputs,)))
    )


@functools.cache
def has_pairs() -> bool:
    """Whether the kernels can multiply bfloat16 as it is, two features at a time."""
    kernels = library()
    return kernels is not None and kernels.name == "AVX-512" and torch.cpu._is_avx512_bf16_supported()


def orders_for(inputs: torch.Tensor, weight: torch.Tensor, is_transposed: bool) -> list[ProductOrder]:
    """The orders in which the kernels can sum this product, with the quickest first."""
    (outputs, features), kernels = weight.shape, library()
    has_lines = not is_transposed and weight.stride(1) == inputs.stride(-1) == 1
    if kernels is None or not has_lines or features * weight.itemsize % _LINE or outputs < _STRIP:
        return [OWN_ORDER]
    rows = inputs.numel() // features
    if rows > _MOST_ROWS:
        return [OWN_ORDER]
    if weight.dtype == torch.float32:
        fills_its_vectors = rows >= _FEWEST_COLUMNS and -rows % kernels.width <= rows // 3
        return [IN_COLUMNS, OWN_ORDER] if fills_its_vectors else [OWN_ORDER]
    return [*_PAIR_ORDERS, OWN_ORDER] if weight.dtype == torch.bfloat16 and has_pairs() else [OWN_ORDER]


@functools.lru_cache(1024)
def _program(
    shape: tuple[int, int, int], dtype: torch.dtype, order: ProductOrder, *strides: tuple[int, ...] | None
) -> bytes:
    """The instruction for inputs, a weight and a bias with these strides, at any addresses."""
    layouts = enumerate([(shape[1], 1), *strides], 1)
    operands = (Operand(0, dtype, own, base=base) if own else None for base, own in layouts)
    return instruction(Code.PRODUCT, shape, *operands, settings=Settings(order))


def _linear(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool, order: Any
) -> torch.Tensor:
    kernels, order = library(), tuple(order)
    is_served = can_multiply(inputs, weight, bias, is_transposed)
    if kernels is None or not is_served or order not in orders_for(inputs, weight, is_transposed):
        raise ValueError("hf_fastgen's product cannot serve these tensors.")
    step = -1 if is_transposed else 1
    outputs, features = weight.shape[::step]
    rows, result = inputs.reshape(-1, features), inputs.new_empty(*inputs.shape[:-1], outputs)
    if result.numel():
        shape, strides = (rows.shape[0], outputs, features), (rows.stride(), weight.stride()[::step])
        program = _program(shape, rows.dtype, order, *strides, None if bias is None else bias.stride())
        addresses = result.data_ptr(), rows.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
        kernels.run(program, 1, 1, addresses)
    return result


_OPS.impl("linear", _linear, "CPU")
LINEAR = torch.ops.hf_fastgen.linear.default


def linear(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    is_transposed: bool,
    order: ProductOrder = OWN_ORDER,
) -> torch.Tensor:
    """The dispatcher costs as much as a small product, so it is used only where something watches the ops."""
    modes = torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()
    is_watched = modes or torch.autograd._profiler_enabled()
    return (LINEAR if is_watched else _linear)(inputs, weight, bias, is_transposed, order)
