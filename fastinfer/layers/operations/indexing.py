"""Operations that pick elements by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Symbolic
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.operands import along, promoted, result_dtype, tensor
from fastinfer.layers.operations.sizes import as_integers, as_sizes, depends_on_values
from fastinfer.layers.operations.table import operation
from fastinfer.layers.preprocessing import categories
from fastinfer.lowering.budget import require_table
from fastinfer.lowering.call import LayerCall


@operation("getitem", slice_spec="key")
def get_item(call: LayerCall, x: Tensor, key: Any = None) -> Tensor:
    def item(given: Any) -> Any:
        if isinstance(given, dict):  # Keras 2's spelling
            given = slice(given["start"], given["stop"], given["step"])
        if isinstance(given, slice):
            return slice(
                as_sizes(call, given.start), as_sizes(call, given.stop), as_integers(call, given.step)
            )
        if given is None or given is ... or isinstance(given, Symbolic):
            return given
        picks = tensor(given)
        if picks.dtype == "bool":
            return _true_positions(call, picks)
        return picks if picks.rank or depends_on_values(picks) else as_sizes(call, picks)

    items = [item(each) for each in (key if isinstance(key, list | tuple) else [key])]
    return _index_with_arrays(x, items) if any(isinstance(i, Tensor) for i in items) else ops.index(x, items)


def _true_positions(call: LayerCall, mask: Tensor) -> Tensor:
    if not isinstance(mask.op, p.Constant) or mask.rank != 1:
        raise call.unsupported(
            "unless a mask is a constant vector, the shape of what it picks depends on values"
        )
    return ops.constant(mask.op.array.nonzero()[0], "int64")


def _index_with_arrays(x: Tensor, key: list[Any]) -> Tensor:
    """NumPy's advanced indexing: the arrays, and any integers, pick elements together."""
    picking = [
        i for i, item in enumerate(key) if not (item is None or item is ... or isinstance(item, slice))
    ]
    x = ops.index(x, [slice(None) if i in picking else item for i, item in enumerate(key)])
    axes = [i + x.rank - len(key) if ... in key[:i] else i for i in picking]
    others = [axis for axis in range(x.rank) if axis not in axes]
    positions = tensor(0, "int64")
    for i, axis in zip(picking, axes, strict=True):
        positions = positions * x.shape[axis] + in_range(ops.cast(key[i], "int64"), x.shape[axis], wraps=True)
    # The picked axis takes the place of the arrays if they stand side by side, and otherwise comes first.
    place = axes[0] if picking[-1] - picking[0] < len(picking) else 0
    x = ops.transpose(x, others[:place] + axes + others[place:])
    end = place + len(axes)
    x = ops.reshape(x, (*x.shape[:place], dims.size(x.shape[place:end]), *x.shape[end:]))
    return ops.gather(x, positions, place)


@operation("boolean_mask")
def boolean_mask(call: LayerCall, x: Tensor, mask: Tensor, axis: int = 0) -> Tensor:
    positions = _true_positions(call, mask)
    return ops.gather(
        ops.require(x, x.shape[axis], "==", mask.shape[0], "the mask does not fit"), positions, axis
    )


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
def slice_block(call: LayerCall, x: Tensor, starts: Any, shape: Any) -> Tensor:
    if depends_on_values(starts):
        for axis, size in enumerate(as_sizes(call, shape)):
            start = ops.index(tensor(starts, "int64"), [axis])
            if size in (-1, x.shape[axis]):
                x = ops.check(x, ops.not_equal(start, 0), "a slice of a whole axis does not start at 0")
            else:
                x = ops.gather(x, in_range(ops.arange(size) + start, x.shape[axis]), axis)
        return x
    starts = as_sizes(call, starts)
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


@operation("tf.compat.v1.batch_gather")
def batch_gather(call: LayerCall, x: Any, indices: Tensor) -> Tensor:
    return gather(call, x, indices, batch_dims=indices.rank - 1)


