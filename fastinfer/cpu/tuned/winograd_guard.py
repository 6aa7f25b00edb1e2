"""Finds the tiles that Winograd's method would spoil, and convolves those directly.

The transforms mix all pixels of a tile, which then cancel only up to rounding. So each result carries an
error in proportion to the tile's largest pixel, even one outside its own 3x3 window, such as a -9999 or a
NaN that marks missing data.

A pixel's energy is the sum of the squares of its channels, each weighted by how much the filters make of
it. A tile is convolved directly if one of its windows has far less energy than the average one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add, and_

import numpy as np

from fastinfer.cpu.tuned.frame import Array, Frame, Walk, pieces
from fastinfer.cpu.vector import Index, Pointer, Value
from fastinfer.graph import oracle
from fastinfer.graph import primitives as p

_WIDEST_RATIO = 512  # of energies. Up to there, a window's error stays near 1e-5 of its own results
_UNIT = 2.0**30  # so that energies neither overflow nor vanish, for pixels from 1e-27 to 1e8
_LEAST_WEIGHT = 1e-12  # a value that would overflow a transform does so to its energy, in any channel
_SMALLEST, _LARGEST = float(np.finfo("float32").tiny), float(np.finfo("float32").max)


@dataclass(frozen=True)
class Energies(p.Primitive):
    """From image[batch, row, column, channel] and its `weighting` to result[batch, row, column]."""


def weighting(kernel: oracle.Array, bias: oracle.Array | None = None) -> oracle.Array:
    """A weight for each channel, and last the energy of a typical bias, which every window has as well."""
    squares = np.einsum("ijcf,ijcf->cf", kernel, kernel).astype("float64")
    totals = squares.sum(0)
    is_live = totals != 0
    shares = (squares[:, is_live] / totals[is_live]).sum(1) / (9 * max(is_live.sum(), 1))
    floor = np.median(bias[is_live] ** 2 / totals[is_live]) if bias is not None and is_live.any() else 0
    return np.append(np.sqrt(shares) * _UNIT + _LEAST_WEIGHT, floor * _UNIT**2)


def energies(frame: Frame, op: Energies) -> None:
    code, (image, weights), (result,), lanes = frame.code, frame.operands, frame.outer, frame.lanes
    pixels = Walk(code, image.shape[:-1], [image.strides[:-1]])
    for group in code.loop(*frame.share((pixels.count + lanes - 1) // lanes)):
        first = code.smaller(group * lanes, pixels.count - lanes)  # a tile alone has 16 pixels or more
        rows = [image.row(*pixels.offsets(first + i)) for i in range(lanes)]
        sums = [code.variable(code.constant(0, "float32", lanes)) for _ in rows]
        for channel, count in pieces(code, image.shape[-1], lanes):
            weight = weights.row(0).load(channel, lanes, count)
            for total, row in zip(sums, rows, strict=True):
                x = row.load(channel, lanes, count) * weight
                total.value = x.times_plus(x, total.value)
        (result.pointer + first).store(_totals([total.value for total in sums]))


def _totals(vectors: list[Value]) -> Value:
    """Lane i is the sum of all lanes of vector i."""
    evens, odds = (range(first, 2 * len(vectors), 2) for first in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    return vectors[0]


def judge(corner: Pointer, down: Index, size: int, floor: Value) -> tuple[Value, Pointer]:
    """Whether the tile whose energies start at `corner` is safe, and a factor for each of its results.

    That is 0 where the window holds only zeros, and otherwise 1. Such a result is then exact, so that a
    black background needs no direct convolution.
    """
    code = corner.code
    lines = [reduce(add, [(corner + i * down + j).load(size) for j in range(3)]) for i in range(size + 2)]
    windows = [reduce(add, lines[i : i + 3]) for i in range(size)]
    total = reduce(add, windows).across(add)
    enough = total.times_plus(1 / (size * size * _WIDEST_RATIO), -floor)
    factors, is_safe = code.local_array("float32", size * size), [total <= _LARGEST]
    for i, window in enumerate(windows):
        is_black = window < total.at_most(_SMALLEST)
        (factors + i * size).store(is_black.choose(0, code.constant(1, "float32")))
        is_safe.append(is_black | (window >= enough))
    return reduce(and_, is_safe).bits().equals((1 << size) - 1), factors


def convolve(
    frame: Frame, image: Array, corner: Index, kernel: Array, size: int, column: Index, count: Index
) -> Iterator[tuple[Index, Index, Value]]:
    """Loops over a tile's results for one vector of filters: their row and column in it, and their value."""
    code, lanes, (_, down, across, step) = frame.code, frame.lanes, image.strides
    parked = code.local_array("float32", size * size * lanes)
    for top in code.loop(0, size, 2):  # two rows have enough sums to keep the CPU busy
        sums = [code.variable(code.constant(0, "float32", lanes)) for _ in range(2 * size)]
        for tap in code.loop(0, 9):
            i, j = code.value(tap).divmod(3)
            pixel = image.pointer + corner + (top + i) * down + j * across
            for channel in code.loop(0, image.shape[-1]):
                row = kernel.row(tap * kernel.strides[1] + channel * kernel.strides[2])
                weights = row.load(column, lanes, count)
                for n, total in enumerate(sums):
                    x = pixel + channel * step + (n // size * down + n % size * across)
                    total.value = x.load(lanes, stride=0).times_plus(weights, total.value)
        for n, total in enumerate(sums):
            (parked + (top * size + n) * lanes).store(total.value)
    for n in code.loop(0, size * size):
        yield *code.value(n).divmod(size), (parked + n * lanes).load(lanes)
