"""The optional C kernels. If they cannot be built, the package installs without them."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

SOURCE = "hf_fastgen/runtime/kernels/csrc"
# The kernels use nothing of Python, so one wheel serves all versions. Free-threaded builds have no such wheels.
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

kernels = Extension(
    "hf_fastgen.runtime.kernels._kernels",
    sorted(glob(f"{SOURCE}/*.c")),
    depends=sorted(glob(f"{SOURCE}/*.h")),
    # The compiler must not fuse a product with a sum, which would round otherwise than torch.
    extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"],
    libraries=["m"],
    optional=True,
    py_limited_api=HAS_STABLE_ABI,
)
setup(
    # The C needs pthreads and the extensions of GCC or Clang, which MSVC lacks.
    ext_modules=[] if sys.platform == "win32" else [kernels],
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if HAS_STABLE_ABI else {},
)
