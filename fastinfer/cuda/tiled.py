"""Matmul and convolution by tiles. A convolution is a matmul whose left rows are read as windows.

    for each `tile_depth` of the block's part of the depth:
        the block copies a strip of each operand to shared memory
        each thread adds their product to its square of registers
    each thread finishes its square with the fused formula

A thread's rows and columns lie `side` apart, so that neighbouring threads touch neighbouring memory. An
operand is a tuple: its memory, an offset, the sizes and strides of its outer axes, and those of its depth.

The helpers read the sizes of tiles from their arrays, so that Numba compiles each once for all tiles. NVVM
then inlines them, and finds those sizes constant.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from fastinfer.cuda.dialect import cuda, device_function
from fastinfer.cuda.tuning import Tuning
from fastinfer.kernels.bodies import Function, unraveller

Span = tuple[int, int]  # a start and a stop


def product(epilogue: Function, number: Any, rank: int, thread_tile: int, tuning: Tuning) -> Function:
    """One block's function. `_spans` names its `sizes`."""
    threads, side, strip = tuning.threads, math.isqrt(tuning.threads), tuning.tile_depth
    tile, finish = side * thread_tile, _finisher(epilogue, rank)
    loads, padded = tile * strip // threads, tile + 1  # the odd length spreads a column over the memory banks

    def work(left: Any, right: Any, arrays: Any, sizes: tuple[int, ...]) -> None:
        strips = (
            cuda.shared.array((strip, padded), number),
            cuda.shared.array((strip, tile), number),
        )
        sums = cuda.local.array((thread_tile, thread_tile), number)
        spans = _spans(sizes, np.int64(tile))  # Numba would compile it anew for each bare constant
        _multiply(sums, strips, cuda.local.array(loads, np.int64), left, right, spans, side)
        finish(sums, cuda.shared.array((thread_tile, threads), number), spans, side, arrays)

    assert threads % strip == threads % tile == tile * strip % threads == 0
    return device_function(work)


@device_function
def _spans(sizes: tuple[int, ...], tile: int) -> tuple[Span, ...]:
    """This block's share of the left's rows, the right's columns, the depth, and the result's two axes.

    Blocks count through the parts of the depth, the matrices, and the tiles of each.
    """
    matrices, rows, columns, depth, part_depth = sizes
    outer, across = _divided(cuda.blockIdx.x, (columns + tile - 1) // tile)
    outer, down = _divided(outer, (rows + tile - 1) // tile)
    (part, matrix), zero = _divided(outer, matrices), np.int64(0)
    return (
        _span(matrix * rows, down, tile, rows),
        _span(matrix * columns, across, tile, columns),
        _span(zero, part, part_depth, depth),
        _span(outer * rows, down, tile, rows),
        _span(zero, across, tile, columns),
    )


@device_function
def _span(origin: int, number: int, length: int, end: int) -> Span:
    return origin + number * length, origin + min(number * length + length, end)


@device_function
def _multiply(sums: Any, strips: Any, row_starts: Any, left: Any, right: Any, spans: Any, side: int) -> None:
    """Past the edge of a matrix, a thread loads the last row or column again."""
    (strip, tile), (start, stop) = strips[1].shape, spans[2]
    _find_rows(row_starts, left, spans[0], strip, tile)
    column = min(spans[1][0] + _divided(cuda.threadIdx.x, tile)[1], spans[1][1] - 1)
    column_start = right[1] + _offset(column, right[2], right[3])
    _clear(sums)
    while start < stop:
        _load_rows(strips[0], left, row_starts, (start, stop), tile)
        _load_column(strips[1], right, column_start, (start, stop), len(row_starts))
        cuda.syncthreads()
        _add_product(sums, strips[0], strips[1], side)
        cuda.syncthreads()
        start += strip


@device_function
def _find_rows(row_starts: Any, left: Any, rows: Span, strip: int, tile: int) -> None:
    first, step = rows[0] + _divided(cuda.threadIdx.x, strip)[0], tile // len(row_starts)
    for i in range(len(row_starts)):
        row_starts[i] = left[1] + _offset(min(first + i * step, rows[1] - 1), left[2], left[3])


@device_function
def _load_rows(strip: Any, left: Any, row_starts: Any, depths: Span, tile: int) -> None:
    (row, k), step = _divided(cuda.threadIdx.x, len(strip)), tile // len(row_starts)
    along, is_inside = _offset(depths[0] + k, left[4], left[5]), depths[0] + k < depths[1]
    for i in range(len(row_starts)):
        strip[k, row + i * step] = _element(left[0], row_starts[i] + along, is_inside)


@device_function
def _load_column(strip: Any, right: Any, column_start: int, depths: Span, loads: int) -> None:
    (first, column), step = _divided(cuda.threadIdx.x, strip.shape[1]), len(strip) // loads
    for i in range(loads):
        k = depths[0] + first + i * step
        place = column_start + _offset(k, right[4], right[5])
        strip[first + i * step, column] = _element(right[0], place, k < depths[1])


@device_function
def _element(memory: Any, place: int, is_inside: bool) -> Any:
    return memory[place] if is_inside else np.float32(0)


@device_function
def _clear(sums: Any) -> None:
    for i in range(len(sums)):
        for j in range(len(sums)):
            sums[i, j] = np.float32(0)


@device_function
def _add_product(sums: Any, left: Any, right: Any, side: int) -> None:
    y, x = _divided(cuda.threadIdx.x, side)
    for k in range(len(left)):
        for i in range(len(sums)):
            for j in range(len(sums)):
                sums[i, j] += left[k, y + i * side] * right[k, x + j * side]


@lru_cache(maxsize=1024)
def _finisher(epilogue: Function, rank: int) -> Function:
    unravel = unraveller(device_function, rank - 1)

    def finish(sums: Any, handed: Any, spans: Any, side: int, arrays: Any) -> None:
        y, x = _divided(cuda.threadIdx.x, side)
        row = spans[3][0] + y
        while row < spans[3][1]:
            _hand_over(sums, handed)
            index, column, taken = unravel(row, arrays[-1].shape[:-1]), spans[4][0] + x, 0
            while column < spans[4][1]:
                epilogue(index + (column,), handed[taken, cuda.threadIdx.x], arrays)
                column, taken = column + side, taken + 1
            row += side

    return device_function(finish)


@device_function
def _hand_over(sums: Any, handed: Any) -> None:
    """Puts the top row of the square in shared memory, and moves the others up.

    Indexed by constants only, `sums` stays in registers even where the formula is too long to unroll.
    """
    for j in range(len(sums)):
        handed[j, cuda.threadIdx.x] = sums[0, j]
        for below in range(1, len(sums)):
            sums[below - 1, j] = sums[below, j]


@device_function
def _divided(dividend: int, divisor: int) -> tuple[Any, Any]:
    """The quotient and the remainder. Unsigned division is the quicker."""
    quotient = np.int64(np.uint64(dividend) // np.uint64(divisor))
    return quotient, dividend - quotient * divisor


@device_function
def _offset(number: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """Where element `number` of these axes lies."""
    rest, total = np.int64(number), 0
    for inner in range(1, len(shape)):
        rest, position = _divided(rest, shape[len(shape) - inner])
        total += position * strides[len(shape) - inner]
    return total + rest * strides[0]
