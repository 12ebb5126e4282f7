"""The orders of summation that `csrc/linear.h` and `csrc/transposed.h` describe, a feature at a time."""

import numpy as np
import torch


def _fused(a, b, c):
    """a * b + c, rounded once. The sum in float64 is rounded to odd, so that rounding it again does no harm."""
    term, c = a.astype(np.float64) * b, c.astype(np.float64)
    total = term + c
    part = total - term
    error = (term - (total - part)) + (c - part)
    is_off = np.isfinite(total) & (error != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(is_off, np.nextafter(total, np.copysign(np.inf, error)), total).astype(np.float32)


def _added_up(sums, is_neon):
    while len(sums) > 1:
        half = len(sums) // 2
        sums = sums[::2] + sums[1::2] if is_neon and len(sums) <= 4 else sums[:half] + sums[half:]
    return sums[0]


def _partial_sums(x, w, count):
    sums = np.zeros((count, x.shape[1], w.shape[2]), np.float32)
    for k in range(0, len(x), count):
        sums = _fused(x[k : k + count], w[k : k + count], sums)
    return sums


def _linear(x, w, is_neon):
    count, vector = (32, 4) if is_neon else (64, 8)
    whole, paired = len(x) - len(x) % count, len(x) - len(x) % (2 * vector)
    total = _added_up(_partial_sums(x[:whole], w[:whole], count), is_neon)
    if whole < len(x):
        total = total + _added_up(_partial_sums(x[whole:paired], w[whole:paired], vector), is_neon)
    for k in range(paired, len(x)):
        total = _fused(x[k], w[k], total)
    return total


def _transposed(x, w):
    whole = len(x) - len(x) % 4
    sums = _partial_sums(x[:whole], w[:whole], 4)
    for k in range(whole, len(x)):
        sums[0] = _fused(x[k], w[k], sums[0])
    return sums[0] + sums[1] + sums[2] + sums[3]


def linear(inputs, weight, bias, is_transposed, instruction_set):
    """The order follows the weight's layout in memory."""
    weight = weight.detach().T if is_transposed else weight.detach()
    x = inputs.reshape(-1, weight.shape[1]).float().numpy().T[:, :, None]
    w = weight.float().numpy().T[:, None, :]
    with np.errstate(all="ignore"):
        total = _linear(x, w, instruction_set == "NEON") if weight.stride(1) == 1 else _transposed(x, w)
        total = total if bias is None else total + bias.detach().float().numpy()
    return torch.from_numpy(total).to(inputs.dtype).reshape(*inputs.shape[:-1], len(weight))


def has_same_bits(found, expected):
    """Any NaN is as good as another, but the sign of a zero counts."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    return bool(
        (((found == expected) & (found.signbit() == expected.signbit())) | (found.isnan() & expected.isnan())).all()
    )
