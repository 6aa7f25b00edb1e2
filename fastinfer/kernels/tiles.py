"""The plain products as a CPU runs them: a few rows and columns at a time, and not one element.

A tile's sums stay in registers. The last tile of a row moves back to fit, and past the last row that one is
computed again.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from fastinfer.graph import primitives as p
from fastinfer.kernels.bodies import Function, Index, Jit, Toolkit, bias_reader, pixel_finder
from fastinfer.kernels.numba_vectors import in_lanes, multiply_adder, stack_zeros
from fastinfer.schedule.program import Kernel

HEIGHT, _WIDEST = 4, 32


def tile_width(kernel: Kernel) -> int:
    """The columns of a tile, or 0 for a kernel that goes element by element."""
    core, columns = kernel.op.core, kernel.result.shape[-1:]
    if not isinstance(core, p.MatMul | p.Conv) or "float" not in kernel.operands[0].dtype:
        return 0
    if not isinstance(columns[0], int) or (isinstance(core, p.Conv) and core.groups not in (1, *columns)):
        return 0
    if isinstance(core, p.Conv) and core.groups > 1 and kernel.operands[1].shape[-2] != 1:
        return 0
    return min(1 << columns[0].bit_length() - 1, _WIDEST)


def tiled(op: p.Primitive | None, kit: Toolkit, width: int, are_dense: Sequence[bool]) -> Function:
    """A body whose index ends in the numbers of a tile's rows and columns."""
    epilogue, number, size = kit.epilogue, kit.number, HEIGHT * width
    bias = bias_reader(kit.jit, number, kit.arity == 3)
    is_depthwise = isinstance(op, p.Conv) and op.groups > 1
    multiply_add = multiply_adder(width, is_depthwise, is_depthwise and are_dense[0], are_dense[1])
    if isinstance(op, p.Conv):
        add_products = _conv(kit.jit, multiply_add, op.strides, op.dilations, is_depthwise)
    else:
        add_products = _matmul(kit.jit, multiply_add)

    def finish(index: Index, tile: Any) -> None:
        (sums, offset, arrays), column = tile, index[-1]
        epilogue(index, sums[offset + column] + bias(column, arrays), arrays)

    finish_row = in_lanes(kit.jit(finish))

    def body(index: Index, arrays: Any) -> None:
        rows, columns = arrays[-1].shape[-2:]
        top, left = index[-2] * HEIGHT, min(index[-1] * width, columns - width)
        sums = stack_zeros(size, number)
        add_products(sums, arrays[0], arrays[1], index[:-2], top, rows - 1, left)
        for i in range(min(HEIGHT, rows - top)):
            finish_row(index[:-2] + (top + i,), left, width, (sums, i * width - left, arrays))

    return body


@cache  # so that Numba compiles it once for all formulas
def _matmul(jit: Jit, multiply_add: Function) -> Function:
    def add_products(sums: Any, a: Any, b: Any, outer: Index, top: int, last: int, left: int) -> None:
        rows, matrix = a[outer], b[outer]
        for k in range(len(matrix)):
            for i in range(HEIGHT):
                multiply_add(sums, i, rows[min(top + i, last)], k, matrix[k], left)

    return jit(add_products)


@cache
def _conv(jit: Jit, multiply_add: Function, strides: Index, dilations: Index, is_depthwise: bool) -> Function:
    line_of, stride, dilation = pixel_finder(jit, strides[:-1], dilations[:-1]), strides[-1], dilations[-1]

    def add_products(sums: Any, x: Any, kernel: Any, outer: Index, top: int, last: int, left: int) -> None:
        for window_line in np.ndindex(kernel.shape[:-3]):
            line, taps = x[line_of(outer, window_line)], kernel[window_line]
            for tap in range(len(taps)):
                for k in range(1 if is_depthwise else taps.shape[1]):
                    for i in range(HEIGHT):
                        pixel = line[np.uintp(min(top + i, last) * stride + tap * dilation)]
                        multiply_add(sums, i, pixel, left if is_depthwise else k, taps[tap, k], left)

    return jit(add_products)
