"""Operations that make a tensor of evenly spaced numbers, or a grid."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.arithmetic import sign
from fastinfer.layers.operations.operands import promoted, promoted_to_floats, result_dtype, tensor
from fastinfer.layers.operations.sizes import as_integers, as_sizes, known_values, whole_size
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.budget import require_table
from fastinfer.lowering.call import LayerCall


@operation("range arange", stop="limit", step="delta")
def number_range(
    call: LayerCall, start: Any, limit: Any = None, delta: Any = 1, dtype: str | None = None
) -> Tensor:
    bounds = [0, start, delta] if limit is None else [start, limit, delta]
    given_dtype = promoted(call, *bounds)[0].dtype
    if any(isinstance(each, float) for each in bounds) and not given_dtype.startswith("float"):
        given_dtype = "float32"
    dtype = result_dtype(call, dtype, given_dtype)
    first, last, step = (whole_size(each) for each in bounds)
    if first is not None and last is not None and isinstance(step, int):
        count = dims.ceil_div(last - first if step > 0 else first - last, abs(step))
        require_table(count)
        return ops.cast(ops.arange(count) * step + first, dtype)
    values = [known_values(tensor(each, dtype)) for each in bounds]
    if None in values:
        raise call.unsupported("the length of a range depends on values, or on a fraction of an open size")
    low, high, stride = (np.array(each, dtype) for each in values)
    require_table(count := math.ceil((high - low) / stride))
    return ops.cast(ops.arange(count), dtype) * stride + low


@operation("linspace")
def linspace(
    call: LayerCall,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: str | None = None,
    axis: int = 0,
) -> Any:
    (start, stop), count = promoted_to_floats(call, start, stop), as_sizes(call, num)
    dtype = result_dtype(call, dtype, start.dtype)
    if not dtype.startswith("float"):
        raise call.unsupported(f"evenly spaced numbers of {dtype} are not implemented")
    start, stop = ops.cast(start, dtype), ops.cast(stop, dtype)
    require_table(count)
    gaps = count - int(endpoint)
    step, positions = (stop - start) / gaps, ops.arange(count)
    start, stop = ops.expand_dims(start, -1), ops.expand_dims(stop, -1)
    y = start + ops.expand_dims(step, -1) * ops.cast(positions, dtype)
    y = ops.where(ops.equal(positions, 0), start, ops.where(ops.equal(positions, gaps), stop, y))
    y = ops.move_axis(y, -1, axis)
    return (y, step) if retstep else y


@operation("tf.linspace")
def linspace_with_end(call: LayerCall, start: Any, stop: Any, num: Any, axis: int = 0) -> Any:
    return linspace(call, start, stop, num, axis=axis)


@operation("logspace")
def logspace(
    call: LayerCall,
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10,
    dtype: str | None = None,
    axis: int = 0,
) -> Tensor:
    return ops.power(base, linspace(call, start, stop, num, endpoint, False, dtype, axis))


@operation("geomspace")
def geomspace(
    call: LayerCall,
    start: Tensor,
    stop: Tensor,
    num: int = 50,
    endpoint: bool = True,
    dtype: str | None = None,
    axis: int = 0,
) -> Tensor:
    start, stop = (ops.cast(each, result_dtype(call, dtype, "float32")) for each in (start, stop))
    first, last = (ops.log(abs(each)) / math.log(10) for each in (start, stop))
    return logspace(call, first, last, num, endpoint, 10, dtype, axis) * sign(start)


@operation("meshgrid")
def meshgrid(call: LayerCall, *vectors: Any, indexing: str = "xy") -> list[Tensor]:
    flat, axes = [ops.reshape(tensor(x), [-1]) for x in vectors], list(range(len(vectors)))
    if indexing == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    shape = [flat[axis].shape[0] for axis in axes]
    return [
        ops.broadcast_to(ops.reshape(x, (*x.shape, *[1] * (len(axes) - 1 - axis))), shape)
        for x, axis in zip(flat, axes, strict=True)
    ]


@operation("tf.eye")
def identity_matrix(
    call: LayerCall, num_rows: Any, num_columns: Any = None, batch_shape: Any = (), dtype: str = "float32"
) -> Tensor:
    rows, columns, batch = as_sizes(
        call, [num_rows, num_rows if num_columns is None else num_columns, batch_shape]
    )
    require_table(rows * columns)
    ones = ops.equal(ops.expand_dims(ops.arange(rows), 1), ops.arange(columns))
    return ops.broadcast_to(ops.cast(ones, result_dtype(call, dtype, dtype)), (*batch, rows, columns))


@operation("sequence_mask")
def sequence_mask(call: LayerCall, lengths: Tensor, maxlen: Any = None, dtype: str = "bool") -> Tensor:
    if maxlen is None:
        raise call.unsupported("without maxlen, the shape of its result depends on values")
    mask = ops.arange(as_sizes(call, maxlen)) < ops.expand_dims(ops.cast(lengths, "int64"), -1)
    return ops.cast(mask, result_dtype(call, dtype, dtype))


@operation("vander")
def vandermonde(call: LayerCall, x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    powers = ops.arange(x.shape[0] if N is None else as_integers(call, N))
    base = ops.expand_dims(x if x.is_float else ops.cast(x, "float32"), -1)
    y = ops.power(base, ops.cast(powers if increasing else ops.flip(powers, 0), base.dtype))
    return y if x.is_float else ops.cast(ops.rint(y), x.dtype)
