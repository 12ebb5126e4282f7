import ctypes
import dataclasses
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_fastgen.runtime.kernels import library, product
from hf_fastgen.runtime.kernels.program import Code, Operand, instruction
from tests.kernels import reference
from tests.kernels.helpers import EXTENSION, HALF, cancelling, either_layout, needs_kernels, operands, threads
from tests.kernels.reference import has_same_bits

pytestmark = [pytest.mark.any_version, needs_kernels]
any_dtype = pytest.mark.parametrize("dtype", [torch.float32, *HALF], ids=str)
FOUND = [library.load(EXTENSION, [name]) for name in library.INSTRUCTION_SETS if EXTENSION]
each_set = pytest.mark.parametrize(
    "kernels", [one for one in FOUND if isinstance(one, library.Library)], ids=lambda one: one.name, indirect=True
)


@pytest.fixture
def kernels(request, monkeypatch):
    monkeypatch.setattr(product, "library", lambda: request.param)
    return request.param


def spread(tensor, steps, margin):
    """The same values with other strides, and NaN all around them."""
    sizes = [size * step + 2 * margin for size, step in zip(tensor.shape, steps, strict=True)]
    places = tuple(slice(margin, size - margin, step) for size, step in zip(sizes, steps, strict=True))
    return torch.full(sizes, math.nan, dtype=tensor.dtype)[places].copy_(tensor)


def assert_as_reference(kernels, *arguments):
    found = product.linear(*arguments)
    assert found.is_contiguous() and has_same_bits(found, reference.linear(*arguments, kernels.name))
    return found


@each_set
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(12, 48, 32), (31, 100, 1088), (96, 4100, 64), (256, 50, 576)], ids=str)
def test_its_other_orders_agree_with_float64_and_keep_rows_apart(monkeypatch, kernels, dtype, shape):
    has_pairs = product.has_pairs.__wrapped__()
    monkeypatch.setattr(product, "has_pairs", lambda: has_pairs)
    inputs, weight, bias, _ = operands(*shape, dtype, False)
    inputs, weight = spread(inputs, (2, 1), 1), spread(weight, (1, 1), 1)
    expected = (inputs.double() @ weight.double().T + bias).to(dtype)
    *orders, _ = product.orders_for(inputs, weight, False)
    assert len(orders) == (1 if dtype == torch.float32 else 3 * has_pairs)
    for order in orders:
        with threads(3):
            found = product.linear(inputs, weight, bias, False, order)
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=torch.finfo(dtype).eps)
        assert torch.equal(product.linear(inputs[-12:], weight, bias, False, order), found[-12:])


@each_set
@any_dtype
@either_layout
@settings(max_examples=40)
@given(data=st.data())
def test_it_sums_in_the_documented_order(kernels, dtype, is_transposed, data):
    rows, outputs, features, thread_count, margin, *steps = (
        data.draw(st.sampled_from(range(1, end))) for end in (15, 150, 300, 4, 4, 3, 3, 3, 3)
    )
    make = data.draw(st.sampled_from([cancelling, operands]))
    inputs, weight, bias, _ = make(rows, outputs, features, dtype, is_transposed)
    inputs, weight = spread(inputs, steps[:2], margin - 1), spread(weight, (steps[2], 1), margin - 1)
    columns_first = inputs.T.contiguous().T
    inputs = data.draw(st.sampled_from([inputs, columns_first, inputs[0], inputs[:, None], inputs.expand(2, -1, -1)]))
    bias = data.draw(st.sampled_from([spread(bias, steps[3:], margin), bias[:1].expand(outputs), None]))
    if data.draw(st.booleans()):
        weight, is_transposed = weight.T, not is_transposed
    with threads(thread_count):
        assert_as_reference(kernels, inputs, weight, bias, is_transposed)


@each_set
@any_dtype
@either_layout
@pytest.mark.parametrize("shape", [(200, 9, 70), (26, 6, 2200), (50, 600, 9), (1, 13000, 5), (2, 140, 577)], ids=str)
def test_several_blocks_on_any_number_of_threads(kernels, dtype, is_transposed, shape):
    arguments = cancelling(*shape, dtype, is_transposed)
    expected = assert_as_reference(kernels, *arguments)
    for count in 2, 5:
        with threads(count):
            assert has_same_bits(product.linear(*arguments), expected)


@each_set
@any_dtype
@either_layout
@pytest.mark.parametrize("place", [3, 70, 82], ids=["whole step", "vector tail", "last features"])
def test_nan_infinities_and_subnormals(kernels, dtype, is_transposed, place):
    inputs, weight, _, _ = operands(8, 70, 83, dtype, is_transposed)
    limits = torch.finfo(dtype)
    inputs[:4, place] = torch.tensor([math.nan, math.inf, -math.inf, limits.max])
    inputs[4] *= limits.tiny / 32
    inputs[5] = -0.0
    (weight.T if is_transposed else weight)[:3, place] = torch.tensor([0, 4, limits.tiny / 4])
    found = assert_as_reference(kernels, inputs, weight, None, is_transposed)
    assert found[0].isnan().all() and found[1, 0].isnan() and found[1:4, 1].isinf().all() and found[1, 2].isinf()
    assert ((found[4] != 0) & (found[4].abs() < limits.tiny)).any() and found[4:].isfinite().all()
    assert_as_reference(kernels, inputs, weight, torch.tensor([math.inf, math.nan] * 35, dtype=dtype), is_transposed)


