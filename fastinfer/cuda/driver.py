"""The only module that imports numba.cuda, so that its successor has one place to take over."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from fastinfer.errors import DeviceError

_INSTALL = "pip install 'fastinfer[cuda12]', or 'fastinfer[cuda13]' if nvidia-smi shows CUDA 13"

try:
    from numba import config, cuda

    # `strided(flat, shape, byte_strides)` makes a view inside a kernel. It is what NumPy's `as_strided`
    # compiles to, which itself cannot be called there because it returns an array.
    if config.ENABLE_CUDASIM:
        strided = np.lib.stride_tricks.as_strided
        _FAILURES: tuple[type[Exception], ...] = ()
    else:
        from numba.cuda.cudadrv.error import CudaDriverError, CudaSupportError, NvvmError, NvvmSupportError
        from numba.cuda.np.arrayobj import reshape_unchecked as strided  # type: ignore[no-redef]

        _FAILURES = (CudaDriverError, CudaSupportError, NvvmError, NvvmSupportError)
except (ImportError, AttributeError) as error:  # the second is how numba-cuda fails on NumPy 2.5
    raise DeviceError(
        f"device='cuda' needs numba-cuda, with NumPy before 2.5: {_INSTALL} ({error})"
    ) from None

# Small batches need few blocks, and there is nothing that a user could do about it.
warnings.filterwarnings("ignore", ".*Grid size .* under-utilization")

__all__ = ["compiled", "cuda", "device_function", "free_bytes", "is_on_device", "on_device", "strided"]


def device_function(function: Callable[..., Any]) -> Any:
    return cuda.jit(device=True)(function)


@lru_cache(maxsize=4096)
def compiled(function: Callable[..., None], signature: str, device: int) -> Any:
    """The kernel, compiled for `device`, which must be the current one."""
    return cuda.jit(signature)(function)


@contextmanager
def on_device(index: int) -> Iterator[None]:
    try:
        count = len(cuda.gpus) if not config.ENABLE_CUDASIM else 1
    except _FAILURES as error:
        raise DeviceError(
            f"no GPU can be used. It takes an NVIDIA card with its driver, and: {_INSTALL} ({_brief(error)})"
        ) from None
    if index >= count:
        raise DeviceError(f"device='cuda:{index}' is not available: this process sees {count} GPUs")
    try:
        with cuda.gpus[index]:
            yield
    except _FAILURES as error:
        raise DeviceError(f"the GPU failed: {_brief(error)}") from error


def _brief(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(" :")


def free_bytes() -> float:
    return float(cuda.current_context().get_memory_info().free)


def is_on_device(item: Any) -> bool:
    return hasattr(item, "__cuda_ndarray__") or hasattr(item, "__cuda_array_interface__")
