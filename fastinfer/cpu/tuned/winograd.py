"""The two transforms of Winograd's convolution, which needs a quarter of the products of a 3x3 one.

An m x m tile of the result is A' ((G g G') * (B' d B)) A, for the filter g and the tile d of the input, two
pixels larger. Summed over channels, the elementwise product is one matmul for each of the (m + 2)² points.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from operator import add

import numpy as np

from fastinfer.cpu.primitives import InputTransform, OutputTransform
from fastinfer.cpu.tuned.context import KernelContext, LoopNest, strip_mine
from fastinfer.cpu.tuned.winograd_repair import Repairer
from fastinfer.cpu.vector import Value
from fastinfer.cpu.winograd_weights import POINTS, finite_points
from fastinfer.graph import dims


def _with_roots(roots: Sequence[float]) -> list[float]:
    """A polynomial's coefficients, the lowest power first."""
    return [float(coefficient) for coefficient in np.poly(roots)[::-1]]


def _combination(values: Sequence[Value], factors: Sequence[float]) -> Value:
    (first, scale), *others = sorted(
        ((x, factor) for x, factor in zip(values, factors, strict=False) if abs(factor) > 1e-12),
        key=lambda term: term[1] != 1,
    )
    total = first if scale == 1 else first * scale
    for x, factor in others:
        total = total + x if factor == 1 else total - x if factor == -1 else x.fma(factor, total)
    return total


def _to_points(d: Sequence[Value]) -> list[Value]:
    """The product B' d. The rows for x and -x share their even and odd parts."""
    size = len(d) - 2
    points = finite_points(size)
    found = [_combination(d, _with_roots(points[1:]))]
    for x in POINTS[size]:
        others = _with_roots([other for other in points if abs(other) != x])  # times (t ± x)
        even, odd = _combination(d[1:], others), _combination(d, others)
        found += [_combination([even, odd], [1, x]), _combination([even, odd], [1, -x])]
    return [*found, _combination(d, _with_roots(points))]


def _from_points(values: Sequence[Value]) -> list[Value]:
    """The product A' values."""
    size, (at_zero, *paired, at_infinity) = len(values) - 2, values
    sums = [a + b for a, b in zip(paired[::2], paired[1::2], strict=True)]
    differences = [a - b for a, b in zip(paired[::2], paired[1::2], strict=True)]
    found = [reduce(add, sums, at_zero)]
    for power in range(1, size):
        factors = [*(x**power for x in POINTS[size]), float(power == size - 1)]
        found.append(_combination([*(differences if power % 2 else sums), at_infinity], factors))
    return found


def input_transform(ctx: KernelContext, op: InputTransform) -> None:
    code, (tiles,), (result,), side = ctx.code, ctx.operands, ctx.epilogue, op.size + 2
    *_, down, across, _ = tiles.strides
    nest = LoopNest(code, tiles.shape[:-3], [tiles.strides[:-3], result.strides[1:-1]])
    for corner, offset in nest.between(*ctx.thread_range(nest.count)):
        for channel, count in strip_mine(code, ctx.shape[-1], ctx.lanes):
            rows = [[tiles.row(corner + i * down + j * across) for j in range(side)] for i in range(side)]
            across_done = [_to_points([row.load(channel, ctx.lanes, count) for row in line]) for line in rows]
            for j, column in enumerate(zip(*across_done, strict=True)):
                for i, value in enumerate(_to_points(column)):
                    result.row(offset + (i * side + j) * result.strides[0]).at(channel).store(value, count)


def output_transform(ctx: KernelContext, op: OutputTransform) -> None:
    code, (energies, points, image, weighting, kernel, *bias) = ctx.code, ctx.operands
    size, side, (_, height, width, channels) = op.size, op.size + 2, ctx.shape
    for sample, tile_row, tile_column in _each_tile(ctx, points.shape[1:4]):
        top, left = tile_row * size, tile_column * size
        offset = sum(
            x * stride for x, stride in zip((sample, tile_row, tile_column), points.strides[1:], strict=False)
        )
        corners = [sample * x.strides[0] + top * x.strides[1] + left * x.strides[2] for x in ctx.epilogue]
        for channel, count in strip_mine(code, channels, ctx.lanes):
            rows = [
                [points.row(offset + (i * side + j) * points.strides[0]) for j in range(side)]
                for i in range(side)
            ]
            across_done = [
                _from_points([row.load(channel, ctx.lanes, count) for row in line]) for line in rows
            ]
            shift = [x.row(0).load(channel, ctx.lanes, count) for x in bias]
            for j, column in enumerate(zip(*across_done, strict=True)):
                for i, value in enumerate(_from_points(column)):
                    at = [
                        c + i * x.strides[1] + j * x.strides[2]
                        for c, x in zip(corners, ctx.epilogue, strict=True)
                    ]
                    # The last tiles may hang over the image's edge.
                    surely_inside = all(_always_inside(*each, size) for each in ((i, height), (j, width)))
                    with (
                        nullcontext()
                        if surely_inside
                        else code.if_then((top + i < height) & (left + j < width))
                    ):
                        ctx.store(reduce(add, shift, value), ctx.epilogue_rows(at), channel, count)
    repairer = Repairer(ctx, size, energies, image, weighting, kernel, bias)
    for sample, tile_row, tile_column in _each_tile(ctx, points.shape[1:4]):
        repairer.repair((sample, tile_row * size, tile_column * size))


def _each_tile(ctx: KernelContext, tiles: dims.Shape) -> Iterator[tuple[Value, Value, Value]]:
    """Loops over this call's share of the tiles: the sample, the row and the column of each."""
    for tile in ctx.code.loop(*ctx.thread_range(dims.size(tiles))):
        rest, column = ctx.code.value(tile).divmod(tiles[2])
        yield *rest.divmod(tiles[1]), column


def _always_inside(position: int, length: dims.Dim, size: int) -> bool:
    return position == 0 or (isinstance(length, int) and position < (length % size or size))
