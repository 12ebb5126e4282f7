"""`fast_matmul`: other float32 products, for the shapes at which they beat torch's default on this make of CPU."""

import contextlib
import functools
import math
import platform
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from hf_fastgen.utils.device import is_host

_SMALLEST_WEIGHT = 2**17  # below it, and on few rows, oneDNN's set-up costs more than the product
_BLOCK = 16


@dataclass(frozen=True)
class Rule:
    """The numbers of rows that go to oneDNN. A fixed rule, so that answers repeat from run to run."""

    linear: range
    large_linear: range  # such as an output head
    conv1d: range
    blocked: range = range(0)  # these go to `_blocked` instead
    least_work: float = math.inf  # from so many multiplications on, a small weight is served too
    spared_outputs: int | None = None  # a layer with so many never goes to oneDNN


_ALWAYS = range(1, 2**62)
# torch's default is MKL, which is slow on AMD throughout, and on Intel between its kernels for few and many rows.
RULES = {
    "AMD": Rule(_ALWAYS, _ALWAYS, _ALWAYS, blocked=range(1, 3), least_work=2**21),
    "Intel": Rule(range(7, 57), range(4, 65), range(0)),
}
_LARGE_WEIGHT = 2**23
_RULE: ContextVar[Rule | None] = ContextVar("hf_fastgen_matmul", default=None)


class Default:
    fast_matmul: bool | None = None  # set by `install`


@functools.cache
def cpu_make() -> str | None:
    info = Path("/proc/cpuinfo")
    text = info.read_text(encoding="utf-8") if info.exists() else platform.processor()
    return next((make for make in RULES if f"Authentic{make}" in text or f"Genuine{make}" in text), None)


