"""Our product claims torch's bits only for a type and a shape at which it has matched them on this machine."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes

from hf_fastgen.runtime.kernels.product import ProductOrder, linear, orders_for
from hf_fastgen.utils.bounded_cache import BoundedCache

_TELLING_ROWS, _TELLING_OUTPUTS = 3, 64
_verdicts: BoundedCache[ProductOrder | None] = BoundedCache(4096)
_differs_on_rows: set[tuple] = set()  # then other numbers of rows are not tried


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A check is no part of the step that a recording, or a mode of the caller's, is watching."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def settings() -> tuple:
    """What torch picks its kernels by, besides the tensors."""
    return torch.get_num_threads(), torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled()


def wide_noise(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Random values of many magnitudes, so that sums of them round."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(-3, 3, generator=generator).pow(5) / 16


def torch_product(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool
) -> torch.Tensor:
    """torch's product, called as `nn.Linear` and `Conv1D` call it."""
    if is_transposed and bias is not None:
        return torch.addmm(bias, inputs.flatten(0, -2), weight).view(*inputs.shape[:-1], -1)
    return torch.nn.functional.linear(inputs, weight.T if is_transposed else weight, bias)


def cancelling(rows: int, outputs: int, features: int, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Inputs, a weight and a small bias. Each term has its opposite, so a sum is nothing but its rounding errors.

    Those depend on the order, which the rounding of an ordinary result to half precision would nearly always hide.
    """
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(features, generator=generator, device="cpu")
    inputs, weight = (wide_noise((count, -(-features // 2)), generator).to(dtype) for count in (rows, outputs))
    if features % 2:
        weight[:, -1] = 0  # its opposite has no place, and alone it would drown the errors
    inputs, weight = torch.cat([inputs, inputs], 1)[:, order], torch.cat([weight, -weight], 1)[:, order]
    return inputs.contiguous(), weight.contiguous(), (wide_noise((outputs,), generator) * 1e-5).to(dtype)


def _cancelling_inputs(weight: torch.Tensor, rows: int) -> torch.Tensor:
    """Inputs for a given weight [outputs, features]. For each row, the terms of one output cancel."""
    generator = torch.Generator().manual_seed(0)
    features = weight.shape[1]
    outputs = torch.randint(len(weight), (rows,), generator=generator, device="cpu")
    first, second = torch.randperm(features, generator=generator, device="cpu")[: features // 2 * 2].view(2, -1)
    sizes = 2.0 ** torch.randint(-4, 8, (rows, features // 2), generator=generator, device="cpu")
    lines, inputs = weight[outputs], weight.new_zeros(rows, features)
    inputs[:, first], inputs[:, second] = (lines[:, second] * sizes).to(weight), (-lines[:, first] * sizes).to(weight)
    return inputs


def _matching_order(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool
) -> ProductOrder | None:
    outputs, features = weight.shape[:: -1 if is_transposed else 1]
    rows = inputs.numel() // features
    own_inputs, own_weight, own_bias = cancelling(rows, min(outputs, _TELLING_OUTPUTS), features, weight.dtype)
    # Repeated, since torch picks its kernel by size too. The layer itself then stands for the full size.
    repeats = max(min(outputs, 2**20 // (features * rows)) // len(own_weight), 1)
    own_weight, own_bias = own_weight.repeat(repeats, 1), own_bias.repeat(repeats)
    own_weight = own_weight.T.contiguous() if is_transposed else own_weight
    cases = [(own_inputs.view_as(inputs), own_weight, None if bias is None else own_bias), (inputs, weight, bias)]
    telling = _cancelling_inputs(weight.T if is_transposed else weight, rows * -(-_TELLING_ROWS // rows))
    cases += [(part.view_as(inputs), weight, bias) for part in telling.split(rows)]
    orders = orders_for(inputs, weight, is_transposed)
    for case in cases:
        if orders:
            expected = torch_product(*case, is_transposed)
            orders = [order for order in orders if torch.equal(linear(*case, is_transposed, order), expected)]
    return orders[0] if orders else None


def torchs_order(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool
) -> ProductOrder | None:
    """The order in which our product gives torch's bits, for any contiguous inputs and weights of these shapes."""
    layer = weight.dtype, *weight.shape, bias is None, is_transposed, *settings()
    rows = inputs.numel() // inputs.shape[-1]
    if rows > 1 and layer in _differs_on_rows:
        return None

    def check() -> ProductOrder | None:
        with unobserved():
            order = _matching_order(inputs.nan_to_num(), weight, bias, is_transposed)
        if rows > 1 and order is None:
            _differs_on_rows.add(layer)
        return order

    return _verdicts.get((layer, rows), check)


@functools.cache
def one_row(features: int, dtype: torch.dtype) -> torch.Tensor:
    with unobserved():
        return wide_noise((1, 1, features), torch.Generator().manual_seed(0)).to(dtype)
