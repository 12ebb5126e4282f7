import importlib.util
import os
import platform
import shlex
import shutil
import sysconfig
from pathlib import Path

import pytest
import torch

from hf_fastgen.runtime.kernels import library
from tests.kernels.helpers import EXTENSION, needs_kernels
from tests.support.compare import fast, paths
from tests.support.forcing import small_products
from tests.support.models import inputs_for, tiny_model


def test_the_extension_is_built_where_it_can_be():
    """Its build may fail without an error, and then the tests of the kernels skip."""
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")[0]
    if not ({"CI", "TOX_ENV_NAME"} & set(os.environ) and shutil.which(compiler)):
        pytest.skip("only CI and tox, with a compiler, must have the extension")
    assert EXTENSION, "Run `python setup.py build_ext --inplace`."
    if platform.system() == "Linux":
        assert library.library(), library.why_missing()


@needs_kernels
@pytest.mark.skipif(platform.system() != "Linux", reason="it reads /proc")
def test_it_picks_the_best_instruction_set():
    flags = Path("/proc/cpuinfo").read_text().split()
    expected = [name for name, flag in [("AVX-512", "avx512f"), ("AVX2", "avx2"), ("NEON", "asimd")] if flag in flags]
    found = [library.load(EXTENSION, [name]) for name in library.INSTRUCTION_SETS]
    assert [one.name for one in found if isinstance(one, library.Library)] == expected
    assert library.library().name == expected[0]
    assert "needs a CPU with" in str(library.load(EXTENSION, []))


@needs_kernels
def test_the_extension_does_not_link_against_torch_or_openmp():
    binary = Path(EXTENSION).read_bytes()
    assert not [name for name in (b"libtorch", b"libc10", b"libgomp", b"libomp", b"libpython") if name in binary]


@pytest.fixture
def extension_at(monkeypatch):
    def move(path):
        spec, real = path and importlib.util.spec_from_file_location("_kernels", path), importlib.util.find_spec
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda name, *rest: spec if name.endswith("._kernels") else real(name, *rest)
        )
        monkeypatch.setattr(library, "_loaded", library._loaded.__wrapped__)

    return move


@needs_kernels
@pytest.mark.parametrize(("is_there", "words"), [(False, "without its C extension"), (True, "does not load")])
def test_without_the_extension_generate_works_and_explain_says_why(extension_at, tmp_path, ours, is_there, words):
    damaged = tmp_path / "_kernels.so"
    damaged.write_text("not a library")
    extension_at(damaged if is_there else None)
    model = tiny_model("llama").bfloat16()
    options = dict(inputs_for(model, [7]), max_new_tokens=4)
    with small_products():
        assert torch.equal(fast(model, **options), model.generate(**options)) and not ours
        assert words in str(paths(model, **options).stock["fast_matmul"])
