"""Loads the C kernels, which are optional."""

import ctypes
import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hf_fastgen.utils.reason import Reason

_WIDTHS = {"AVX-512": 16, "AVX2": 8, "NEON": 4}  # the floats in a vector
INSTRUCTION_SETS = tuple(_WIDTHS)  # the best first


@dataclass(frozen=True)
class Library:
    name: str  # of the instruction set
    _run: Any
    _instruction_set: int
    _parallel: int

    @property
    def width(self) -> int:
        return _WIDTHS[self.name]

    def run(self, program: bytes, count: int, lanes: int = 1, bases: Sequence[int] = (), parts: bytes = b"") -> None:
        addresses = (ctypes.c_int64 * len(bases))(*bases) if bases else None
        threads = torch.get_num_threads()
        if not self._run(self._instruction_set, self._parallel, threads, program, count, lanes, addresses, parts):
            raise MemoryError("There is not enough memory for hf_fastgen's kernels.")


def load(path: str, names: Sequence[str] = INSTRUCTION_SETS) -> Library | Reason:
    """Loads the kernels for the first of these instruction sets that the CPU has, or says why it cannot."""
    # A handle finds the symbols of all that its library depends on.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None:
        return Reason("this torch has no OpenMP threads for our product to run on")
    try:
        kernels = ctypes.CDLL(path)
    except OSError as error:
        return Reason(f"hf_fastgen's C extension does not load ({error})", NOT_BUILT.advice)
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    kernels.fastgen_instruction_set.restype = pointer
    kernels.fastgen_run.argtypes = pointer, pointer, integer, pointer, integer, integer, pointer, pointer
    for name in names:
        if instruction_set := kernels.fastgen_instruction_set(name.encode()):
            return Library(name, kernels.fastgen_run, instruction_set, ctypes.cast(parallel, pointer).value or 0)
    return Reason("our product needs a CPU with AVX2 or NEON")


NOT_BUILT = Reason(
    "hf_fastgen was installed without its C extension", "Reinstall hf_fastgen on a machine with a C compiler."
)


@functools.cache
def _loaded() -> Library | Reason:
    spec = importlib.util.find_spec("hf_fastgen.runtime.kernels._kernels")
    # torch's softmax sums in an order that depends on the width of its vectors.
    names = ["AVX2"] if torch.backends.cpu.get_cpu_capability() == "AVX2" else INSTRUCTION_SETS
    return NOT_BUILT if spec is None or spec.origin is None else load(spec.origin, names)


def library() -> Library | None:
    found = _loaded()
    return found if isinstance(found, Library) else None


def why_missing() -> Reason | None:
    found = _loaded()
    return found if isinstance(found, Reason) else None
