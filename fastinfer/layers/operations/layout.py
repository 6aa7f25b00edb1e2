"""Operations that ask for a shape, make a tensor of one, or change it."""

from __future__ import annotations

import re
from itertools import zip_longest
from typing import Any

import numpy as np

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.operands import along, axes_of, result_dtype, tensor, untouched
from fastinfer.layers.operations.sizes import as_integers, as_sizes, from_sizes
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.budget import require_table
from fastinfer.lowering.call import LayerCall, Masked, axis_list


@operation("shape")
def shape_of(call: LayerCall, x: Tensor, out_type: str = "int32") -> Tensor:
    return from_sizes(x.shape, out_type)


@operation("size")
def size_of(call: LayerCall, x: Tensor, out_type: str = "int32") -> Tensor:
    return ops.cast(dims.size(x.shape), out_type)


@operation("shape_n")
def shapes_of(call: LayerCall, operands: list[Any], out_type: str = "int32") -> list[Tensor]:
    return [shape_of(call, tensor(x), out_type) for x in operands]


@operation("tf.rank")
def rank_of(call: LayerCall, x: Tensor) -> Tensor:
    return tensor(x.rank)


@operation("broadcast_dynamic_shape raw_ops.BroadcastArgs")
def broadcast_shapes(call: LayerCall, shape_x: Tensor, shape_y: Tensor) -> Tensor:
    first, second = (as_sizes(call, shape)[::-1] for shape in (shape_x, shape_y))
    sizes = [
        b if a == 1 else a if b == 1 else dims.maximum(a, b)
        for a, b in zip_longest(first, second, fillvalue=1)
    ]
    return from_sizes(sizes[::-1], shape_x.dtype)


@operation("full")
def full(call: LayerCall, shape: Any, fill_value: Any, dtype: str = "float32") -> Tensor:
    return broadcast_to(call, tensor(fill_value, result_dtype(call, dtype, dtype)), shape)


@operation("fill")
def fill(call: LayerCall, shape: Any, value: Any, index_type: str = "int32") -> Tensor:
    return broadcast_to(call, value, shape)


@operation("zeros")
def zeros(call: LayerCall, shape: Any, dtype: str = "float32") -> Tensor:
    return fill(call, shape, tensor(0, result_dtype(call, dtype, dtype)))


@operation("ones")
def ones(call: LayerCall, shape: Any, dtype: str = "float32") -> Tensor:
    return fill(call, shape, tensor(1, result_dtype(call, dtype, dtype)))


@operation("full_like")
def full_like(call: LayerCall, x: Tensor, fill_value: Any, dtype: str | None = None) -> Tensor:
    return ops.broadcast_to(tensor(fill_value, result_dtype(call, dtype, x.dtype)), x.shape)


@operation("zeros_like empty_like")
def zeros_like(call: LayerCall, x: Tensor, dtype: str | None = None, optimize: bool = True) -> Tensor:
    return full_like(call, x, 0, dtype)


@operation("ones_like")
def ones_like(call: LayerCall, x: Tensor, dtype: str | None = None, optimize: bool = True) -> Tensor:
    return full_like(call, x, 1, dtype)


@operation("broadcast_to")
def broadcast_to(call: LayerCall, x: Any, shape: Any) -> Tensor:
    x, sizes = tensor(x), axis_list(as_sizes(call, shape))
    # Keras 3 writes None for a size that it did not know.
    return ops.broadcast_to(
        x, [x.shape[i] if size is None else size for i, size in enumerate(sizes, -len(sizes))]
    )


@operation("reshape", newshape="shape")
def reshape(call: LayerCall, x: Any, shape: Any) -> Tensor:
    return ops.reshape(tensor(x), axis_list(as_sizes(call, shape)))


@operation("ensure_shape")
def ensure_shape(call: LayerCall, x: Tensor, shape: Any = None) -> Tensor:
    for size, wanted in zip(x.shape, x.shape if shape is None else as_sizes(call, shape), strict=True):
        x = x if wanted is None else ops.require(x, size, "==", wanted, f"the shape is not {shape}")
    return x


@operation("ravel")
def ravel(call: LayerCall, x: Tensor) -> Tensor:
    return ops.reshape(x, [-1])


@operation("batch_flatten tf.keras.backend.batch_flatten")
def batch_flatten(call: LayerCall, x: Tensor) -> Tensor:
    return ops.reshape(x, [x.shape[0], -1])


@operation("expand_dims", dim="axis")
def expand_dims(call: LayerCall, operand: Any, axis: Any) -> Tensor:
    x, axes = tensor(operand), axis_list(as_integers(call, axis))
    for position in sorted([ops.normal_axis(each, x.rank + len(axes)) for each in axes]):
        x = ops.expand_dims(x, position)
    return x


@operation("squeeze", squeeze_dims="axis")
def squeeze(call: LayerCall, x: Tensor, axis: Any = None) -> Tensor:
    """With no axis given, open sizes stay, the batch's too: a rank cannot depend on the input."""
    named = [] if axis is None else axes_of(call, x, axis)
    axes = named or [i for i, size in enumerate(x.shape) if size == 1]  # to TensorFlow, [] is none given
    for position in sorted([ops.normal_axis(each, x.rank) for each in axes], reverse=True):
        x = ops.squeeze(x, position)
    return x


@operation("transpose", perm="axes")
def transpose(call: LayerCall, x: Any, axes: Any = None, conjugate: bool = False) -> Tensor:
    x = tensor(x)
    return ops.transpose(x, range(x.rank)[::-1] if axes is None else as_integers(call, axes))


