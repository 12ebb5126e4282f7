"""Our matrix product as an op of torch, so that a recording, a profiler or a mode sees it like any other."""

import functools

import torch

from hf_fastgen.runtime.kernels.library import library
from hf_fastgen.runtime.kernels.program import DTYPES, Code, Operand, instruction

_OPS = torch.library.Library("hf_fastgen", "FRAGMENT")
_OPS.define("linear(Tensor input, Tensor weight, Tensor? bias, bool is_transposed) -> Tensor")
_PLAIN = {torch.Tensor, torch.nn.Parameter, type(None)}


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


@functools.lru_cache(1024)
def _program(shape: tuple[int, int, int], dtype: torch.dtype, *strides: tuple[int, ...] | None) -> bytes:
    """The instruction for inputs, a weight and a bias with these strides, at any addresses."""
    layouts = enumerate([(shape[1], 1), *strides], 1)
    operands = (Operand(0, dtype, own, base=base) if own else None for base, own in layouts)
    return instruction(Code.PRODUCT, shape, *operands)


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool) -> torch.Tensor:
    kernels = library()
    if kernels is None or not can_multiply(inputs, weight, bias, is_transposed):
        raise ValueError("hf_fastgen's product cannot serve these tensors.")
    order = -1 if is_transposed else 1
    outputs, features = weight.shape[::order]
    rows, result = inputs.reshape(-1, features), inputs.new_empty(*inputs.shape[:-1], outputs)
    if result.numel():
        shape, strides = (rows.shape[0], outputs, features), (rows.stride(), weight.stride()[::order])
        program = _program(shape, rows.dtype, *strides, None if bias is None else bias.stride())
        addresses = result.data_ptr(), rows.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
        kernels.run(program, 1, 1, addresses)
    return result


_OPS.impl("linear", _linear, "CPU")
LINEAR = torch.ops.hf_fastgen.linear.default


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool) -> torch.Tensor:
    """The dispatcher costs as much as a small product, so it is used only where something watches the ops."""
    modes = torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()
    is_watched = modes or torch.autograd._profiler_enabled()
    return (LINEAR if is_watched else _linear)(inputs, weight, bias, is_transposed)
