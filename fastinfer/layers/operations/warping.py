"""Operations that sample an image at positions that a tensor gives."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.interpolation import FILTERS
from fastinfer.layers.operations.arrangement import Arrangement
from fastinfer.layers.operations.indexing import in_range
from fastinfer.layers.operations.matrices import solve
from fastinfer.layers.operations.operands import promoted_to_floats, tensor
from fastinfer.layers.operations.sizes import as_sizes
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.budget import require_parts, require_table
from fastinfer.lowering.call import LayerCall

Taps = list[tuple[Tensor, Tensor | float]]  # along one axis: whole positions, and their weights
_FILTER_NAMES = {
    **dict.fromkeys(("linear", "trilinear", "triangle"), "bilinear"),
    **dict.fromkeys(("cubic", "tricubic"), "bicubic"),
}


def _linear(position: Tensor) -> Taps:
    lower = ops.floor(position)
    return [(lower, 1 - (position - lower)), (lower + 1, position - lower)]


def _nearest(position: Tensor) -> Taps:
    """Halves go away from zero."""
    return [(ops.where(position < 0, ops.ceil(position - 0.5), ops.floor(position + 0.5)), 1)]


def _sample(table: Tensor, sizes: Sequence[Dim], taps: Sequence[Taps], fill: Tensor) -> Tensor:
    """[batch, points, channels] from table[batch, all positions, channels] and taps of [batch, points, 1]."""
    terms = []
    for corner in itertools.product(*taps):
        flat, inside, weight = tensor(0, "int64"), tensor(True), tensor(1, fill.dtype)
        for (position, share), size in zip(corner, sizes, strict=True):
            flat = flat * size + ops.cast(ops.clip(position, 0, size - 1), "int64")
            inside, weight = inside & (position >= 0) & (position < size), weight * share
        terms.append(weight * ops.where(inside, ops.cast(ops.take_along(table, flat, 1), fill.dtype), fill))
    return reduce(Tensor.__add__, terms)


def _pixels(x: Tensor) -> Tensor:
    return ops.reshape(x, (x.shape[0], x.shape[1] * x.shape[2], x.shape[3]))


def _folded_coordinate(position: Tensor, size: Dim, mode: str) -> Tensor:
    """TensorFlow's way to bring a position between pixels back into the image."""

    def periods(distance: Tensor, period: Dim) -> Tensor:
        return ops.floor(distance / period) * period

    if mode == "reflect":
        below = ops.where(position < -2 * size, position + periods(-position, 2 * size), position)
        below = ops.where(below < -size, below + 2 * size, -below - 1)
        above = position - periods(position, 2 * size)
        above = ops.where(above >= size, 2 * size - above - 1, above)
        position = ops.where(position < 0, below, above)
    elif mode == "wrap":
        turns = ops.floor(
            abs(position) / dims.maximum(size - 1, 1)
        )  # not by `size`, which each turn moves it
        below, above = position + (turns + 1) * size, position - turns * size
        position = ops.where(position < 0, below, ops.where(position > size - 1, above, position))
    return position if mode == "constant" else ops.clip(position, 0, size - 1)


