"""Rearranging elements."""

from __future__ import annotations

from collections.abc import Sequence

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape, Symbolic
from fastinfer.graph.tensor import ShapeError, Tensor, constant, require


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x` under another shape, of which one dimension may be -1."""
    if list(shape).count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in shape):
        raise ShapeError(f"{list(shape)} is not a shape")
    total = dims.size(x.shape)
    if -1 in shape:
        known = dims.size(dim for dim in shape if dim != -1)
        shape = [(total // known if known != 0 else 0) if dim == -1 else dim for dim in shape]
    message = f"cannot reshape {list(x.shape)} to {list(shape)}"
    if x.rank and shape and x.shape[0] == shape[0] == dims.BATCH:
        x = require(x, dims.size(x.shape[1:]), "==", dims.size(shape[1:]), message)
    else:
        x = require(x, total, "==", dims.size(shape), message)
    return x if x.shape == tuple(shape) else Tensor(p.Reshape(), (x,), tuple(shape), x.dtype)


def with_last_size(x: Tensor, size: Dim, message: str) -> Tensor:
    """`x`, whose last axis must have this size. If that is a number, kernels then know it as one."""
    x = require(x, x.shape[-1], "==", size, message)
    return reshape(x, (*x.shape[:-1], size)) if isinstance(size, int) else x


def expand_dims(x: Tensor, axis: int) -> Tensor:
    axis = normal_axis(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Tensor, axis: int) -> Tensor:
    axis = normal_axis(axis, x.rank)
    return reshape(x, (*x.shape[:axis], *x.shape[axis + 1 :]))


def view(x: Tensor, start: Sequence[Dim], moves: Sequence[tuple[int | None, int, Dim]]) -> Tensor:
    """A `View` from (axis, step, count) for each of its axes. The caller keeps it inside `x`."""
    op = p.View(tuple(start), tuple(move[0] for move in moves), tuple(move[1] for move in moves))
    shape = tuple(move[2] for move in moves)
    unchanged = shape == x.shape and op == p.View((0,) * x.rank, tuple(range(x.rank)), (1,) * x.rank)
    return x if unchanged else Tensor(op, (x,), shape, x.dtype)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [normal_axis(axis, x.rank) for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise ShapeError(f"{order} is not a permutation of {x.rank} axes")
    return view(x, [0] * x.rank, [(axis, 1, x.shape[axis]) for axis in order])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normal_axis(destination, x.rank), order.pop(normal_axis(source, x.rank)))
    return transpose(x, order)


def slice_axis(x: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Tensor:
    """`x[start:stop:step]` along one axis, by Python's rules. A symbolic bound must keep its sign."""
    axis = normal_axis(axis, x.rank)
    if step == 0:
        raise ShapeError("a slice's step cannot be 0")
    length = x.shape[axis]
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def position(bound: Dim | None, default: Dim) -> Dim:
        nonlocal x
        if bound is None:
            return default
        if dims.surely_at_least(-bound, 1):
            return dims.maximum(length + bound, low)
        x = require(x, bound, ">=", 0, "a slice bound that depends on the input's size is negative")
        return dims.minimum(bound, high)

    first, last = position(start, low if step > 0 else high), position(stop, high if step > 0 else low)
    count = dims.maximum(dims.ceil_div(last - first if step > 0 else first - last, abs(step)), 0)
    moves = [(i, step, count) if i == axis else (i, 1, dim) for i, dim in enumerate(x.shape)]
    return view(x, [first if i == axis else 0 for i in range(x.rank)], moves)


def flip(x: Tensor, axis: int) -> Tensor:
    return slice_axis(x, axis, None, None, -1)


def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if len(shape) < x.rank:
        raise ShapeError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    moves: list[tuple[int | None, int, Dim]] = []
    for axis, dim in enumerate(shape, x.rank - len(shape)):
        x = require(x, dim, ">=", 0, "a size is negative")
        repeats = axis < 0 or (x.shape[axis] == 1 and dim != 1)
        if not repeats:
            x = require(x, x.shape[axis], "==", dim, f"cannot broadcast {list(x.shape)} to {list(shape)}")
        moves.append((None if repeats else axis, 1, dim))
    return view(x, [0] * x.rank, moves)


def full(shape: Sequence[Dim], value: float, dtype: str) -> Tensor:
    return broadcast_to(constant(value, dtype), shape)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, *others = parts
    if any((x.rank, x.dtype) != (first.rank, first.dtype) for x in others):
        raise ShapeError(f"cannot concatenate {list(parts)}")
    axis = normal_axis(axis, first.rank)
    shape: list[Dim] = []
    for i, sizes in enumerate(zip(*(x.shape for x in parts), strict=True)):
        shape.append(sum(sizes) if i == axis else min(sizes, key=lambda dim: isinstance(dim, Symbolic)))
        for dim in sizes if i != axis else ():
            first = require(first, dim, "==", shape[-1], f"the parts differ in the size of axis {i}")
    return Tensor(p.Concat(axis), (first, *others), tuple(shape), first.dtype) if others else first


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([expand_dims(x, axis) for x in parts], axis)


def pad(x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: float = 0) -> Tensor:
    """`x` with `value` around it. `widths` holds (before, after) for every axis."""
    if len(widths) != x.rank:
        raise ShapeError(f"cannot pad {x.rank} axes by {list(widths)}")
    for width in (width for pair in widths for width in pair):
        x = require(x, width, ">=", 0, "the padding is negative")
    shape: Shape = tuple(before + dim + after for dim, (before, after) in zip(x.shape, widths, strict=True))
    op = p.Pad(tuple(before for before, _ in widths), value)
    return x if shape == x.shape else Tensor(op, (x,), shape, x.dtype)


def mirror_pad(x: Tensor, axis: int, before: Dim, after: Dim, repeats_edge: bool = False) -> Tensor:
    """Pads one axis with its own reflection."""
    axis, edge = normal_axis(axis, x.rank), int(not repeats_edge)
    if before == 0 and after == 0:
        return x
    length = x.shape[axis]
    x = require(
        require(x, before, ">=", 0, "the padding is negative"), after, ">=", 0, "the padding is negative"
    )
    x = require(x, length, ">=", dims.maximum(before, after) + edge, "the padding is too wide to mirror")

    def backwards(first: Dim, count: Dim) -> Tensor:
        moves = [(i, -1, count) if i == axis else (i, 1, size) for i, size in enumerate(x.shape)]
        return view(x, [first if i == axis else 0 for i in range(x.rank)], moves)

    parts = (backwards(before - 1 + edge, before), x, backwards(length - 1 - edge, after))
    return concat([part for part in parts if part.shape[axis] != 0], axis)
