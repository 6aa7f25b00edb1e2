"""Diagonals, and the linear algebra of small matrices."""

from __future__ import annotations

import math
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.indexing import diagonal_numbers, lower_triangle, upper_triangle
from fastinfer.layers.operations.operands import promoted, tensor
from fastinfer.layers.operations.reductions import REDUCTIONS
from fastinfer.layers.operations.sizes import as_integers, as_sizes
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall, axis_list

LARGEST_MATRIX = 16  # elimination is written out row by row, and each row costs a few kernels


def _one_offset(call: LayerCall, k: Any) -> int:
    offsets = set(axis_list(as_integers(call, k)))
    if len(offsets) != 1:
        raise call.unsupported("a band of several diagonals is not implemented")
    return int(offsets.pop())


@operation("diagonal")
def diagonal(call: LayerCall, x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    pair = [ops.normal_axis(axis, x.rank) for axis in (axis1, axis2)]
    return ops.diagonal(ops.transpose(x, [axis for axis in range(x.rank) if axis not in pair] + pair), offset)


@operation("tf.linalg.diag_part matrix_diag_part matrix_diag_part_v2 matrix_diag_part_v3")
def diagonal_part(call: LayerCall, x: Tensor, k: Any = 0, padding_value: Any = 0, align: str = "") -> Tensor:
    """The last two settings matter only for a band."""
    return ops.diagonal(x, _one_offset(call, k))


@operation("trace")
def trace(call: LayerCall, x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return ops.squeeze(REDUCTIONS["sum"](call, diagonal(call, x, offset, axis1, axis2), [-1]), -1)


@operation("tf.linalg.trace")
def trace_of_last_axes(call: LayerCall, x: Tensor) -> Tensor:
    return trace(call, x, 0, -2, -1)


@operation("set_diag matrix_set_diag matrix_set_diag_v2 matrix_set_diag_v3")
def set_diagonal(call: LayerCall, x: Any, diagonal: Any, k: Any = 0, align: str = "") -> Tensor:
    (x, values), offset = promoted(call, x, diagonal), _one_offset(call, k)
    by_row = ops.gather(values, ops.arange(x.shape[-2], min(offset, 0)), -1)
    return ops.where(ops.equal(diagonal_numbers(x), offset), ops.expand_dims(by_row, -1), x)


@operation("tf.linalg.diag matrix_diag matrix_diag_v2 matrix_diag_v3")
def diagonal_matrices(
    call: LayerCall,
    x: Tensor,
    k: Any = 0,
    num_rows: Any = -1,
    num_cols: Any = -1,
    padding_value: Any = 0,
    align: str = "",
) -> Tensor:
    offset, given = _one_offset(call, k), as_sizes(call, [num_rows, num_cols])
    least: list[Dim] = [x.shape[-1] + max(-offset, 0), x.shape[-1] + max(offset, 0)]
    sizes = [dims.maximum(*least)] * 2 if given == [-1, -1] else least
    sizes = [size if wanted == -1 else wanted for size, wanted in zip(sizes, given, strict=True)]
    return set_diagonal(
        call, ops.broadcast_to(tensor(padding_value, x.dtype), (*x.shape[:-1], *sizes)), x, offset
    )


@operation("diag")
def diag(call: LayerCall, x: Tensor, k: int = 0) -> Tensor:
    return diagonal_matrices(call, x, k) if x.rank == 1 else diagonal(call, x, k)


@operation("diagflat")
def diag_flat(call: LayerCall, x: Tensor, k: int = 0) -> Tensor:
    return diagonal_matrices(call, ops.reshape(x, [-1]), k)


@operation("tensor_diag raw_ops.Diag")
def tensor_diagonal(call: LayerCall, x: Tensor) -> Tensor:
    return ops.reshape(diag_flat(call, x), x.shape * 2)


@operation("tensor_diag_part raw_ops.DiagPart")
def tensor_diagonal_part(call: LayerCall, x: Tensor) -> Tensor:
    half = x.shape[: x.rank // 2]
    return ops.reshape(ops.diagonal(ops.reshape(x, [dims.size(half)] * 2)), half)


def _order(call: LayerCall, a: Tensor) -> int:
    size = a.shape[-1]
    if (
        not a.is_float
        or a.rank < 2
        or a.shape[-2] != size
        or not isinstance(size, int)
        or size > LARGEST_MATRIX
    ):
        raise call.unsupported(
            f"it takes square matrices of floats, of a fixed size up to {LARGEST_MATRIX}: not {a}"
        )
    return size


def _identity(size: Dim, dtype: str) -> Tensor:
    return ops.cast(ops.equal(ops.expand_dims(ops.arange(size), 1), ops.arange(size)), dtype)


def _eliminate(call: LayerCall, a: Tensor, b: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Gauss and Jordan's elimination with row exchanges, in float64.

    It gives the solution for `b`, and the pivots, whose product is the determinant.
    """
    size, pivots = _order(call, a), []
    rows, numbers = ops.cast(a, "float64"), ops.expand_dims(ops.arange(size), 1)
    if b is not None:
        batch = (ops.index(a, [..., 0, 0]) + ops.index(b, [..., 0, 0])).shape
        rows = ops.concat(
            [ops.broadcast_to(ops.cast(x, "float64"), (*batch, size, x.shape[-1])) for x in (a, b)], -1
        )
    for k in range(size):  # each step is done with the first column, and drops it
        candidates = ops.where(numbers >= k, abs(ops.slice_axis(rows, -1, 0, 1)), -1)
        best = ops.reduce("argmax", candidates, [-2], keepdims=True)
        exchange = ops.where(ops.equal(numbers, k), best, ops.where(ops.equal(numbers, best), k, numbers))
        rows = ops.take_along(rows, exchange, -2)
        column, rest = ops.slice_axis(rows, -1, 0, 1), ops.slice_axis(rows, -1, 1, None)
        pivot = ops.slice_axis(column, -2, k, k + 1)
        pivots.append(ops.squeeze(ops.where(ops.equal(best, k), pivot, -pivot), -1))
        scaled = ops.where(ops.equal(pivot, 0), 0, ops.slice_axis(rest, -2, k, k + 1) / pivot)
        rows = ops.where(ops.equal(numbers, k), scaled, rest - column * scaled)
    return rows, ops.concat(pivots, -1)


@operation("det matrix_determinant")
def determinant(call: LayerCall, a: Tensor) -> Tensor:
    return ops.cast(ops.reduce("prod", _eliminate(call, a)[1], [-1]), a.dtype)


@operation("slogdet log_matrix_determinant")
def signed_log_determinant(call: LayerCall, a: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _eliminate(call, a)[1]
    sign = ops.reduce("prod", ops.where(ops.equal(pivots, 0), 0, pivots / abs(pivots)), [-1])
    return ops.cast(sign, a.dtype), ops.cast(ops.reduce("sum", ops.log(abs(pivots)), [-1]), a.dtype)


@operation("solve matrix_solve", rhs="b")
def solve(call: LayerCall, a: Any, b: Any, adjoint: bool = False) -> Tensor:
    a, b = promoted(call, a, b)
    if call.writer.has_keras_ops and b.rank == a.rank - 1:
        return ops.squeeze(solve(call, a, ops.expand_dims(b, -1)), -1)
    return _solved(call, ops.move_axis(a, -1, -2) if adjoint else a, b)


def _solved(call: LayerCall, a: Tensor, b: Tensor) -> Tensor:
    solution, pivots = _eliminate(call, a, b)
    return ops.check(ops.cast(solution, a.dtype), ops.equal(pivots, 0), "a matrix is not invertible")


@operation("inv matrix_inverse")
def inverse(call: LayerCall, a: Tensor, adjoint: bool = False) -> Tensor:
    return _solved(call, ops.move_axis(a, -1, -2) if adjoint else a, _identity(_order(call, a), a.dtype))


@operation("solve_triangular")
def solve_triangular(call: LayerCall, a: Tensor, b: Any, lower: bool = False) -> Tensor:
    return solve(call, (lower_triangle if lower else upper_triangle)(call, a), b)


@operation("triangular_solve matrix_triangular_solve")
def triangular_solve(call: LayerCall, a: Any, rhs: Any, lower: bool = True, adjoint: bool = False) -> Tensor:
    a, b = promoted(call, a, rhs)
    return solve(call, (lower_triangle if lower else upper_triangle)(call, a), b, adjoint)


def _lower_factor(call: LayerCall, a: Tensor) -> Tensor:
    """Cholesky's, column by column. A matrix that is not positive definite gives NaN, as in TensorFlow."""
    size, rest, columns = _order(call, a), ops.cast(a, "float64"), []
    for k in range(size):
        column = ops.slice_axis(rest, -1, k, k + 1)
        columns.append(column / ops.sqrt(ops.slice_axis(column, -2, k, k + 1)))
        rest = rest - columns[-1] * ops.move_axis(columns[-1], -1, -2)
    factor = ops.concat(columns, -1)
    is_definite = ops.slice_axis(columns[-1], -2, size - 1, size) > 0
    return ops.cast(lower_triangle(call, ops.where(is_definite, factor, math.nan)), a.dtype)


@operation("cholesky")
def cholesky(call: LayerCall, a: Tensor, upper: bool = False) -> Tensor:
    factor = _lower_factor(call, a)
    if call.writer.has_keras_ops:
        factor = ops.check(factor, ops.not_equal(factor, factor), "a matrix is not positive definite")
    return ops.move_axis(factor, -1, -2) if upper else factor


@operation("cholesky_inverse")
def cholesky_inverse(call: LayerCall, factor: Tensor, upper: bool = False) -> Tensor:
    root = inverse(call, lower_triangle(call, ops.move_axis(factor, -1, -2) if upper else factor))
    return ops.matmul(ops.move_axis(root, -1, -2), root)


@operation("cholesky_solve")
def cholesky_solve(call: LayerCall, factor: Any, rhs: Any) -> Tensor:
    return triangular_solve(call, factor, triangular_solve(call, factor, rhs), adjoint=True)


@operation("logdet")
def log_determinant(call: LayerCall, a: Tensor) -> Tensor:
    return signed_log_determinant(call, a)[1]


@operation("matrix_power")
def matrix_power(call: LayerCall, a: Tensor, n: int) -> Tensor:
    if n == 0:
        return ops.broadcast_to(_identity(a.shape[-1], a.dtype), a.shape)
    base = y = a if n > 0 else inverse(call, a)
    for bit in f"{abs(n):b}"[1:]:
        y = ops.matmul(y, y)
        y = ops.matmul(y, base) if bit == "1" else y
    return y
