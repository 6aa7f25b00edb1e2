"""The plain products as a CPU runs them: a few rows and columns at a time, and not one element.

A tile's sums stay in registers. The last tile of a row moves back to fit, and past the last row that one is
computed again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastinfer.graph import primitives as p
from fastinfer.kernels.bodies import Function, Index, Toolkit, bias_reader, pixel_finder, unraveller
from fastinfer.kernels.numba_vectors import multiply_adder, stack_array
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
    multiply_add = multiply_adder(width, is_depthwise, are_dense[0], are_dense[1])
    add_products = kit.jit(_conv(op, kit, multiply_add) if isinstance(op, p.Conv) else _matmul(multiply_add))

    def body(index: Index, arrays: Any) -> None:
        rows, columns = arrays[-1].shape[-2:]
        top, left = index[-2] * HEIGHT, min(index[-1] * width, columns - width)
        sums = stack_array(size, number)
        for i in range(HEIGHT):
            for j in range(width):
                sums[i * width + j] = bias(left + j, arrays)
        add_products(sums, arrays[0], arrays[1], index[:-2], top, rows - 1, left)
        for i in range(min(HEIGHT, rows - top)):
            for j in range(width):
                epilogue(index[:-2] + (top + i, left + j), sums[i * width + j], arrays)

    return body


def _matmul(multiply_add: Function) -> Function:
    def add_products(sums: Any, a: Any, b: Any, outer: Index, top: int, last: int, left: int) -> None:
        rows, matrix = a[outer], b[outer]
        for k in range(len(matrix)):
            for i in range(HEIGHT):
                multiply_add(sums, i, rows[min(top + i, last)], k, matrix[k], left)

    return add_products


def _conv(op: p.Conv, kit: Toolkit, multiply_add: Function) -> Function:
    unravel, pixel_of = unraveller(kit.jit, len(op.strides)), pixel_finder(kit.jit, op.strides, op.dilations)
    is_depthwise = op.groups > 1

    def add_products(sums: Any, x: Any, kernel: Any, outer: Index, top: int, last: int, left: int) -> None:
        channels, filters = kernel.shape[-2:]
        for number in range(kernel.size // (channels * filters)):
            tap = unravel(number, kernel.shape[:-2])
            matrix = kernel[tap]
            for k in range(channels):
                for i in range(HEIGHT):
                    pixel = x[pixel_of(outer + (min(top + i, last),), tap)]
                    multiply_add(sums, i, pixel, left if is_depthwise else k, matrix[k], left)

    return add_products
