import contextlib
import importlib.util

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_fastgen.runtime.kernels import library

EXTENSION = getattr(importlib.util.find_spec("hf_fastgen.runtime.kernels._kernels"), "origin", None)
HALF = [torch.bfloat16, torch.float16]
needs_kernels = pytest.mark.skipif(library.library() is None, reason=str(library.why_missing()))
either_layout = pytest.mark.parametrize("is_transposed", [False, True], ids=["linear", "conv1d"])


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def operands(rows, outputs, features, dtype, is_transposed):
    shapes = (rows, features), (features, outputs) if is_transposed else (outputs, features), (outputs,)
    return *(torch.randn(shape).to(dtype) for shape in shapes), is_transposed


def cancelling(rows, outputs, features, dtype, is_transposed):
    """Sums that consist of rounding errors, so their order shows in half precision too."""
    half, order = features // 2, torch.randperm(features)
    inputs, weight = (torch.randn(count, half).pow(5).clamp(-99, 99) for count in (rows, outputs))
    inputs = torch.cat([inputs, inputs, torch.ones(rows, features % 2)], 1)[:, order].to(dtype)
    weight = torch.cat([weight, -weight, torch.full((outputs, features % 2), 1e-5)], 1)[:, order].to(dtype)
    weight = weight.T if is_transposed else weight
    return inputs.contiguous(), weight.contiguous(), (torch.randn(outputs) * 1e-5).to(dtype), is_transposed


class Ops(TorchDispatchMode):
    """Keeps the name, the arguments and the result of each op."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func.name(), args, result))
        return result
