"""Builds the Cython modules. Everything else is declared in pyproject.toml."""

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

with_numpy = {
    "include_dirs": ["csrc", numpy.get_include()],
    "define_macros": [("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
}

# For any CPU of its architecture: the kernels are generated at run time, for the CPU that is found.
runtime = Extension(
    "fastinfer.runtime.native",
    sources=[
        "fastinfer/runtime/native.pyx",
        "csrc/batch.c",
        "csrc/convert.c",
        "csrc/embedded.c",
        "csrc/pool.c",
    ],
    depends=["csrc/cpu_features.h", "csrc/denormals.h", "csrc/fastinfer.h"],
    extra_compile_args=["-O3", "-pthread", "-fvisibility=hidden"],
    extra_link_args=["-pthread"],
    **with_numpy,
)

json_arrays = Extension("fastinfer.serve.nested", ["fastinfer/serve/nested.pyx"], **with_numpy)

setup(ext_modules=cythonize([runtime, json_arrays], build_dir="build"))
