"""TensorFlow's image resizing, one axis at a time.

Each output pixel is a weighted sum of a few input pixels. Their positions and weights depend only on the
sizes, so with fixed sizes they are worked out at load time. They are float32, and rounded in TensorFlow's
order, because some filters jump: a last bit then decides whether a pixel counts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.budget import require_table

Filter = Callable[[Tensor], Tensor]  # the weight of a pixel at a distance
Taps = tuple[Tensor, Tensor]  # the input positions and their weights, both [output length, taps]

_MAX_UNROLLED_TAPS = 12  # up to here, one elementwise kernel sums the gathered pixels
_CUBIC_TABLE_SIZE = 1024  # the plain bicubic resize looks its weights up, at this many steps to a pixel


def _triangle(d: Tensor) -> Tensor:
    return ops.maximum(1 - d, 0)


def _keys_cubic(d: Tensor) -> Tensor:
    outer = ops.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0)
    return ops.where(d < 1, (1.5 * d - 2.5) * d * d + 1, outer)


def _sharp_cubic(d: Tensor) -> Tensor:
    outer = ((3.75 - 0.75 * d) * d - 6) * d + 3
    return ops.where(d < 1, (1.25 * d - 2.25) * d * d + 1, outer)


def _mitchell_cubic(d: Tensor) -> Tensor:
    outer = ops.where(d < 2, ((2 - 7 / 18 * d) * d - 10 / 3) * d + 16 / 9, 0)
    return ops.where(d < 1, (7 / 6 * d - 2) * d * d + 8 / 9, outer)


def _gaussian(d: Tensor) -> Tensor:
    return ops.where(d < 1.5, ops.exp(-2 * d * d), 0)


def _lanczos(radius: int, d: Tensor) -> Tensor:
    angle = d * math.pi
    wave = radius * ops.sin(angle) * ops.sin(angle / radius) / (angle * angle)
    return ops.where(d <= 1e-3, 1, ops.where(d <= radius, wave, 0))


# Each with the width, in pixels, outside which it is zero.
FILTERS: dict[str, tuple[Filter, int]] = {
    "bilinear": (_triangle, 2),
    "bicubic": (_keys_cubic, 4),
    "gaussian": (_gaussian, 3),
    "lanczos3": (partial(_lanczos, 3), 6),
    "lanczos5": (partial(_lanczos, 5), 10),
    "mitchellcubic": (_mitchell_cubic, 4),
}
_BLURRING = ("gaussian", "mitchellcubic")  # these change an image even at its own size
METHODS = ("nearest", "area", *FILTERS)


def resize(
    x: Tensor,
    sizes: Sequence[Dim],
    method: str,
    antialias: bool = False,
    centred: bool = True,
    align_corners: bool = False,
    filtered: bool = False,
) -> Tensor:
    """Resize x[batch, *space, channels].

    Unless `centred`, it samples at the pixels' corners, as TensorFlow 1 did. With `align_corners`, the last
    pixels of both images then lie on each other, as the first do. `filtered` gives "bilinear" and "bicubic"
    the exact weights that they have with `antialias`.
    """
    for axis, size in enumerate(sizes, 1):
        length = x.shape[axis]
        x = ops.require(x, size, ">=", 1, "an image cannot be resized to nothing")
        if size == length and method not in _BLURRING:
            continue
        require_table(size)
        ends = dims.minimum(size - 1, 1) if align_corners else 0  # one pixel has no two corners to align
        ratio = _ratio(length - ends, size - ends)
        if method == "nearest":
            positions = (_counting(size) + 0.5 if centred else _counting(size)) * ratio
            x = ops.gather(x, ops.cast(positions + 0.5 if align_corners else positions, "int32"), axis)
        elif method == "area":
            x = _blend(x, axis, _overlaps(size, ratio, dims.ceil_div(length - ends, size - ends) + 1))
        elif method in ("bilinear", "bicubic") and not (antialias or filtered):
            x = _blend(x, axis, _neighbours(length, size, ratio, method, centred))
        else:
            x = _blend(x, axis, _filtered(length, size, method, antialias))
    return x


def _neighbours(length: Dim, size: Dim, ratio: Tensor, method: str, centred: bool) -> Taps:
    weigh, width = FILTERS[method]
    centres = (_column(size) + 0.5) * ratio - 0.5 if centred else _column(size) * ratio
    left = ops.floor(centres)
    fraction = centres - left
    if method == "bicubic":
        fraction = ops.rint(fraction * _CUBIC_TABLE_SIZE) / _CUBIC_TABLE_SIZE
    offsets = _counting(width) - (width // 2 - 1)
    if method == "bicubic" and not centred:  # another filter, and the edge's pixels stand for those beyond
        return left + offsets, _sharp_cubic(abs(offsets - fraction))
    return _normalized(left + offsets, weigh(abs(offsets - fraction)), length)


def _filtered(length: Dim, size: Dim, method: str, antialias: bool) -> Taps:
    """With `antialias`, the filter is stretched as much as the image shrinks."""
    weigh, width = FILTERS[method]
    ratio = 1 / _ratio(size, length)
    stretch = ops.maximum(ratio, 1) if antialias else ops.constant(1, "float32")
    count = dims.maximum(dims.ceil_div(width * length, size), width) if antialias else width
    centres = (_column(size) + 0.5) * ratio
    positions = ops.ceil(centres - width / 2 * stretch - 0.5) + _counting(count + 1)
    return _normalized(positions, weigh(abs((positions + 0.5 - centres) * (1 / stretch))), length)


def _overlaps(size: Dim, ratio: Tensor, taps: Dim) -> Taps:
    start, stop = _column(size) * ratio, (_column(size) + 1) * ratio
    positions = ops.floor(start) + _counting(taps)
    covered = ops.minimum(positions + 1, stop) - ops.maximum(positions, start)
    return positions, ops.maximum(covered, 0) / ratio


def _normalized(positions: Tensor, weights: Tensor, length: Dim) -> Taps:
    """Pixels outside the image do not count, and the others share their weight."""
    weights = ops.where((positions >= 0) & (positions < length), weights, 0)
    return positions, weights / ops.reduce("sum", weights, [1], keepdims=True)


def _blend(x: Tensor, axis: int, taps: Taps) -> Tensor:
    positions, weights = ops.cast(taps[0], "int32"), ops.cast(taps[1], x.dtype)
    weights = ops.reshape(weights, weights.shape + (1,) * (x.rank - axis - 1))
    count = positions.shape[1]
    if not isinstance(count, int) or count > _MAX_UNROLLED_TAPS:
        return ops.reduce("sum", ops.gather(x, positions, axis) * weights, [axis + 1])
    columns = [(ops.index(positions, [..., i]), ops.index(weights, [slice(None), i])) for i in range(count)]
    return reduce(Tensor.__add__, [ops.gather(x, picks, axis) * weight for picks, weight in columns])


def _counting(count: Dim) -> Tensor:
    return ops.cast(ops.arange(count), "float32")


def _column(count: Dim) -> Tensor:
    return ops.expand_dims(_counting(count), 1)


def _ratio(a: Dim, b: Dim) -> Tensor:
    return ops.cast(a, "float32") / b