@operation("raw_ops.ImageProjectiveTransformV3 raw_ops.ImageProjectiveTransformV2")
def projective_transform(
    call: LayerCall,
    x: Tensor,
    transforms: Any,
    output_shape: Any,
    fill_value: Any = 0,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
) -> Tensor:
    """The eight numbers of a transform map each pixel of the result to a point of the input."""
    method, mode = interpolation.lower(), fill_mode.lower()
    if method not in ("bilinear", "nearest") or mode not in ("constant", "nearest", "reflect", "wrap"):
        raise call.unsupported(f"interpolation={method!r} with fill_mode={mode!r} is not implemented")
    if not x.is_float and method != "nearest":
        raise call.unsupported(f"interpolating {x.dtype} is not implemented")
    height, width = as_sizes(call, output_shape)
    require_table(height * width)
    numbers = ops.reshape(ops.arange(height * width), (1, -1, 1))
    row, column = (
        ops.cast(ops.elementwise(f, numbers, width), "float32") for f in ("floor_divide", "remainder")
    )
    matrix = ops.reshape(tensor(transforms, "float32"), (-1, 1, 8))
    a = [ops.slice_axis(matrix, 2, i, i + 1) for i in range(8)]
    depth = a[6] * column + a[7] * row + 1
    point = [(a[i] * column + a[i + 1] * row + a[i + 2]) / depth for i in (3, 0)]
    taps = [
        (_linear if method == "bilinear" else _nearest)(_folded_coordinate(position, size, mode))
        for position, size in zip(point, x.shape[1:3], strict=True)
    ]
    fill = tensor(tensor(fill_value, x.dtype), "float32" if method == "bilinear" else x.dtype)
    y = ops.where(ops.equal(depth, 0), fill, _sample(_pixels(x), x.shape[1:3], taps, fill))
    return ops.cast(ops.reshape(y, (x.shape[0], height, width, x.shape[3])), x.dtype)


