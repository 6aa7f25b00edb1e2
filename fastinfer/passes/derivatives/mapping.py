"""Computes tensors for many values of some others at once, as JAX's `vmap` does.

The new axis comes second, so that the rows of a batch stay first. Only in a scalar's place is it the first.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from fastinfer.errors import UnsupportedError
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.graph import failure, label, toposort
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.derivatives.windows import conv_as_product

T = TypeVar("T")


def mapped(roots: Sequence[Tensor], given: Mapping[Tensor, Tensor], count: Dim) -> list[Tensor]:
    """Each root for the `count` values that `given` has for some of the tensors behind it."""
    mapper = _Mapper(dict(given), count)
    mapper.extend_to(roots)
    return [mapper.whole(x) for x in roots]


def _inserted(items: Sequence[T], item: T) -> tuple[T, ...]:
    return (*items[:1], item, *items[1:])


def _moved(axis: int) -> int:
    return axis + (axis > 0)


class _Mapper:
    def __init__(self, known: dict[Tensor, Tensor], count: Dim) -> None:
        self._known, self._count = known, count

    def extend_to(self, roots: Sequence[Tensor]) -> None:
        order = [x for x in toposort(roots, lambda x: x not in self._known) if x not in self._known]
        varying = set(self._known)
        for x in order:
            if not varying.isdisjoint(x.inputs):
                varying.add(x)
        # A carry may start out the same for all, and differ after a step.
        loops = {x.op.loop for x in order if x in varying and isinstance(x.op, p.Scan)}
        for x in order:
            if any(y in self._known for y in x.inputs) or (isinstance(x.op, p.Carry) and x.loop in loops):
                self._known[x] = self._apply(x)
                label([self._known[x]], x.layers)

    def whole(self, x: Tensor) -> Tensor:
        """With the new axis, even if `x` is the same all along it."""
        return self._known[x] if x in self._known else self._repeated(x, self._count)

    def _repeated(self, x: Tensor, count: Dim) -> Tensor:
        moves: list[tuple[int | None, int, Dim]] = [(i, 1, size) for i, size in enumerate(x.shape)]
        return view(x, [0] * x.rank, _inserted(moves, (None, 1, count)))

    def _aligned(self, x: Tensor, rank: int) -> Tensor:
        """`x` as an operand that broadcasts to a result which had `rank` axes."""
        if x in self._known:
            return self._reshaped(self._known[x], (1,) * (rank - x.rank) + x.shape)
        return self._repeated(x, 1) if x.rank == rank > 0 else x

    def _reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        """`x`, which has the new axis, with `shape` for its others."""
        if (x.shape[0] if x.rank > 1 else 1) == (shape[0] if shape else 1):
            return ops.reshape(x, _inserted(shape, self._count))
        last = ops.reshape(ops.move_axis(x, min(x.rank - 1, 1), -1), (*shape, self._count))
        return ops.move_axis(last, -1, min(len(shape), 1))

    def _apply(self, y: Tensor) -> Tensor:
        op, shape = y.op, _inserted(y.shape, self._count)
        if not dims.symbols_in(*y.shape, *op.sizes()).isdisjoint([str(y.loop.step)] if y.loop else []):
            raise _refusal(y)

        def like(op: p.Primitive, *operands: Tensor) -> Tensor:
            return Tensor(op, operands or tuple(map(self.whole, y.inputs)), shape, y.dtype)

        match op:
            case p.Pooled():
                return self._as_more_rows(y, *y.inputs)
            case p.Elementwise() | p.Annotation():
                first, *others = (self._aligned(x, y.rank) for x in y.inputs)
                return like(op, self.whole(y.inputs[0]) if isinstance(op, p.Annotation) else first, *others)
            case p.Require() | p.Carry():
                return like(op)
            case p.Check():  # the tensor that it stands for has been tested
                return self.whole(y.inputs[0])
            case p.Reshape():
                return self._reshaped(self.whole(y.inputs[0]), y.shape)
            case p.View(start, axes, steps):
                axes = _inserted(
                    [None if axis is None else _moved(axis) for axis in axes], min(len(start), 1)
                )
                return like(p.View(_inserted(start, 0), axes, _inserted(steps, 1)))
            case p.Concat(axis):
                return like(p.Concat(_moved(axis)))
            case p.Pad(before, value):
                return like(p.Pad(_inserted(before, 0), value))
            case p.Gather(axis):
                table, indices = y.inputs
                return like(
                    p.Gather(_moved(axis)), self._aligned(table, y.rank), self._aligned(indices, y.rank)
                )
            case p.SearchSorted() if y.inputs[1] not in self._known:
                return like(op, self.whole(y.inputs[0]), y.inputs[1])
            case p.Reduce(kind, count):
                return ops.reduce(kind, self.whole(y.inputs[0]), map(_moved, range(y.rank, y.rank + count)))
            case p.RowWise() if y.rank == 1:
                rows = ops.move_axis(self.whole(y.inputs[0]), 1, 0)
                return ops.move_axis(Tensor(op, (rows,), rows.shape, y.dtype), 0, 1)
            case p.RowWise():
                return like(op)
            case p.MatMul():
                return self._product(y, *y.inputs)
            case p.Conv() if y.inputs[1] in self._known:
                self.extend_to([product := conv_as_product(op, *y.inputs)])
                return self._known[product]
            case p.Conv():
                return self._as_more_rows(y, y.inputs[0])
            case p.Current():
                return like(op, ops.move_axis(self.whole(y.inputs[0]), 1, 2))
            case p.Scan():
                return y.with_inputs(map(self.whole, y.inputs))
            case p.History():
                steps_first = (*y.shape[:2], self._count, *y.shape[2:])
                return ops.move_axis(replace(like(op), shape=steps_first), 2, 1)
            case p.Final():
                return like(op)
        raise _refusal(y)

    def _as_more_rows(self, y: Tensor, *images: Tensor) -> Tensor:
        rows = y.shape[0] * self._count
        operands = (ops.reshape(self.whole(x), (rows, *x.shape[1:])) if x in images else x for x in y.inputs)
        result = Tensor(y.op, tuple(operands), (rows, *y.shape[1:]), y.dtype)
        return ops.reshape(result, _inserted(y.shape, self._count))

    def _product(self, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if b.rank == 2 and b not in self._known:
            return ops.matmul(self._known[a], b)
        rank = max(y.rank, 3)  # so that the new axis is no axis of a matrix
        return self._reshaped(ops.matmul(self._aligned(a, rank), self._aligned(b, rank)), y.shape)


def _refusal(y: Tensor) -> UnsupportedError:
    name = type(y.op).__name__
    return UnsupportedError(failure(y.layers, f"fastinfer has no derivative for {name} in this place"))
