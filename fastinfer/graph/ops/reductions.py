"""Operations along whole axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.ops.layout import normal_axis, reshape, transpose
from fastinfer.graph.tensor import ShapeError, Tensor, cast, require


def reduce(kind: p.ReduceKind, x: Tensor, axes: Iterable[int], keepdims: bool = False) -> Tensor:
    """Reduces `axes`. Of booleans, "max" is any and "min" all. argmax and argmin take one axis."""
    if x.dtype == "bool":
        if kind in ("max", "min"):
            return cast(reduce(kind, cast(x, "uint8"), axes, keepdims), "bool")
        x = cast(x, "int32")
    reduced, kept = _split(x, axes)
    finds_position = kind in ("argmax", "argmin")
    if finds_position:
        if len(reduced) != 1:
            raise ShapeError(f"{kind} takes one axis")
        x = require(x, x.shape[reduced[0]], ">=", 1, f"{kind} of an empty axis")
    if not reduced:
        return x
    shape, dtype = tuple(x.shape[axis] for axis in kept), "int64" if finds_position else x.dtype
    result = Tensor(p.Reduce(kind, len(reduced)), (transpose(x, kept + reduced),), shape, dtype)
    return (
        reshape(result, [1 if i in reduced else dim for i, dim in enumerate(x.shape)]) if keepdims else result
    )


def mean(x: Tensor, axes: Iterable[int], keepdims: bool = False) -> Tensor:
    reduced, _ = _split(x, axes)
    return reduce("sum", x, reduced, keepdims) / dims.size(x.shape[axis] for axis in reduced)


def softmax(x: Tensor, axes: Iterable[int] = (-1,)) -> Tensor:
    return _along(_floats(x), axes, lambda rows: Tensor(p.Softmax(), (rows,), rows.shape, x.dtype))


def standardize(x: Tensor, axes: Iterable[int], epsilon: float, centred: bool = True) -> Tensor:
    op = p.Standardize(float(epsilon), centred)
    return _along(_floats(x), axes, lambda rows: Tensor(op, (rows,), rows.shape, x.dtype))


def cumsum(x: Tensor, axis: int) -> Tensor:
    x = cast(x, "int32") if x.dtype == "bool" else x
    return _along(x, [axis], lambda rows: Tensor(p.CumSum(), (rows,), rows.shape, x.dtype))


def argsort_descending(x: Tensor, axis: int = -1) -> Tensor:
    """The indices that sort an axis from the largest value down."""
    x = cast(x, "uint8") if x.dtype == "bool" else x
    return _along(x, [axis], lambda rows: Tensor(p.Argsort(), (rows,), rows.shape, "int64"))


def _floats(x: Tensor) -> Tensor:
    if not x.is_float:
        raise ShapeError(f"needs floats, not {x.dtype}")
    return x


def _split(x: Tensor, axes: Iterable[int]) -> tuple[list[int], list[int]]:
    chosen = sorted({normal_axis(axis, x.rank) for axis in axes})
    return chosen, [axis for axis in range(x.rank) if axis not in chosen]


def _along(x: Tensor, axes: Iterable[int], function: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a function of the last axis to `axes` jointly."""
    chosen, others = _split(x, axes)
    order = others + chosen
    moved = transpose(x, order)
    rows = reshape(moved, (*moved.shape[: len(others)], dims.size(moved.shape[len(others) :])))
    return transpose(reshape(function(rows), moved.shape), [order.index(axis) for axis in range(x.rank)])
