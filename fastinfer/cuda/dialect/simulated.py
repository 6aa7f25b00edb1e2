"""Numba's simulator, which runs the kernels as Python."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import cuda

from fastinfer.runtime.compiled import Array

device_function = cuda.jit(device=True)


class Pointer:
    """A kernel's view of memory. The simulator would wrap an array in a far slower class."""

    def __init__(self, address: int, dtype: str, nbytes: int) -> None:
        memory: Any = (ctypes.c_char * nbytes).from_address(address)
        self.elements = np.frombuffer(memory, dtype, nbytes // np.dtype(dtype).itemsize)

    def __getitem__(self, index: int) -> Any:
        assert index >= 0
        return self.elements[index]


def strided(memory: Any, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    flat = memory.elements if isinstance(memory, Pointer) else memory
    if min(shape, default=1) <= 0:
        return np.empty([max(size, 0) for size in shape], flat.dtype)
    return np.ndarray(shape, flat.dtype, flat, offset * flat.itemsize, [x * flat.itemsize for x in strides])
