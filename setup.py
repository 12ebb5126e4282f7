"""The optional C kernels. If they cannot be built, the package installs without them."""

from glob import glob

from setuptools import Extension, setup

SOURCE = "hf_fastgen/kernels/csrc"
kernels = Extension(
    "hf_fastgen.kernels._kernels",
    sorted(glob(f"{SOURCE}/*.c")),
    depends=sorted(glob(f"{SOURCE}/*.h")),
    # The compiler must not fuse a product with a sum, which would round otherwise than torch.
    extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"],
    libraries=["m"],
    optional=True,
    py_limited_api=True,  # it uses nothing of Python, so one wheel serves all versions
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp310"}})
