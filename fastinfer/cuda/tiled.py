"""Matmul and convolution by tiles. A convolution is a matmul whose left rows are read as windows.

    for each `tile_depth` of the depth:
        the block copies a strip of each operand to shared memory
        each thread adds their product to its square of registers
    each thread finishes its square with the fused formula

A thread's rows and columns lie `side` apart, so that neighbouring threads touch neighbouring memory.
"""

from __future__ import annotations

import math
from typing import Any

from fastinfer.cuda.driver import cuda
from fastinfer.cuda.tuning import Tuning
from fastinfer.graph import primitives as p
from fastinfer.kernels.bodies import Function, Index, Toolkit, bias_reader, pixel_finder, unraveller


def product(op: p.MatMul | p.Conv, kit: Toolkit, rank: int, thread_tile: int, tuning: Tuning) -> Function:
    """One block's function `work(arrays, rows, depth)`. `rows` of the result share one right matrix."""
    epilogue, number, bias = kit.epilogue, kit.number, bias_reader(kit.jit, kit.number, kit.arity == 3)
    read_left, read_right = _windows(op, kit) if isinstance(op, p.Conv) else _matrices(kit)
    unravel, zero = unraveller(kit.jit, rank - 1), kit.number(0)
    threads, side, strip = tuning.threads, math.isqrt(tuning.threads), tuning.tile_depth
    tile = side * thread_tile
    loads = tile * strip // threads
    left_shape = (strip, tile + 1)  # the odd length spreads a column over the memory banks

    def work(arrays: Any, rows: int, depth: int) -> None:
        left = cuda.shared.array(left_shape, number)
        right = cuda.shared.array((strip, tile), number)
        sums = cuda.local.array((thread_tile, thread_tile), number)
        leading, columns = arrays[-1].shape[:-1], arrays[-1].shape[-1]
        across, down = (columns + tile - 1) // tile, (rows + tile - 1) // tile
        first_column, first_row = cuda.blockIdx.x % across * tile, cuda.blockIdx.x // across % down * tile
        rows_before = cuda.blockIdx.x // (across * down) * rows
        matrix, thread = unravel(rows_before, leading), cuda.threadIdx.x
        y, x = thread // side, thread % side

        for i in range(thread_tile):
            for j in range(thread_tile):
                sums[i, j] = zero
        for start in range(0, depth, strip):
            for load in range(loads):
                slot = load * threads + thread
                row, k = first_row + slot // strip, start + slot % strip
                value = zero
                if row < rows and k < depth:
                    value = read_left(arrays, unravel(rows_before + row, leading), k)
                left[slot % strip, slot // strip] = value
                k, column = start + slot // tile, first_column + slot % tile
                value = zero
                if k < depth and column < columns:
                    value = read_right(arrays, matrix, k, column)
                right[slot // tile, slot % tile] = value
            cuda.syncthreads()
            for k in range(strip):
                for i in range(thread_tile):
                    for j in range(thread_tile):
                        sums[i, j] += left[k, y + i * side] * right[k, x + j * side]
            cuda.syncthreads()

        # The top row of the square goes through shared memory, and the others move up. Indexed by
        # constants only, `sums` stays in registers even where the formula is too long to unroll.
        for i in range(thread_tile):
            for j in range(thread_tile):
                right[y, x + j * side] = sums[0, j]
                for below in range(1, thread_tile):
                    sums[below - 1, j] = sums[below, j]
            row = first_row + y + i * side
            stop = min(first_column + tile, columns) if row < rows else 0
            for column in range(first_column + x, stop, side):
                total = right[y, column - first_column] + bias(column, arrays)
                epilogue(unravel(rows_before + row, leading) + (column,), total, arrays)

    assert side <= strip and tile * strip % threads == 0
    return kit.jit(work)


def _matrices(kit: Toolkit) -> tuple[Function, Function]:
    def read_left(arrays: Any, row: Index, k: int) -> Any:
        return arrays[0][row + (k,)]

    def read_right(arrays: Any, row: Index, k: int, column: int) -> Any:
        return arrays[1][row[:-1] + (k, column)]

    return kit.jit(read_left), kit.jit(read_right)


def _windows(op: p.Conv, kit: Toolkit) -> tuple[Function, Function]:
    """A convolution's readers. Its depth counts through the taps, and in each through the channels."""
    unravel, pixel_of = (
        unraveller(kit.jit, len(op.strides) + 1),
        pixel_finder(kit.jit, op.strides, op.dilations),
    )

    def read_left(arrays: Any, position: Index, k: int) -> Any:
        tap = unravel(k, arrays[1].shape[:-1])
        return arrays[0][pixel_of(position, tap[:-1]) + tap[-1:]]

    def read_right(arrays: Any, position: Index, k: int, column: int) -> Any:
        return arrays[1][unravel(k, arrays[1].shape[:-1]) + (column,)]

    return kit.jit(read_left), kit.jit(read_right)
