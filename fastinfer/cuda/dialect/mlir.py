"""numba-cuda-mlir, in which an array is one of MLIR's memrefs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba_cuda_mlir import cuda, types
from numba_cuda_mlir._mlir import ir  # where its documentation sends extensions
from numba_cuda_mlir._mlir.dialects import builtin, llvm, memref
from numba_cuda_mlir.extending import intrinsic, lower_builtin, refresh_registries
from numba_cuda_mlir.lowering_utilities import convert, index_of, memref_data_pointer, memref_descriptor_type


def device_function(function: Callable[..., Any]) -> Any:
    """Version 0.6 loses the shared memory that a function allocates, unless it is inlined."""
    allocates = "shared" in function.__code__.co_names
    return cuda.jit(device=True, **{"inline": "always"} if allocates else {})(function)


def _length(builder: Any, target: Any, arguments: Any, named: Any) -> None:
    """`len` of an array. That of version 0.6 counts all its elements."""
    size = memref.dim(builder.load_var(arguments[0]), index_of(0))
    builder.store_var(target, convert(size, ir.IntegerType.get_signless(64)))


def _generate(builder: Any, target: Any, arguments: Any, named: Any) -> None:
    memory, offset, shape, strides = builder.load_vars(arguments)
    result, whole = builder.get_numba_type(target), ir.IntegerType.get_signless(64)
    if isinstance(builder.get_numba_type(arguments[0]), types.Array):
        memory = memref_data_pointer(memory)
    fields = [([0], memory), ([1], memory), ([2], convert(offset, whole))]
    for field, sizes in [(3, shape), (4, strides)]:
        fields += [([field, axis], convert(size, whole)) for axis, size in enumerate(sizes)]
    array = llvm.UndefOp(memref_descriptor_type(result.ndim)).result
    for position, value in fields:
        array = llvm.insertvalue(container=array, value=value, position=ir.DenseI64ArrayAttr.get(position))
    builder.store_var(target, builtin.unrealized_conversion_cast([builder.get_mlir_type(result)], [array]))


def _strided(typing_context: Any, memory: Any, offset: Any, shape: Any, strides: Any) -> Any:
    return types.Array(memory.dtype, len(shape), "A")(memory, offset, shape, strides), _generate


strided = intrinsic(_strided)
lower_builtin(len, types.Array)(_length)
refresh_registries()
