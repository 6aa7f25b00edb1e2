"""The language of the kernels: numba.cuda, as numba-cuda or its successor numba-cuda-mlir compiles it.

Only this folder imports either. Each adds one function through its extension API, since NumPy's `as_strided`
compiles with neither: `strided(memory, offset, shape, strides)` makes an array of a pointer or of shared
memory. It counts in elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from fastinfer.cuda.device import INSTALL, is_simulated
from fastinfer.errors import DeviceError


def _installed() -> Any:
    if is_simulated():
        return import_module("fastinfer.cuda.dialect.simulated")
    problem = "neither is installed"
    for package, module in [("numba_cuda", "llvm"), ("numba_cuda_mlir", "mlir")]:
        try:
            if find_spec(package):
                return import_module(f"fastinfer.cuda.dialect.{module}")
        except (ImportError, AttributeError) as error:  # the second is how numba-cuda fails on NumPy 2.5
            problem = str(error)
    raise DeviceError(
        f"device='cuda' needs numba-cuda with NumPy before 2.5, or numba-cuda-mlir: {INSTALL} ({problem})"
    )


_compiler = _installed()
cuda, strided = _compiler.cuda, _compiler.strided
device_function: Callable[[Callable[..., Any]], Callable[..., Any]] = _compiler.device_function


def ptx_of(
    kernel: Callable[..., None], dtypes: Sequence[str], sizes: int, capability: tuple[int, int]
) -> str:
    """Compiles a kernel that takes a pointer to each of `dtypes`, and then `sizes` integers."""
    types = _compiler.types
    pointers = [types.CPointer(getattr(types, dtype.replace("bool", "boolean"))) for dtype in dtypes]
    signature = types.void(*pointers, *[types.int64] * sizes)
    ptx: str = cuda.compile_ptx(kernel, signature, device=False, abi="numba", cc=capability)[0]
    return ptx
