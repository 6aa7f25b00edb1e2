"""Operations that pick elements by position."""

from __future__ import annotations

from typing import Any

from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers import categories
from fastinfer.layers.call import LayerCall
from fastinfer.layers.operations.operands import along, promoted, result_dtype, tensor
from fastinfer.layers.operations.sizes import as_integers, as_sizes
from fastinfer.layers.operations.table import operation


@operation("getitem", slice_spec="key")
def get_item(call: LayerCall, x: Any, key: Any = None) -> Tensor:
    def item(given: Any) -> Any:
        if isinstance(given, dict):  # Keras 2's spelling
            given = slice(given["start"], given["stop"], given["step"])
        if isinstance(given, slice):
            return slice(
                as_sizes(call, given.start), as_sizes(call, given.stop), as_integers(call, given.step)
            )
        if given is ... or not isinstance(position := as_sizes(call, given), list):
            return given if given is ... else position
        raise call.unsupported("indexing with an array is not implemented")

    return ops.index(tensor(x), [item(each) for each in (key if isinstance(key, list | tuple) else [key])])


@operation("strided_slice", begin="starts", end="stops")
def strided_slice(
    call: LayerCall,
    x: Any,
    starts: Any,
    stops: Any,
    strides: Any = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """Bit i of each mask says how to read item i of the three lists."""
    starts, stops = as_sizes(call, starts), as_sizes(call, stops)
    steps = [1] * len(starts) if strides is None else as_integers(call, strides)
    key: list[Any] = []
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = 1 << i
        if (ellipsis_mask | new_axis_mask) & bit:
            key.append(... if ellipsis_mask & bit else None)
        elif shrink_axis_mask & bit:
            key.append(start)
        else:
            key.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step))
    return ops.index(tensor(x), key)


@operation("slice", begin="starts", size="shape")
def slice_block(call: LayerCall, x: Any, starts: Any, shape: Any) -> Tensor:
    x, starts = tensor(x), as_sizes(call, starts)
    sizes = []
    for axis, (start, size) in enumerate(zip(starts, as_sizes(call, shape), strict=True)):
        sizes.append(x.shape[axis] - start if size == -1 else size)
        x = ops.require(x, x.shape[axis], ">=", start + sizes[-1], "the slice leaves the tensor")
        x = ops.slice_axis(x, axis, start, start + sizes[-1])
    return ops.reshape(x, sizes)


@operation("take gather gather_v2")
def gather(
    call: LayerCall,
    x: Any,
    indices: Any,
    axis: Any = None,
    batch_dims: int = 0,
    validate_indices: bool = True,
) -> Tensor:
    indices = tensor(indices)
    shared = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    x, axis = along(call, x, axis, tensorflow_default=batch_dims)
    if not shared:
        return ops.gather(x, _checked(call, indices, x.shape[axis]), axis)
    # The first `shared` axes are walked together.
    before, picks, after = x.shape[:axis], indices.shape[shared:], x.shape[axis + 1 :]
    spread = ops.reshape(indices, (*indices.shape[:shared], *[1] * (axis - shared), -1, *[1] * len(after)))
    return ops.reshape(take_along_axis(call, x, spread, axis), (*before, *picks, *after))


@operation("take_along_axis")
def take_along_axis(call: LayerCall, x: Any, indices: Any, axis: Any = None) -> Tensor:
    x, axis = along(call, x, axis)
    return ops.take_along(x, _checked(call, tensor(indices), x.shape[axis]), axis)


@operation("one_hot", num_classes="depth")
def one_hot(
    call: LayerCall,
    ids: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: int = -1,
    dtype: str | None = None,
) -> Tensor:
    hits = ops.move_axis(categories.one_hot(tensor(ids), as_sizes(call, depth)), -1, axis)
    given = [value for value in (on_value, off_value) if value is not None]
    dtype = result_dtype(call, dtype, promoted(call, *given)[0].dtype if given else "float32")
    if not given:
        return ops.cast(hits, dtype)
    on, off = 1 if on_value is None else on_value, 0 if off_value is None else off_value
    return ops.where(hits, tensor(on, dtype), tensor(off, dtype))


@operation("tril")
def lower_triangle(call: LayerCall, x: Tensor, k: int = 0) -> Tensor:
    return ops.where(_diagonals(x) <= k, x, 0)


@operation("triu")
def upper_triangle(call: LayerCall, x: Tensor, k: int = 0) -> Tensor:
    return ops.where(_diagonals(x) >= k, x, 0)


@operation("band_part matrix_band_part")
def band_part(call: LayerCall, x: Tensor, num_lower: Any, num_upper: Any) -> Tensor:
    """A negative count keeps the whole triangle."""
    below, above = as_integers(call, [num_lower, num_upper])
    x = x if below < 0 else upper_triangle(call, x, -below)
    return x if above < 0 else lower_triangle(call, x, above)


def _diagonals(x: Tensor) -> Tensor:
    """How far each element of a matrix lies above the main diagonal."""
    return ops.arange(x.shape[-1]) - ops.expand_dims(ops.arange(x.shape[-2]), 1)


def _checked(call: LayerCall, indices: Tensor, length: Dim) -> Tensor:
    """The indices, on the condition that all are in range. Keras 3 counts negative ones from the end."""
    wraps, message = call.writer.generation >= 3, "an index is out of range"
    if isinstance(indices.op, p.Constant) and indices.op.array.min(initial=0) >= 0:
        return ops.require(indices, length, ">=", int(indices.op.array.max(initial=-1)) + 1, message)
    indices = ops.cast(indices, "int64")
    indices = ops.where(indices < 0, indices + length, indices) if wraps else indices
    return ops.check(indices, (indices < 0) | (indices >= length), message)
