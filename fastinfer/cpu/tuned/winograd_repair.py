"""Finds the results that Winograd's method has spoiled, and convolves those again directly.

The transforms mix all pixels of a tile, which then cancel only up to rounding. So each result carries an
error in proportion to the tile's largest pixel, even one outside its own window, such as a -9999 or a
NaN that marks missing data.

A pixel's energy is the sum of the squares of its channels, each weighted by how much the filters make of
it. A result is computed again if its window has far less energy than the average one of its tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add, or_

import numpy as np

from fastinfer.cpu.primitives import Energies
from fastinfer.cpu.tuned.context import Array, KernelContext, LoopNest, coordinates, strip_mine
from fastinfer.cpu.vector import Index, Value, lane_sums
from fastinfer.graph import dims
from fastinfer.util.record import Record

_WIDEST_RATIO = 512  # of energies. Up to there, a window's error stays near 1e-5 of its own results


def energies(ctx: KernelContext, op: Energies) -> None:
    code, (image, weights, _), (result,), lanes = ctx.code, ctx.operands, ctx.epilogue, ctx.lanes
    pixels = LoopNest(code, image.shape[:-1], [image.strides[:-1]])
    for group in code.loop(*ctx.thread_range((pixels.count + lanes - 1) // lanes)):
        first = code.minimum(group * lanes, pixels.count - lanes)  # an image has 16 pixels or more
        rows = [image.row(*pixels.offsets(first + i)) for i in range(lanes)]
        sums = [code.variable(code.constant(0, image.layout.dtype, lanes)) for _ in rows]
        for channel, count in strip_mine(code, image.shape[-1], lanes):
            weight = weights.row(0).load(channel, lanes, count)
            for total, row in zip(sums, rows, strict=True):
                x = row.load(channel, lanes, count) * weight
                total.value = x.fma(x, total.value)
        (result.pointer + first).store(lane_sums([total.value for total in sums], lanes)[0])


class Repairer(Record):
    """Writes over the results that the transforms have spoiled."""

    ctx: KernelContext
    tile: tuple[int, int]
    energies: Array
    image: Array
    weighting: Array
    kernel: Array
    bias: Sequence[Array]  # one or none

    def repair(self, corner: Sequence[Value]) -> None:
        """Tests the tile whose first result is at `corner`, and recomputes what is spoiled."""
        code, (tall, wide) = self.ctx.code, self.tile
        windows = self._windows(corner)
        total, floor = (
            reduce(add, windows).all_reduce(add),
            (self.weighting.pointer + self.image.shape[-1]).load(),
        )
        # An infinite total becomes NaN, which no window reaches.
        enough = total.fma(1 / (tall * wide * _WIDEST_RATIO), total - total - floor)
        with code.if_then((reduce(Value.at_most, windows) >= enough).bits().differs((1 << wide) - 1)):
            unspoiled = _bits([window >= enough for window in windows])
            limits = np.finfo(total.dtype)
            black = _bits(
                [(window < float(limits.tiny)) & (total <= float(limits.max)) for window in windows]
            )
            self._rewrite(corner, unspoiled, black)

    def _windows(self, corner: Sequence[Value]) -> list[Value]:
        """The energy of each result's window: a vector for each row of the tile."""
        start, down = self.energies.pointer + self.energies.offset(corner), self.energies.strides[-2]
        (tall, wide), (rows, columns) = self.tile, map(dims.fixed, self.kernel.shape[-4:-2])
        lines = [
            reduce(add, [(start + i * down + j).load(wide) for j in range(columns)])
            for i in range(tall + rows - 1)
        ]
        return [reduce(add, lines[i : i + rows]) for i in range(tall)]

    def _rewrite(self, corner: Sequence[Value], unspoiled: Value, black: Value) -> None:
        """Recomputes a tile. Masks have a bit for each result. `black` windows, of zeros, need no sums."""
        ctx, code, lanes, (tall, wide) = self.ctx, self.ctx.code, self.ctx.lanes, self.tile
        (*plane, top, left), (*_, height, width, filters) = corner, ctx.shape
        sums = code.local_array(self.image.layout.dtype, tall * wide * lanes)
        for column in code.loop(0, filters, lanes):
            count = lanes if filters % lanes == 0 else code.minimum(code.value(filters) - column, lanes)
            for i in code.loop(0, tall, 2):  # two rows have enough sums to keep the CPU busy
                to_compute = ((unspoiled | black) ^ -1) >> i * wide & (1 << min(tall, 2) * wide) - 1
                taps = to_compute.equals(0).select(0, dims.fixed(dims.size(self.kernel.shape[:-2])))
                for n, total in enumerate(self._two_rows((*plane, top + i, left), taps, column, count)):
                    (sums + (i * wide + n) * lanes).store(total)
            shift = [x.row(0).load(column, lanes, count) for x in self.bias]
            for number in code.loop(0, tall * wide):
                down, across = code.value(number).divmod(wide)
                is_inside = (top + down < height) & (left + across < width)
                with code.if_then(is_inside & (unspoiled >> number & 1).equals(0)):
                    rows = ctx.epilogue_rows(
                        [x.offset((*plane, top + down, left + across)) for x in ctx.epilogue]
                    )
                    ctx.store(reduce(add, shift, (sums + number * lanes).load(lanes)), rows, column, count)

    def _two_rows(self, corner: Sequence[Value], taps: Value, column: Index, count: Index) -> list[Value]:
        """The direct convolution, for one vector of filters. A tile may have just one row."""
        code, lanes, image, kernel = self.ctx.code, self.ctx.lanes, self.image, self.kernel
        zero = code.constant(0, image.layout.dtype, lanes)
        sums = {at: code.variable(zero) for at in np.ndindex(min(self.tile[0], 2), self.tile[1])}
        for tap in code.loop(0, taps):
            where = coordinates(code, tap, kernel.shape[:-2])
            for channel in code.loop(0, image.shape[-1]):
                weights = kernel.row(kernel.offset((*where, channel))).load(column, lanes, count)
                first = image.pointer + image.offset(corner) + image.offset((0, *where, channel))
                for at, total in sums.items():
                    x = (first + at[0] * image.strides[-3] + at[1] * image.strides[-2]).load(lanes, stride=0)
                    total.value = x.fma(weights, total.value)
        return [total.value for total in sums.values()]


def _bits(masks: Sequence[Value]) -> Value:
    return reduce(or_, [mask.bits() << i * mask.lanes for i, mask in enumerate(masks)])
