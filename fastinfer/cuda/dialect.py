"""The only module that imports numba.cuda: the language that the kernels are written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fastinfer.cuda.device import INSTALL, is_simulated
from fastinfer.errors import DeviceError

try:
    from numba import cuda
    from numba.cuda import types
except (ImportError, AttributeError) as error:  # the second is how numba-cuda fails on NumPy 2.5
    raise DeviceError(f"device='cuda' needs numba-cuda, with NumPy before 2.5: {INSTALL} ({error})") from None

__all__ = ["cuda", "device_function", "ptx_of", "strided"]


def device_function(function: Callable[..., Any]) -> Callable[..., Any]:
    jitted: Callable[..., Any] = cuda.jit(device=True)(function)
    return jitted


def ptx_of(
    kernel: Callable[..., None], dtypes: Sequence[str], sizes: int, capability: tuple[int, int]
) -> str:
    """Compiles a kernel that takes a pointer to each of `dtypes`, and then `sizes` integers."""
    pointers = [types.CPointer(getattr(types, dtype.replace("bool", "boolean"))) for dtype in dtypes]
    signature = types.void(*pointers, *[types.int64] * sizes)
    ptx: str = cuda.compile_ptx(kernel, signature, device=False, abi="numba", cc=capability)[0]
    return ptx


def _strided(typing_context: Any, memory: Any, offset: Any, shape: Any, strides: Any) -> Any:
    """Makes an array of a pointer or of shared memory. NumPy's `as_strided` does not compile for a GPU."""
    result = types.Array(memory.dtype, len(shape), "A")
    sizes = types.UniTuple(types.int64, len(shape))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, first, lengths, steps = values
        if isinstance(memory, types.Array):
            start = context.make_array(memory)(context, builder, start).data
        itemsize = context.get_constant(types.int64, context.get_abi_sizeof(start.type.pointee))
        array, axes = context.make_array(result)(context, builder), range(len(shape))
        context.populate_array(
            array,
            data=builder.gep(start, [first]),
            shape=[builder.extract_value(lengths, axis) for axis in axes],
            strides=[builder.mul(builder.extract_value(steps, axis), itemsize) for axis in axes],
            itemsize=itemsize,
            meminfo=None,
        )
        return array._getvalue()

    return result(memory, types.int64, sizes, sizes), generate


# `strided(memory, offset, shape, strides)` makes a view inside a kernel. It counts in elements.
if is_simulated():
    from fastinfer.cuda.simulator import strided
else:
    from numba.cuda.extending import intrinsic

    strided = intrinsic(_strided)
