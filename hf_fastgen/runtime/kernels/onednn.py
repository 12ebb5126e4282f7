"""oneDNN's float32 product, for the shapes at which it beats torch's default on this make of CPU."""

import functools
import math
import platform
from dataclasses import dataclass
from pathlib import Path

import torch

SMALLEST_WEIGHT = 2**17  # below it, and on few rows, the set-up costs more than the product
_LARGE_WEIGHT = 2**23
Rows = tuple[float, float]  # the fewest and the most


@dataclass(frozen=True)
class Rule:
    """A fixed rule, so that answers repeat from run to run."""

    linear: Rows
    large_linear: Rows  # such as an output head
    conv1d: Rows
    rows_for_ours: int  # up to so many, our own product comes first
    least_work: float = math.inf  # from so many multiplications on, a small weight is served too

    def serves(self, rows: int, size: int, is_conv1d: bool) -> bool:
        linear = self.linear if size < _LARGE_WEIGHT else self.large_linear
        fewest, most = self.conv1d if is_conv1d else linear
        return fewest <= rows <= most and (size >= SMALLEST_WEIGHT or rows * size >= self.least_work)


_ALWAYS, _NEVER = (1, math.inf), (1, 0)
# torch's default is MKL, which is slow on AMD throughout, and on Intel between its kernels for few and many rows.
RULES = {"AMD": Rule(_ALWAYS, _ALWAYS, _ALWAYS, 64, least_work=2**21), "Intel": Rule((7, 56), (4, 64), _NEVER, 16)}
# On one AMD core without AVX-512, MKL's kernel for many rows is as fast as the core, and oneDNN's is a tenth slower.
_ONE_AVX2_CORE = Rule((1, 256), (1, 256), (1, 256), 64, least_work=2**21)


@functools.cache
def cpu_make() -> str | None:
    info = Path("/proc/cpuinfo")
    text = info.read_text(encoding="utf-8") if info.exists() else platform.processor()
    return next((make for make in RULES if f"Authentic{make}" in text or f"Genuine{make}" in text), None)


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool) -> torch.Tensor:
    # No public API reaches this kernel without a copy of the weight. It ignores the strides of a bias.
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(
        inputs, weight.T if is_transposed else weight, bias, "none", [], ""
    )


@functools.cache
def _works() -> bool:
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    inputs, weight = (torch.arange(24, dtype=torch.float32, device="cpu").cos().view(rows, -1) for rows in (4, 6))
    try:
        return torch.allclose(linear(inputs, weight, inputs[0, :4], True), inputs @ weight + inputs[0, :4], atol=1e-5)
    except (RuntimeError, TypeError):  # the op is private, and may change its arguments
        return False


def _has_one_avx2_core() -> bool:
    return torch.get_num_threads() == 1 and torch.backends.cpu.get_cpu_capability() != "AVX512"


def rule() -> Rule | None:
    if not (torch.backends.mkldnn.enabled and _works()):
        return None
    return _ONE_AVX2_CORE if cpu_make() == "AMD" and _has_one_avx2_core() else RULES.get(cpu_make() or "")
