"""Builds the Cython modules. Everything else is declared in pyproject.toml."""

from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py


class BuildExtensions(build_ext):
    """Spells the flags as the compiler does."""

    def build_extensions(self):
        is_msvc = self.compiler.compiler_type == "msvc"
        for each in self.extensions:
            each.extra_compile_args = ["/std:c11"] if is_msvc else ["-O3", "-pthread", "-fvisibility=hidden"]
            each.extra_link_args = [] if is_msvc else ["-pthread"]
        super().build_extensions()


class BuildPackage(build_py):
    """Adds csrc/ to the package, since an export compiles it for its target."""

    def run(self):
        super().run()
        self.copy_tree("csrc", str(Path(self.build_lib, "fastinfer", "export", "csrc")))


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
    depends=["csrc/cpu_features.h", "csrc/fastinfer.h", "csrc/platform.h"],
    **with_numpy,
)

json_arrays = Extension("fastinfer.serve.nested", ["fastinfer/serve/nested.pyx"], **with_numpy)
words = Extension(
    "fastinfer.layers.preprocessing.words", ["fastinfer/layers/preprocessing/words.pyx"], **with_numpy
)

setup(
    ext_modules=cythonize([runtime, json_arrays, words], build_dir="build"),
    cmdclass={"build_ext": BuildExtensions, "build_py": BuildPackage},
)
