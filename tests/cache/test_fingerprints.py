import pytest
import torch
from bench.measure import peak_bytes

from hf_fastgen.runtime.cache.fingerprints import checksum
from tests.support.device_checks import DTYPES, runs_on_mps, watching


def weight(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def layouts(dtype):
    """Each has at least 64 rows and columns, once its other axes are flattened."""
    return {
        "matrix": weight(512, 512, dtype=dtype),
        "odd width": weight(64, 513, dtype=dtype),
        "odd offset": weight(1 + 64 * 64, dtype=dtype)[1:].view(64, 64),
        "transposed": weight(1025, 1024, dtype=dtype).T,
        "experts": weight(2, 64, 512, dtype=dtype),
    }


def edits_of(matrix):
    """Each changes the matrix in place."""
    bits = matrix.view(torch.int32 if matrix.element_size() == 4 else torch.int16)
    return {
        "doubled rows": lambda: matrix[1:15].mul_(2),
        "halved rows": lambda: matrix[1:17].mul_(0.5),
        "negated rows": lambda: matrix[2:4].neg_(),
        "negated columns": lambda: matrix[:, 2:4].neg_(),
        "all negated": lambda: matrix.neg_(),
        "swapped rows": lambda: matrix[3:5].copy_(matrix[3:5].flip(0)),
        "swapped columns": lambda: matrix[:, 3:6].copy_(matrix[:, 3:6].flip(1)),
        "two values swapped": lambda: matrix[3:5, 7].copy_(matrix[3:5, 7].flip(0)),
        "the last bit of the last value": lambda: bits[-1, -1].bitwise_xor_(1),
    }


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_edit_changes_the_checksum(dtype):
    for layout, tensor in layouts(dtype).items():
        before = checksum([tensor])
        assert checksum([tensor]) == before
        for name, edit in edits_of(tensor[-1] if tensor.dim() == 3 else tensor).items():
            edit()
            after = checksum([tensor])
            assert after != before, (layout, name)
            before = after


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bool, torch.int64, torch.float8_e4m3fn], ids=str)
def test_no_value_of_any_shape_is_left_out(dtype):
    for shape in (), (7,), (40_000,), (2**15,), (9, 1), (5, 1, 3), (1, 40_000):
        tensor = torch.zeros(shape, dtype=dtype)
        sums = {checksum([tensor])}
        for place in 0, -1:
            tensor.view(-1)[place] = 1
            sums.add(checksum([tensor]))
        assert len(sums) == 1 + min(tensor.numel(), 2), shape


def test_autocast_and_the_global_generator_play_no_part():
    tensors, state = [weight(64, 64)], torch.get_rng_state()
    with torch.autocast("cpu"):
        under_autocast = checksum(tensors)
    assert under_autocast == checksum(tensors) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_makes_no_large_temporary_and_is_fit_for_mps(either_path, dtype):
    matrix = torch.ones(4096, 4096, dtype=dtype)
    scratch = peak_bytes(lambda: torch.mv(matrix, matrix[0]), matrix.device)  # oneDNN takes some for bfloat16
    for tensor, most in (matrix, 2**18), (matrix.view(-1), 2**20), (matrix.T, 2**24), (matrix[:, 1:], 2**24):
        assert peak_bytes(lambda tensor=tensor: checksum([tensor]), tensor.device) < most + scratch
    tensors = list(layouts(dtype).values())
    with watching("cpu") as watch:
        checksum(tensors)
    assert not watch.float64 and all(map(runs_on_mps, watch.ops))