@operation("swapaxes matrix_transpose adjoint")
def swapaxes(
    call: LayerCall, x: Tensor, axis1: int = -2, axis2: int = -1, conjugate: bool = False
) -> Tensor | Masked:
    order = list(range(x.rank))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    is_idle = call.writer.has_keras_ops and order == sorted(order)
    return untouched(call, x) if is_idle else ops.transpose(x, order)


@operation("moveaxis")
def moveaxis(call: LayerCall, x: Tensor, source: Any, destination: Any) -> Tensor | Masked:
    sources, targets = (
        [ops.normal_axis(i, x.rank) for i in axis_list(each)] for each in (source, destination)
    )
    if call.writer.has_keras_ops and sources == targets:
        return untouched(call, x)
    order = [axis for axis in range(x.rank) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return ops.transpose(x, order)


@operation("tile", multiples="repeats")
def tile(call: LayerCall, operand: Any, repeats: Any) -> Tensor:
    x, counts = tensor(operand), axis_list(as_sizes(call, repeats))
    x = ops.reshape(x, (*[1] * (len(counts) - x.rank), *x.shape))
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x = _repeated(x, axis, count, new_axis=axis)
    return x


@operation("repeat")
def repeat(call: LayerCall, x: Any, repeats: Any, axis: Any = None) -> Tensor:
    (x, axis), counts = along(call, x, axis), axis_list(as_sizes(call, repeats))
    if len(counts) == 1:
        return _repeated(x, axis, counts[0], new_axis=axis + 1)
    x = ops.require(x, x.shape[axis], "==", len(counts), "there must be a count for each element")
    require_table(sum(map(abs, as_integers(call, counts))))
    positions = np.arange(len(counts)).repeat(counts)
    return ops.gather(x, ops.constant(positions, "int64"), axis)


@operation("flip reverse reverse_v2")
def flip(call: LayerCall, x: Tensor, axis: Any = None) -> Tensor:
    for each in axes_of(call, x, axis):
        x = ops.flip(x, each)
    return x


@operation("fliplr")
def flip_columns(call: LayerCall, x: Tensor) -> Tensor:
    return ops.flip(x, 1)


@operation("flipud")
def flip_rows(call: LayerCall, x: Tensor) -> Tensor:
    return ops.flip(x, 0)


@operation("rearrange")
def rearrange(call: LayerCall, x: Tensor, pattern: str, **lengths: Any) -> Tensor:
    """Reshapes and transposes by a pattern of einops, such as "b (h w) c -> b c h w"."""
    before, after = (
        [re.findall(r"\w+", group) for group in re.findall(r"\w+|\(.*?\)", side)]
        for side in pattern.split("->")
    )
    sizes = {name: as_sizes(call, length) for name, length in lengths.items()}
    for group, length in zip(before, x.shape, strict=True):
        if unknown := [name for name in group if name not in sizes]:
            sizes[unknown[0]] = length // dims.size(sizes[name] for name in group if name != unknown[0])
    names = [name for group in before for name in group]
    x = ops.reshape(x, [sizes[name] for name in names])
    x = ops.transpose(x, [names.index(name) for group in after for name in group])
    return ops.reshape(x, [dims.size(sizes[name] for name in group) for group in after])


@operation("rot90")
def rotate(call: LayerCall, x: Tensor, k: Any = 1, axes: Any = (0, 1)) -> Tensor:
    first, second = (ops.normal_axis(axis, x.rank) for axis in axes)
    order = [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)]
    for _ in range(as_integers(call, k) % 4):
        x = ops.transpose(ops.flip(x, second), order)
    return x


@operation("roll")
def roll(call: LayerCall, x: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return ops.reshape(roll(call, ravel(call, x), shift, 0), x.shape)
    axes, shifts = axes_of(call, x, axis), axis_list(as_sizes(call, shift))
    for each, steps in zip(axes, shifts * len(axes) if len(shifts) == 1 else shifts, strict=True):
        cut = -steps % x.shape[each]
        rolled = ops.concat([ops.slice_axis(x, each, cut, None), ops.slice_axis(x, each, None, cut)], each)
        x = with_size(rolled, each, x.shape[each])
    return x


@operation("pad pad_v2 mirror_pad", pad_width="paddings")
def pad(
    call: LayerCall, x: Tensor, paddings: Any, mode: str = "constant", constant_values: Any = 0
) -> Tensor:
    widths = as_sizes(call, paddings)
    widths = (
        [[widths] * 2] if isinstance(widths, int) else widths if isinstance(widths[0], list) else [widths]
    )
    widths = widths * x.rank if len(widths) == 1 else widths
    if mode.lower() == "constant":
        if isinstance(constant_values, Tensor) or (not x.is_float and abs(constant_values) > 2**53):
            is_inside = ops.pad(ops.full(x.shape, 1, "uint8"), widths)
            return ops.where(is_inside, ops.pad(x, widths), tensor(constant_values, x.dtype))
        return ops.pad(x, widths, float(constant_values))
    if mode.lower() not in ("reflect", "symmetric"):
        raise call.unsupported(f"mode={mode!r} is not implemented")
    for axis, (before, after) in enumerate(widths):
        x = ops.mirror_pad(x, axis, before, after, repeats_edge=mode.lower() == "symmetric")
    return x


def with_size(x: Tensor, axis: int, size: dims.Dim) -> Tensor:
    """`x`, with a simpler expression for the size of an axis."""
    shape = list(x.shape)
    shape[axis] = size
    return ops.reshape(x, shape)


def _repeated(x: Tensor, axis: int, count: dims.Dim, new_axis: int) -> Tensor:
    if count == 1:
        return x
    copies = ops.broadcast_to(ops.expand_dims(x, new_axis), (*x.shape[:new_axis], count, *x.shape[new_axis:]))
    return ops.reshape(copies, (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :]))