@operation("gather_nd")
def gather_nd(call: LayerCall, x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """The last axis of `indices` holds a position in the axes after the first `batch_dims`."""
    end = batch_dims + as_integers(call, indices.shape[-1])
    table = ops.reshape(x, (*x.shape[:batch_dims], dims.size(x.shape[batch_dims:end]), *x.shape[end:]))
    return gather(call, table, flat_positions(indices, x.shape[batch_dims:end]), batch_dims, batch_dims)


def flat_positions(indices: Tensor, shape: Sequence[Dim]) -> Tensor:
    """From indices[..., len(shape)] to positions in the flattened `shape`."""
    positions = ops.full(indices.shape[:-1], 0, "int64")
    for axis, length in enumerate(shape):
        positions = positions * length + ops.cast(in_range(ops.index(indices, [..., axis]), length), "int64")
    return positions


@operation("unravel_index")
def unravel_index(call: LayerCall, indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    sizes = as_sizes(call, shape)
    quotients = (
        ops.elementwise("floor_divide", indices, dims.size(sizes[i + 1 :])) for i in range(len(sizes))
    )
    return tuple(
        ops.elementwise("remainder", each, size) for each, size in zip(quotients, sizes, strict=True)
    )


@operation("tf.unravel_index", dims="shape")
def unravel_index_stacked(call: LayerCall, indices: Tensor, shape: Any) -> Tensor:
    valid = ops.cast(in_range(indices, dims.size(as_sizes(call, shape))), indices.dtype)
    return ops.stack(unravel_index(call, valid, shape), 0)


@operation("reverse_sequence", seq_dim="seq_axis", batch_dim="batch_axis")
def reverse_sequence(
    call: LayerCall, x: Tensor, seq_lengths: Tensor, seq_axis: int, batch_axis: int = 0
) -> Tensor:
    def lying_along(vector: Tensor, axis: int) -> Tensor:
        return ops.reshape(vector, [-1 if i == ops.normal_axis(axis, x.rank) else 1 for i in range(x.rank)])

    lengths = lying_along(ops.cast(in_range(seq_lengths, x.shape[seq_axis] + 1), "int64"), batch_axis)
    steps = lying_along(ops.arange(x.shape[seq_axis]), seq_axis)
    return ops.take_along(x, ops.where(steps < lengths, lengths - 1 - steps, steps), seq_axis)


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
    return ops.where(diagonal_numbers(x) <= k, x, 0)


@operation("triu")
def upper_triangle(call: LayerCall, x: Tensor, k: int = 0) -> Tensor:
    return ops.where(diagonal_numbers(x) >= k, x, 0)


@operation("band_part matrix_band_part")
def band_part(call: LayerCall, x: Tensor, num_lower: Any, num_upper: Any) -> Tensor:
    """A negative count keeps the whole triangle."""
    below, above = as_integers(call, [num_lower, num_upper])
    x = x if below < 0 else upper_triangle(call, x, -below)
    return x if above < 0 else lower_triangle(call, x, above)


def diagonal_numbers(x: Tensor) -> Tensor:
    """How far each element of a matrix lies above the main diagonal."""
    require_table(x.shape[-2] * x.shape[-1])
    return ops.arange(x.shape[-1]) - ops.expand_dims(ops.arange(x.shape[-2]), 1)


def _checked(call: LayerCall, indices: Tensor, length: Dim) -> Tensor:
    """The indices, on the condition that all are in range. Keras 3 counts negative ones from the end."""
    return in_range(indices, length, wraps=call.writer.has_keras_ops)


def in_range(indices: Tensor, length: Dim, wraps: bool = False) -> Tensor:
    message = "an index is out of range"
    if isinstance(indices.op, p.Constant) and indices.op.array.min(initial=0) >= 0:
        return ops.require(indices, length, ">=", int(indices.op.array.max(initial=-1)) + 1, message)
    indices = ops.cast(indices, "int64")
    indices = ops.where(indices < 0, indices + length, indices) if wraps else indices
    return ops.check(indices, (indices < 0) | (indices >= length), message)
