"""Sliding windows over x[batch, *space, channels]: convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.graph.ops.annotations import annotated
from fastinfer.graph.ops.layout import full, normal_axis, pad, view, with_last_size
from fastinfer.graph.ops.reductions import reduce
from fastinfer.graph.tensor import ShapeError, Tensor, require


def conv(
    x: Tensor,
    kernel: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str = "valid",
    groups: int = 1,
) -> Tensor:
    """Convolves by kernel[*window, channels / groups, filters]. `padding` is "valid", "same" or "causal"."""
    fits = groups >= 1 and kernel.rank == x.rank == len(dilations) + 2 and kernel.shape[-1] % groups == 0
    if not fits or not x.is_float or x.dtype != kernel.dtype or dims.symbols_in(*kernel.shape):
        raise ShapeError(f"cannot convolve {x} with {kernel} in {groups} groups")
    x = with_last_size(x, kernel.shape[-2] * groups, "the number of channels is wrong")
    window: list[int] = [dims.fixed(dim) for dim in kernel.shape[:-2]]
    x, space = _padded(x, window, strides, dilations, padding, 0)
    op = p.Conv(tuple(strides), tuple(dilations), groups)
    return Tensor(op, (x, kernel), (x.shape[0], *space, kernel.shape[-1]), x.dtype)


def pool(
    kind: Literal["max", "mean"], x: Tensor, window: Sequence[int], strides: Sequence[int], padding: str
) -> Tensor:
    """Pools windows. Padding never counts: neither as the largest element, nor in the divisor of a mean."""

    def over_windows(reduction: p.ReduceKind, x: Tensor, fill: float) -> Tensor:
        x, space = _padded(x, window, strides, [1] * len(window), padding, fill)
        positions = [
            (i + 1, stride, count) for i, (stride, count) in enumerate(zip(strides, space, strict=True))
        ]
        taps = [(i + 1, 1, count) for i, count in enumerate(window)]
        moves = [(0, 1, x.shape[0]), *positions, (x.rank - 1, 1, x.shape[-1]), *taps]
        y = reduce(reduction, view(x, [0] * x.rank, moves), range(-len(window), 0))
        return annotated(p.Pooled(reduction, tuple(window), tuple(strides)), y, x)

    if not x.is_float:
        raise ShapeError(f"pooling needs floats, not {x.dtype}")
    if kind == "max":
        return over_windows("max", x, -math.inf)
    if padding == "valid":
        return over_windows("sum", x, 0) / math.prod(window)
    return over_windows("sum", x, 0) / over_windows("sum", full((1, *x.shape[1:-1], 1), 1, x.dtype), 0)


def patches(
    x: Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
    fill: float = 0,
) -> Tensor:
    """Every position of a window: [batch, *positions, *window, channels]."""
    x, space = _padded(x, window, strides, dilations, padding, fill)
    axes = range(1, x.rank - 1)
    positions, taps = zip(axes, strides, space, strict=True), zip(axes, dilations, window, strict=True)
    return view(x, [0] * x.rank, [(0, 1, x.shape[0]), *positions, *taps, (x.rank - 1, 1, x.shape[-1])])


def frames(x: Tensor, axis: int, length: int, step: int) -> Tensor:
    """`x` with `axis` replaced by two: the windows that fit into it whole, and their elements."""
    if min(length, step) < 1:
        raise ShapeError(f"frames cannot have the length {length} and the step {step}")
    axis = normal_axis(axis, x.rank)
    moves: list[tuple[int | None, int, Dim]] = [(i, 1, size) for i, size in enumerate(x.shape)]
    count = dims.maximum((x.shape[axis] - length) // step + 1, 0)
    moves[axis : axis + 1] = [(axis, step, count), (axis, 1, length)]
    return view(x, [0] * x.rank, moves)


def _padded(
    x: Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
    fill: float,
) -> tuple[Tensor, list[Dim]]:
    """`x` with its padding, and the number of window positions along each spatial axis."""
    if not x.rank - 2 == len(window) == len(strides) or min(*window, *strides, *dilations) < 1:
        raise ShapeError(f"a window of {list(window)} with strides {list(strides)} does not fit {x}")
    widths: list[tuple[Dim, Dim]] = []
    space: list[Dim] = []
    for length, taps, stride, dilation in zip(x.shape[1:-1], window, strides, dilations, strict=True):
        span = (taps - 1) * dilation + 1
        x = require(
            x, length, ">=", span if padding == "valid" else 1, "the input is smaller than the window"
        )
        space.append((length - span) // stride + 1 if padding == "valid" else dims.ceil_div(length, stride))
        if padding == "same":
            missing = (space[-1] - 1) * stride + span - length
            total = missing if span >= stride else dims.maximum(missing, 0)
            widths.append((total // 2, total - total // 2))
        elif padding in ("valid", "causal"):
            widths.append((span - 1 if padding == "causal" else 0, 0))
        else:
            raise ShapeError(f"unknown padding {padding!r}")
    return pad(x, [(0, 0), *widths, (0, 0)], fill), space
