"""The body of a scan while it is being lowered: its counter, its carries and the sequences that it reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.indexing import in_range
from fastinfer.layers.operations.sizes import whole_size
from fastinfer.layers.tensorflow.values import rebuilt

if TYPE_CHECKING:
    from fastinfer.layers.tensorflow.scope import Scope

_ROUND = dims.symbol("round")  # counts from 1, as every symbol must
ANY_STEP = _ROUND - 1  # the number of a step as a size, to find out how other sizes depend on it


def progression(size: Dim | None) -> tuple[Dim, int] | None:
    """(start, stride), if `size` is start + stride * ANY_STEP."""
    if size is None:
        return None
    start = dims.substitute(size, _ROUND, 1)
    stride = dims.substitute(size, _ROUND, 2) - start
    return (start, stride) if isinstance(stride, int) and size == start + stride * ANY_STEP else None


@dataclass
class Steps:
    """Its loop is a draft: `scans.close` makes the real one, once all that the body uses is known."""

    loop: p.Loop
    carries: list[Tensor] = field(default_factory=list)

    @staticmethod
    def of(count: Dim) -> Steps:
        return Steps(p.Loop(_ROUND, count))

    @cached_property
    def number(self) -> Tensor:
        """0, 1, ... as a scalar of int64."""
        return ops.reshape(self.current(ops.expand_dims(ops.arange(self.loop.count), 0)), ())

    def current(self, sequence: Tensor) -> Tensor:
        batch, _, *rest = sequence.shape
        return Tensor(p.Current(self.loop), (sequence,), (batch, *rest), sequence.dtype)

    def carry(self, initial: Tensor) -> Tensor:
        """A value that the previous step hands on. It is added to `carries`, with an axis for the batch."""
        first = with_batch_axis(initial)
        self.carries.append(Tensor(p.Carry(self.loop, len(self.carries)), (first,), first.shape, first.dtype))
        return ops.reshape(self.carries[-1], initial.shape)

    def computes(self, x: Tensor) -> bool:
        """Whether `x` is made anew in each step, and not handed to it."""
        return x.loop is self.loop and not isinstance(x.op, p.Current | p.Carry)

    def progression(self, index: Tensor) -> tuple[Dim, int] | None:
        """(start, stride), if a scalar moves evenly from step to step."""
        [size] = rebuilt(
            [index],
            lambda x: self.computes(x) and x is not self.number,
            lambda x: ops.cast(ANY_STEP, "int64") if x is self.number else x,
        )
        return progression(whole_size(size))


def has_batch_axis(shape: Shape) -> bool:
    """Whether the first axis can be the one that a scan keeps in front of the steps."""
    return len(shape) > 1 or str(dims.BATCH) in dims.symbols_in(*shape)


def with_batch_axis(x: Tensor) -> Tensor:
    return x if has_batch_axis(x.shape) else ops.expand_dims(x, 0)


def pick(scope: Scope, x: Tensor, axis: int, index: Tensor, wraps: bool = False) -> Tensor:
    """`x` at a scalar position along `axis`. If it `wraps`, a negative position counts from the end."""
    index, length, steps = ops.reshape(index, ()), x.shape[axis], scope.steps
    message = "an index is out of range"
    if (position := whole_size(index)) is not None and (wraps or dims.surely_at_least(position, 0)):
        return ops.index(x, [*[slice(None)] * axis, position])
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    if has_batch_axis(shape):  # with the batch in front, its rows stay independent
        sequence = ops.move_axis(x, axis, 1)
    else:
        sequence = ops.expand_dims(ops.move_axis(x, axis, 0), 0)
    if steps and x.loop is None and (found := steps.progression(index)):
        (start, stride), count = found, steps.loop.count
        low, high = (start, start + stride * (count - 1))[:: 1 if stride > 0 else -1]
        if dims.surely_at_least(low, 0) and (scope.is_certain or dims.surely_at_least(length, high + 1)):
            sequence = ops.require(sequence, length, ">=", high + 1, message)
            moves = [(1, stride, count) if i == 1 else (i, 1, size) for i, size in enumerate(sequence.shape)]
            visited = view(sequence, [start if i == 1 else 0 for i in range(sequence.rank)], moves)
            return ops.reshape(steps.current(visited), shape)
    return ops.reshape(ops.gather(sequence, in_range(index, length, wraps), 1), shape)
