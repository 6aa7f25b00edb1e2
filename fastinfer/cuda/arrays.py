"""Arrays that are on the GPU already."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from fastinfer.cuda.driver import cuda, device_function
from fastinfer.cuda.tuning import Tuning
from fastinfer.errors import InputError
from fastinfer.kernels.bodies import unraveller


def adopted(name: str, item: Any, dtype: str, tuning: Tuning) -> Any:
    """`item` as a dense array of `dtype`: in place if it is one. The stream that it names is waited for."""
    array = item if hasattr(item, "__cuda_ndarray__") else cuda.as_cuda_array(item, sync=True)
    if hasattr(array.stream, "synchronize"):
        array.stream.synchronize()
    if array.dtype.kind not in "fiub" or not array.ndim:
        raise InputError(
            f"input {name!r}: expected an array of real numbers, but got {array.dtype}{array.shape}"
        )
    if array.dtype == dtype and array.flags["C_CONTIGUOUS"]:
        return array
    dense = empty(array.shape, dtype)
    if array.size:
        blocks = min(-(-array.size // tuning.threads), tuning.max_blocks)
        _compiled_converter(array.ndim, array.dtype.name)[blocks, tuning.threads](array, flat(dense))
        cuda.synchronize()
    return dense


def converter(rank: int, dtype: str) -> Callable[..., None]:
    """A kernel that copies an array of `dtype` to a flat one of any dtype."""
    unravel = unraveller(device_function, rank)
    widened = np.promote_types(dtype, "float32" if "float" in dtype else "uint8").type  # loses nothing

    def kernel(source: Any, result: Any) -> None:
        for number in range(cuda.grid(1), source.size, cuda.gridsize(1)):
            result[number] = widened(source[unravel(number, source.shape[:rank])])

    return kernel


@cache
def _compiled_converter(rank: int, dtype: str) -> Any:
    return cuda.jit(converter(rank, dtype))


def empty(shape: Sequence[int], dtype: str) -> Any:
    return cuda.device_array(tuple(shape), dtype)


def flat(array: Any) -> Any:
    return array.reshape(math.prod(array.shape))


def concatenated(parts: Sequence[Any]) -> Any:
    parts = [part if part.ndim else flat(part) for part in parts]
    whole, first = empty((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), parts[0].dtype), 0
    for part in parts:
        flat(whole)[first : first + part.size].copy_to_device(flat(part))
        first += part.size
    cuda.synchronize()
    return whole
