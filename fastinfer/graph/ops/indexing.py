"""Picking elements by position."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.graph.ops.layout import expand_dims, normal_axis, reshape, slice_axis, view
from fastinfer.graph.ops.reductions import reduce
from fastinfer.graph.tensor import ShapeError, Tensor, broadcast_shape, cast, require


def arange(count: Dim, start: Dim = 0) -> Tensor:
    return Tensor(p.Arange(start), (), (dims.maximum(count, 0),), "int64")


def index(x: Tensor, key: Sequence[Dim | slice | EllipsisType | None]) -> Tensor:
    """NumPy's basic indexing, `x[*key]`."""
    skipped = x.rank - sum(item is not None and item is not ... for item in key)
    if skipped < 0 or list(key).count(...) > 1:
        raise ShapeError(f"cannot index a tensor of rank {x.rank} with {list(key)}")
    axis = 0
    for item in key:
        if isinstance(item, EllipsisType):
            axis += skipped
        elif item is None:
            x, axis = expand_dims(x, axis), axis + 1
        elif isinstance(item, slice):
            x = slice_axis(x, axis, item.start, item.stop, 1 if item.step is None else item.step)
            axis += 1
        else:
            x = _pick(x, axis, item)
    return x


def _pick(x: Tensor, axis: int, position: Dim) -> Tensor:
    message = f"index {position} is out of range for axis {axis}"
    if dims.surely_at_least(-position, 1):
        position = x.shape[axis] + position
    x = require(require(x, position, ">=", 0, message), x.shape[axis], ">=", position + 1, message)
    start = [position if i == axis else 0 for i in range(x.rank)]
    return view(x, start, [(i, 1, dim) for i, dim in enumerate(x.shape) if i != axis])


def take_along(table: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`np.take_along_axis`. Indices out of range are clamped: use `check` to refuse them."""
    if table.rank != indices.rank or indices.is_float or indices.dtype == "bool":
        raise ShapeError(f"cannot index {table} with {indices}")
    axis = normal_axis(axis, table.rank)
    table = require(table, table.shape[axis], ">=", 1, "the table is empty")
    beside = (*table.shape[:axis], 1, *table.shape[axis + 1 :])
    shape, operands = broadcast_shape([indices, table], [indices.shape, beside])
    return Tensor(p.Gather(axis), (operands[1], operands[0]), shape, table.dtype)


def gather(table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """`np.take`, clamped like `take_along`."""
    axis = normal_axis(axis, table.rank)
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    spread = indices.shape or (1,)
    table = reshape(table, (*before, *[1] * (len(spread) - 1), table.shape[axis], *after))
    picks = reshape(indices, (*[1] * len(before), *spread, *[1] * len(after)))
    return reshape(take_along(table, picks, axis + len(spread) - 1), (*before, *indices.shape, *after))


def diagonal(x: Tensor, offset: int = 0) -> Tensor:
    """The diagonal of the last two axes that lies `offset` above the main one."""
    *batch, rows, columns = x.shape
    count = dims.minimum(rows + min(offset, 0), columns - max(offset, 0))
    positions = arange(count) * (columns + 1) + (offset if offset >= 0 else -offset * columns)
    return gather(reshape(x, (*batch, rows * columns)), positions, -1)


def search(table: Tensor, x: Tensor) -> Tensor:
    """`np.searchsorted(table, x, side="right")`"""
    if table.rank != 1 or table.dtype != x.dtype:
        raise ShapeError(f"cannot search {table} for {x}")
    return Tensor(p.SearchSorted(), (x, table), x.shape, "int64")


def check(x: Tensor, wrong: Tensor, message: str) -> Tensor:
    """`x`, but the call raises an `InputError` if `wrong` is true anywhere."""
    flags = cast(wrong, "uint8")
    flags = reduce("max", flags, range(1, wrong.rank)) if wrong.rank else reshape(flags, (1,))
    return Tensor(p.Check(message), (x, cast(flags, "bool")), x.shape, x.dtype)