@operation("affine_transform")
def affine_transform(
    call: LayerCall,
    x: Tensor,
    transform: Any,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    space = Arrangement.of(call, x, data_format)
    x = space.enter(x)
    return space.leave(
        projective_transform(call, x, transform, x.shape[1:3], fill_value, interpolation, fill_mode)
    )


@operation("perspective_transform")
def perspective_transform(
    call: LayerCall,
    x: Tensor,
    start_points: Tensor,
    end_points: Tensor,
    interpolation: str = "bilinear",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    """Moves four points of the image to four others. Each pair gives two equations for the transform."""
    start, end = (
        ops.reshape(ops.cast(points, "float32"), (-1, 4, 2, 1)) for points in (start_points, end_points)
    )
    plane = ops.move_axis(end, 3, 2)
    affine = ops.pad(plane, [(0, 0), (0, 0), (0, 0), (0, 1)], 1)
    own = ops.concat([ops.pad(affine, [(0, 0), (0, 0), (0, 0), widths]) for widths in ((0, 3), (3, 0))], 2)
    equations = ops.reshape(ops.concat([own, -start * plane], 3), (-1, 8, 8))
    transform = solve(call, equations, ops.reshape(start, (-1, 8, 1)))
    return affine_transform(call, x, transform, interpolation, "constant", fill_value, data_format)


@operation("scale_and_translate")
def scale_and_translate(
    call: LayerCall,
    x: Tensor,
    output_shape: Any,
    scale: Tensor,
    translation: Tensor,
    spatial_dims: Any,
    method: str,
    antialias: bool = True,
) -> Tensor:
    """One product for each axis, with the weight of every pixel for every pixel of the result."""
    name = _FILTER_NAMES.get(method, method)
    if name not in FILTERS or not x.is_float:
        raise call.unsupported(f"method={method!r} is not implemented for {x.dtype}")
    scale, translation = promoted_to_floats(call, scale, translation)
    for i, axis in enumerate(spatial_dims):
        ratio, length = 1 / ops.index(scale, [i]), x.shape[axis]
        steps = ops.cast(ops.arange(as_sizes(call, output_shape[axis])), ratio.dtype)
        require_table(length * steps.shape[0])
        centres = (steps + 0.5) * ratio - ops.index(translation, [i]) * ratio - 0.5
        distances = abs(centres - ops.expand_dims(ops.cast(ops.arange(length), ratio.dtype), 1))
        weights = FILTERS[name][0](distances / ops.maximum(ratio, 1) if antialias else distances)
        total = ops.reduce("sum", weights, [0])
        is_seen = (abs(total) > 1000 * 2.0**-23) & (centres >= -0.5) & (centres + 0.5 <= length)
        weights = ops.cast(ops.where(is_seen, weights / total, 0), x.dtype)
        x = ops.move_axis(ops.matmul(ops.move_axis(x, axis, -1), weights), -1, axis)
    return x


def _folded_index(index: Tensor, size: Dim, mode: str) -> Tensor:
    if mode == "wrap":
        return ops.elementwise("remainder", index, size)
    if mode == "mirror":  # about the outermost pixels
        return abs(
            ops.elementwise("remainder", index + (size - 1), dims.maximum(2 * size - 2, 1)) - (size - 1)
        )
    if mode == "reflect":  # about the image's edges
        turn = ops.elementwise("remainder", index, 2 * size)
        return ops.minimum(turn, 2 * size - 1 - turn)
    return index if mode == "constant" else ops.clip(index, 0, size - 1)


@operation("map_coordinates")
def map_coordinates(
    call: LayerCall,
    x: Tensor,
    coordinates: Tensor,
    order: int,
    fill_mode: str = "constant",
    fill_value: float = 0,
) -> Tensor:
    if order not in (0, 1) or fill_mode not in ("constant", "mirror", "nearest", "reflect", "wrap"):
        raise call.unsupported(f"order={order} with fill_mode={fill_mode!r} is not implemented")
    require_parts((order + 1) ** x.rank)
    points = coordinates if coordinates.is_float else ops.cast(coordinates, "float64")
    taps = []
    for axis, size in enumerate(x.shape):
        position = ops.reshape(ops.index(points, [axis]), (1, -1, 1))
        around: Taps = _linear(position) if order else [(ops.rint(position), 1)]
        taps.append([(_folded_index(index, size, fill_mode), weight) for index, weight in around])
    fill = ops.cast(tensor(fill_value, x.dtype), points.dtype)
    y = _sample(ops.reshape(x, (1, -1, 1)), x.shape, taps, fill)
    y = y if coordinates.is_float else ops.cast(ops.cast(y, coordinates.dtype), y.dtype)  # as Keras cuts them
    return ops.cast(ops.reshape(y if x.is_float else ops.rint(y), coordinates.shape[1:]), x.dtype)


@operation("tf.image.crop_and_resize crop_and_resize", box_ind="box_indices")
def crop_and_resize(
    call: LayerCall,
    x: Tensor,
    boxes: Tensor,
    box_indices: Tensor,
    crop_size: Any,
    method: str = "bilinear",
    extrapolation_value: float = 0,
) -> Tensor:
    """A box is (top, left, bottom, right), where 0 and 1 are the centres of the outermost pixels."""
    if method not in ("bilinear", "nearest"):
        raise call.unsupported(f"method={method!r} is not implemented")
    sizes, call.half = as_sizes(call, crop_size), None
    shape, inside = (boxes.shape[0], *sizes, 1), tensor(True)

    def flat(position: Tensor) -> Tensor:
        return ops.reshape(ops.broadcast_to(position, shape), (1, -1, 1))

    images = ops.cast(in_range(box_indices, x.shape[0]), "float64")
    taps: list[Taps] = [[(flat(ops.reshape(images, (-1, 1, 1, 1))), 1)]]
    for axis, (size, length) in enumerate(zip(sizes, x.shape[1:3], strict=True)):
        start, stop = (ops.reshape(ops.index(boxes, [..., axis + i]), (-1, 1, 1, 1)) for i in (0, 2))
        steps = ops.reshape(ops.cast(ops.arange(size), "float32"), (size, *[1] * (2 - axis)))
        position = start * (length - 1) + steps * ((stop - start) * (length - 1) / (size - 1))
        position = flat(0.5 * (start + stop) * (length - 1) if size == 1 else position)
        inside = inside & (position >= 0) & (position <= length - 1)
        taps.append((_linear if method == "bilinear" else _nearest)(position))
    y = _sample(ops.reshape(x, (1, -1, x.shape[3])), x.shape[:3], taps, tensor(0.0))
    return ops.reshape(ops.where(inside, y, extrapolation_value), (*shape[:3], x.shape[3]))