@each_set
@any_dtype
@either_layout
def test_a_row_does_not_depend_on_the_others(kernels, dtype, is_transposed):
    inputs, *layer = cancelling(210, 70, 211, dtype, is_transposed)
    inputs[1::5] = math.nan
    alone = torch.stack([product.linear(row, *layer) for row in inputs])
    assert alone[::5].isfinite().all()
    for count in *range(15), 49, 210:
        chosen = torch.randperm(210)[:count]
        assert has_same_bits(product.linear(inputs[chosen], *layer), alone[chosen])


@either_layout
def test_it_is_a_matrix_product(is_transposed):
    inputs, weight, bias, _ = arguments = operands(5, 70, 211, torch.float32, is_transposed)
    expected = inputs.double() @ (weight if is_transposed else weight.T).double() + bias
    torch.testing.assert_close(product.linear(*arguments), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, w, b: (x[:, 1:], w, b),
        lambda x, w, b: (x, w, b[1:]),
        lambda x, w, b: (x, w[0], b),
        lambda x, w, b: (x[0, 0], w, b),
        lambda x, w, b: (x[:, :0], w[:, :0], b),
        lambda x, w, b: (x[:, ::2], w[:, ::2], b),
        lambda x, w, b: (x, w.half(), b.half()),
        lambda x, w, b: (x, w, b.half()),
        lambda x, w, b: (x.double(), w.double(), b.double()),
    ],
)
def test_it_refuses_what_it_cannot_read(spoil):
    with pytest.raises(ValueError, match="cannot serve"):
        product.linear(*spoil(*operands(2, 4, 8, torch.float32, False)[:3]), False)


def test_callers_on_several_threads_share_no_memory():
    cases = [operands(20 + count, 200, 300, torch.float32, count % 2 == 0) for count in range(4)]
    expected = [product.linear(*case) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda case: product.linear(*case), cases * 50), expected * 50))


def test_it_releases_the_gil():
    """Otherwise this thread could see the result only before the first value is written, or after the last."""
    inputs, weight, result = torch.ones(256, 1024), torch.ones(1024, 1024), torch.zeros(256, 1024)
    operands = (Operand(one.data_ptr(), one.dtype, one.stride()) for one in (result, inputs, weight))
    program = instruction(Code.PRODUCT, (256, 1024, 1024), *operands)
    values = memoryview(result.numpy()).cast("B").cast("f")
    for _ in range(200):
        result.zero_()
        worker = threading.Thread(target=library.library().run, args=(program, 1))
        worker.start()
        while worker.is_alive() and not values[0]:
            pass
        was_under_way = values[0] and not values[-1]
        worker.join()
        if was_under_way:
            return
    pytest.fail("No Python ran during a product.")


@pytest.mark.parametrize("count", [1, 3])
def test_it_asks_openmp_for_torchs_number_of_threads(monkeypatch, count):
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    real, asked = library.library(), []
    spy = signature(lambda *arguments: asked.append(arguments[2]) or signature(real._parallel)(*arguments))
    spied = dataclasses.replace(real, _parallel=ctypes.cast(spy, ctypes.c_void_p).value)
    monkeypatch.setattr(product, "library", lambda: spied)
    with threads(count):
        assert_as_reference(real, *operands(4, 256, 256, torch.float32, False))
    assert asked == [count] * (count > 1)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_starts_no_threads_of_its_own():
    arguments = operands(4, 256, 256, torch.float32, False)
    with threads(3):
        torch.ones(2**20).exp()
        before = set(Path("/proc/self/task").iterdir())
        product.linear(*arguments)
        assert set(Path("/proc/self/task").iterdir()) <= before


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@either_layout
@pytest.mark.parametrize("rows", [1, 30])
def test_it_copies_no_weight(is_transposed, rows):
    """The peak of memory shows a copy in C too."""

    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    inputs = torch.ones(rows, 4096, dtype=torch.bfloat16)
    weight = inputs.new_ones((4096, 8200) if is_transposed else (8200, 4104))
    weight = weight[:, :-8]  # so that `contiguous` would copy it
    product.linear(inputs[:, :8], weight[:8, :8], None, is_transposed)
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or a copy could land on pages that are counted already
        Path("/proc/self/clear_refs").write_text("5")
        before = peak()
    except (OSError, IndexError, AttributeError):
        pytest.skip("this system cannot reset a process's peak of memory")
    assert (product.linear(inputs, weight, None, is_transposed) == 4096).all()
    assert peak() - before < weight.nbytes / 4
    weight.clone()
    assert peak() - before > weight.nbytes / 2


@each_set
def test_many_rows_in_float32_round_as_finely_as_in_blocks(kernels):
    """One long sum would be three times as far off."""
    inputs, weight = torch.rand(32, 3072), torch.rand(48, 3072)
    expected = inputs.double() @ weight.double().T
    found = product.linear(inputs, weight, None, False, product.IN_COLUMNS)
    assert (found / expected - 1).abs().mean() < 2e-7
