"""Windowed, global and adaptive pooling."""

from __future__ import annotations

import math
from typing import Literal

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.spatial import Space, in_ranks, pad_space
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer

Kind = Literal["max", "mean"]


@layer(*in_ranks("MaxPooling{}"), *in_ranks("AveragePooling{}"))
def pooling(call: LayerCall, x: Tensor) -> Tensor:
    space, kind = Space.of(call), _kind(call)
    window = space.sizes("pool_size")
    strides = space.sizes("strides", window)
    padding = call.choice("padding", ("valid", "same"), "valid")
    # Integers have a largest element too. Windows take only floats, and float64 holds them exactly.
    pixels = space.enter(x if x.is_float or kind == "mean" else ops.cast(x, "float64"))
    if padding == "same" and space.is_theano:
        y = _theano_same(kind, pixels, window, strides)
    else:
        y = ops.pool(kind, pixels, window, strides, padding)
    return space.leave(ops.cast(y, x.dtype))


@layer(*in_ranks("GlobalMaxPooling{}"))
def global_max_pooling(call: LayerCall, x: Tensor) -> Tensor:
    return ops.reduce("max", x, Space.of(call).axes(x), call.setting("keepdims", False))


@layer(*in_ranks("GlobalAveragePooling{}"))
def global_average_pooling(call: LayerCall, x: Tensor, mask: Tensor | None = None) -> Tensor:
    space, keepdims = Space.of(call), call.setting("keepdims", False)
    x = call.floats(x) if call.writer.global_average_casts_integers else x
    mask = call.mask if mask is None else mask
    if mask is None or space.rank > 1:
        return ops.mean(x, space.axes(x), keepdims)
    is_weighted = call.writer.global_average_weighs_by_mask  # later ones take any mask as booleans
    counts = ops.cast(mask if is_weighted else ops.cast(mask, "bool"), x.dtype)
    counts = ops.expand_dims(counts, 1 if space.channels_first else 2)
    kept = x * counts if is_weighted else ops.where(counts, x, 0)
    total, count = (ops.reduce("sum", each, space.axes(x), keepdims) for each in (kept, counts))
    return total / count


@layer(*in_ranks("AdaptiveMaxPooling{}"), *in_ranks("AdaptiveAveragePooling{}"))
def adaptive_pooling(call: LayerCall, x: Tensor) -> Tensor:
    space, kind = Space.of(call), _kind(call)
    x = x if x.is_float or kind == "max" else call.floats(x)
    return space.leave(pool_adaptively(kind, space.enter(x), space.sizes("output_size")))


def pool_adaptively(kind: Kind, x: Tensor, counts: list[int]) -> Tensor:
    """Pools x[batch, *space, channels] to `counts` positions."""
    if not x.is_float:
        return ops.cast(pool_adaptively(kind, ops.cast(x, "float64"), counts), x.dtype)
    window = [length // count for length, count in zip(x.shape[1:-1], counts, strict=True)]
    even = [taps for taps in window if isinstance(taps, int)]
    if [taps * count for taps, count in zip(even, counts, strict=False)] == list(x.shape[1:-1]):
        return ops.pool(kind, x, even, even, "valid")
    for axis, count in enumerate(counts, 1):
        x = _pool_unevenly(kind, x, axis, count)
    return x


def _kind(call: LayerCall) -> Kind:
    return "max" if "Max" in call.layer.class_name else "mean"


def _theano_same(kind: Kind, x: Tensor, window: list[int], strides: list[int]) -> Tensor:
    """On Theano, Keras put nearly a whole window of padding in front."""
    before = [taps - 2 if taps > 2 and taps % 2 else taps - 1 for taps in window]
    widths = [(first, taps - 1 - first) for first, taps in zip(before, window, strict=True)]

    def pooled(x: Tensor, fill: float) -> Tensor:
        return ops.pool(kind, pad_space(x, widths, fill), window, strides, "valid")

    if kind == "max":
        return pooled(x, -math.inf)
    return pooled(x, 0) / pooled(ops.full((1, *x.shape[1:-1], 1), 1, x.dtype), 0)


def _pool_unevenly(kind: Kind, x: Tensor, axis: int, count: int) -> Tensor:
    """Window i runs from floor(i length / count) up to ceil((i + 1) length / count)."""
    length = x.shape[axis]
    edges = ops.expand_dims(ops.arange(count), 1) * length
    first = ops.elementwise("floor_divide", edges, count)
    last = ops.elementwise("floor_divide", edges + (length - 1), count)
    positions = first + ops.arange(dims.ceil_div(length, count) + 1)
    windows = ops.gather(x, ops.minimum(positions, last), axis)  # a short one repeats its last element
    if kind == "max":
        return ops.reduce("max", windows, [axis + 1])
    shares = ops.cast(positions <= last, x.dtype) / ops.cast(last - first + 1, x.dtype)
    shares = ops.reshape(shares, shares.shape + (1,) * (x.rank - axis - 1))
    return ops.reduce("sum", windows * shares, [axis + 1])