def _onednn(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    # No public API reaches this kernel without a copy of the weight.
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def _blocked(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """A batch of small products. All threads stream the weight as it lies, where oneDNN would first reorder it."""
    outputs, features = weight.shape
    rows = inputs.reshape(-1, features).contiguous()
    if weight.is_contiguous():  # a block gives some of the outputs
        blocks = weight.view(-1, _BLOCK, features)
        product = torch.bmm(blocks, rows.T.expand(outputs // _BLOCK, -1, -1)).view(outputs, -1).T
    else:  # a block gives a part of each sum
        blocks = weight.T.view(_BLOCK, -1, outputs)
        product = torch.bmm(rows.unflatten(1, (_BLOCK, -1)).transpose(0, 1), blocks).sum(0)
    product = product.reshape(*inputs.shape[:-1], outputs).contiguous()
    return product if bias is None else product.add_(bias)


@functools.cache
def _has_onednn() -> bool:
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    inputs, weight = (torch.arange(24, dtype=torch.float32, device="cpu").cos().view(rows, -1) for rows in (4, 6))
    try:
        return torch.allclose(_onednn(inputs, weight.T, inputs[0, :4]), inputs @ weight + inputs[0, :4], atol=1e-5)
    except (RuntimeError, TypeError):  # the op is private, and may change its arguments
        return False


def fallback_reason(model: torch.nn.Module, option: bool | None) -> str | None:
    """`option` is the call's own `fast_matmul`."""
    if (Default.fast_matmul if option is None else option) is False:
        return "`fast_matmul` is False"
    weight = next((weight for weight in model.parameters() if not weight.is_meta), None)
    if weight is None or not weight.is_cpu or weight.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return "it serves float32 on a CPU, without autocast"
    if cpu_make() is None and not (option or Default.fast_matmul):
        return "this make of CPU has not been measured, so it needs `fast_matmul=True`"
    if not (torch.backends.mkldnn.enabled and _has_onednn()):
        return "this torch has no usable oneDNN product"
    if torch.nn.functional.linear is not torch._C._nn.linear or any(
        kind.forward not in (_STOCK[kind], _OURS[kind]) or _STOCK[kind].__globals__["__name__"] != kind.__module__
        for kind in _STOCK
    ):
        return "another library has replaced the linear layers' product"
    return None


def _is_plain(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    return (
        type(weight) is torch.nn.Parameter  # not a quantized one
        and type(inputs) is torch.Tensor
        and weight.dtype == inputs.dtype == torch.float32
        and weight.is_cpu
        and inputs.dim() > 1
        and weight.is_contiguous()
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


def _product(rule: Rule, inputs: torch.Tensor, weight: torch.Tensor, is_conv1d: bool) -> Callable | None:
    """None stands for torch's default."""
    if not _is_plain(inputs, weight):
        return None
    rows, size = math.prod(inputs.shape[:-1]), weight.numel()
    if rows in rule.blocked and size >= _SMALLEST_WEIGHT // 2 and weight.shape[0] % _BLOCK == 0:
        return _blocked
    if weight.shape[0] == rule.spared_outputs:
        return None
    served = rule.conv1d if is_conv1d else rule.linear if size < _LARGE_WEIGHT else rule.large_linear
    return _onednn if rows in served and (size >= _SMALLEST_WEIGHT or rows * size >= rule.least_work) else None


def _linear(self: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
    rule = None if torch.compiler.is_compiling() else _RULE.get()
    if rule is not None and input.numel() >= rule.large_linear.start * self.in_features:  # a quick way out for few rows
        weight = self.weight
        if product := _product(rule, input, weight, is_conv1d=False):
            return product(input, weight, self.bias)
    return _STOCK[torch.nn.Linear](self, input)


def _conv1d(self: Conv1D, x: torch.Tensor) -> torch.Tensor:
    rule = None if torch.compiler.is_compiling() else _RULE.get()
    if rule is not None and rule.conv1d and (product := _product(rule, x, self.weight, is_conv1d=True)):
        return product(x, self.weight.T, self.bias)
    return _STOCK[Conv1D](self, x)


_OURS: dict[Any, Callable] = {torch.nn.Linear: _linear, Conv1D: _conv1d}
_STOCK: dict[Any, Callable] = {kind: kind.forward for kind in _OURS}
_users: set[object] = set()
_lock = threading.Lock()


def _swap(old: dict[Any, Callable], new: dict[Any, Callable]) -> None:
    for kind in old:
        if kind.forward is old[kind]:
            kind.forward = new[kind]


@contextlib.contextmanager
def products(model: torch.nn.Module, option: bool | None, spared_outputs: int | None = None) -> Iterator[None]:
    """Within it, this thread's linear layers follow the rule. The classes are patched only while some call needs it."""
    rule, user = None if fallback_reason(model, option) else RULES[cpu_make() or "AMD"], object()
    token = _RULE.set(rule and replace(rule, spared_outputs=spared_outputs))
    try:
        if rule is not None:
            with _lock:
                _users.add(user)
                _swap(_STOCK, _OURS)
        yield
    finally:
        _RULE.reset(token)
        with _lock:
            _users.discard(user)
            if not _users:
                _swap(_OURS, _STOCK)


_TOKENS = 1, 2, 3, 4, 6, 8, 16, 32, 64, 256
# What a pass of so many tokens costs, in passes of one. By make, and by whether the rule serves the model's layers.
_PASS_COSTS = {
    ("Intel", True): (1, 1.1, 1.15, 1.4, 1.6, 1.7, 2.0, 2.8, 4.0, 11),
    ("Intel", False): (1, 1.1, 1.15, 1.6, 1.9, 2.2, 3.6, 4.0, 4.2, 11),
    ("AMD", True): (1, 1.15, 1.5, 1.6, 1.65, 1.8, 2.0, 2.5, 3.5, 11),
    ("AMD", False): (1, 1.5, 1.8, 1.8, 1.8, 1.8, 1.85, 2.4, 3.3, 11),
}
_CONV1D_COSTS = 1, 1.5, 1.55, 1.6, 1.7, 1.8, 2.3, 3.0, 4.2, 11
_ACCELERATOR_COSTS = 1, 1.1, 1.1, 1.1, 1.1, 1.1, 1.15, 1.2, 1.4, 2.5  # an estimate: launches, and one mask


def pass_cost(device: torch.device, modules: Iterable[torch.nn.Module]) -> Callable[[int], float]:
    """From the tokens of a pass to its cost, within `products`."""
    costs: tuple[float, ...] = _PASS_COSTS[cpu_make() or "AMD", _RULE.get() is not None]
    if cpu_make() == "Intel" and any(isinstance(module, Conv1D) for module in modules):
        costs = _CONV1D_COSTS
    costs = costs if is_host(device) else _ACCELERATOR_COSTS
    return functools.cache(lambda tokens: float(np.interp(tokens, _TOKENS, costs)) * max(tokens / _TOKENS[-1], 1))


def current() -> Rule | None:
    """The rule of this thread's call."""
    return _RULE.get()
