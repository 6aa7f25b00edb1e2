"""numba-cuda, which emits LLVM IR."""

from __future__ import annotations

from typing import Any

from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic

device_function = cuda.jit(device=True)


def _strided(typing_context: Any, memory: Any, offset: Any, shape: Any, strides: Any) -> Any:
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


strided = intrinsic(_strided)
