"""The two transforms of Winograd's convolution, which needs as few as a quarter of the products.

A tile of the result is A' ((G g G') * (B' d B)) A, for the filter g and the input's tile d.
Summed over channels, the elementwise product is one matmul for each point, of which d has as many as pixels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from operator import add

import numpy as np

from fastinfer.cpu.primitives import InputTransform, OutputTransform
from fastinfer.cpu.tuned.context import Array, KernelContext, LoopNest, coordinates, strip_mine
from fastinfer.cpu.tuned.winograd_repair import Repairer
from fastinfer.cpu.vector import Value
from fastinfer.cpu.winograd_weights import finite_points, paired_points
from fastinfer.graph import dims
from fastinfer.schedule.places import Layout


def _with_roots(roots: Sequence[float]) -> list[float]:
    """A polynomial's coefficients, the lowest power first."""
    return [float(coefficient) for coefficient in np.atleast_1d(np.poly(roots))[::-1]]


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
    points = finite_points(len(d))
    found = [_combination(d, _with_roots(points[1:]))] if 0 in points else []
    for x in paired_points(len(d)):
        others = _with_roots([other for other in points if abs(other) != x])  # times (t ± x)
        even, odd = _combination(d[1:], others), _combination(d, others)
        found += [_combination([even, odd], [1, x]), _combination([even, odd], [1, -x])]
    return [*found, _combination(d, _with_roots(points))]


def _from_points(values: Sequence[Value], size: int) -> list[Value]:
    """The product A' values, which has `size` results."""
    zeros = 1 - len(values) % 2
    at_zero, (*paired, at_infinity) = values[:zeros], values[zeros:]
    sums = [a + b for a, b in zip(paired[::2], paired[1::2], strict=True)]
    differences = [a - b for a, b in zip(paired[::2], paired[1::2], strict=True)]
    found = []
    for power in range(size):
        factors = [*(x**power for x in paired_points(len(values))), power == size - 1, power == 0]
        found.append(_combination([*(differences if power % 2 else sums), at_infinity, *at_zero], factors))
    return found


def input_transform(ctx: KernelContext, op: InputTransform) -> None:
    code, (tiles,), (result,) = ctx.code, ctx.operands, ctx.epilogue
    (*_, down, across, _), (height, width) = tiles.strides, map(dims.fixed, tiles.shape[-3:-1])
    nest = LoopNest(code, tiles.shape[:-3], [tiles.strides[:-3], result.strides[1:-1]])
    for corner, offset in nest.between(*ctx.thread_range(nest.count)):
        for channel, count in strip_mine(code, ctx.shape[-1], ctx.lanes):
            rows = [[tiles.row(corner + i * down + j * across) for j in range(width)] for i in range(height)]
            across_done = [_to_points([row.load(channel, ctx.lanes, count) for row in line]) for line in rows]
            for j, column in enumerate(zip(*across_done, strict=True)):
                for i, value in enumerate(_to_points(column)):
                    result.row(offset + (i * width + j) * result.strides[0]).at(channel).store(value, count)


def output_transform(ctx: KernelContext, op: OutputTransform) -> None:
    code, (energies, points, image, weighting, kernel, *bias) = ctx.code, ctx.operands
    if len(ctx.shape) == 3:
        ctx.epilogue = [_as_image(x, image.shape[2]) for x in ctx.epilogue]
        ctx.shape = ctx.epilogue[-1].shape
    *_, height, width, channels = ctx.shape
    tall, wide = (
        size + dims.fixed(taps) - 1 for size, taps in zip(op.tile, kernel.shape[-4:-2], strict=True)
    )
    for *plane, tile_row, tile_column in _each_tile(ctx, points.shape[1:-1]):
        top, left = tile_row * op.tile[0], tile_column * op.tile[1]
        offset = points.offset((0, *plane, tile_row, tile_column))
        corners = [x.offset((*plane, top, left)) for x in ctx.epilogue]
        for channel, count in strip_mine(code, channels, ctx.lanes):
            rows = [
                [points.row(offset + (i * wide + j) * points.strides[0]) for j in range(wide)]
                for i in range(tall)
            ]
            across_done = [
                _from_points([row.load(channel, ctx.lanes, count) for row in line], op.tile[1])
                for line in rows
            ]
            shift = [x.row(0).load(channel, ctx.lanes, count) for x in bias]
            for j, column in enumerate(zip(*across_done, strict=True)):
                for i, value in enumerate(_from_points(column, op.tile[0])):
                    at = [
                        c + i * x.strides[-3] + j * x.strides[-2]
                        for c, x in zip(corners, ctx.epilogue, strict=True)
                    ]
                    # The last tiles may hang over the image's edge.
                    surely_inside = all(map(_always_inside, (i, j), (height, width), op.tile))
                    with (
                        nullcontext()
                        if surely_inside
                        else code.if_then((top + i < height) & (left + j < width))
                    ):
                        ctx.store(reduce(add, shift, value), ctx.epilogue_rows(at), channel, count)
    repairer = Repairer(ctx, op.tile, energies, image, weighting, kernel, bias)
    for *plane, tile_row, tile_column in _each_tile(ctx, points.shape[1:-1]):
        repairer.repair((*plane, tile_row * op.tile[0], tile_column * op.tile[1]))


def _as_image(sequence: Array, width: dims.Dim) -> Array:
    (batch, length, channels), (sample, step, channel) = sequence.shape, sequence.strides
    shape, strides = (batch, length // width, width, channels), (sample, step * width, step, channel)
    return Array(sequence.pointer, Layout(sequence.layout.dtype, shape, strides))


def _each_tile(ctx: KernelContext, tiles: dims.Shape) -> Iterator[list[Value]]:
    """Loops over this call's share of the tiles: the sample, any slice, the row and the column of each."""
    for tile in ctx.code.loop(*ctx.thread_range(dims.size(tiles))):
        yield [ctx.code.value(x) for x in coordinates(ctx.code, tile, tiles)]


def _always_inside(position: int, length: dims.Dim, size: int) -> bool:
    return position == 0 or (isinstance(length, int) and position < (length % size or size))
