"""Pulling a cotangent back through a rearrangement, and adding up what a tensor gets from its readers."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor


def zeros_like(x: Tensor) -> Tensor:
    return ops.full(x.shape, 0, x.dtype)


def placed(x: Tensor, before: Sequence[Dim], shape: Sequence[Dim]) -> Tensor:
    """`x` among zeros. Here and in `cropped`, the sizes are known to fit."""
    return x if x.shape == tuple(shape) else Tensor(p.Pad(tuple(before), 0), (x,), tuple(shape), x.dtype)


def is_among_zeros(x: Tensor) -> bool:
    return isinstance(x.op, p.Pad) and x.op.value == 0


def cropped(x: Tensor, start: Sequence[Dim], shape: Sequence[Dim]) -> Tensor:
    if is_among_zeros(x):
        before = [at - first for at, first in zip(x.op.sizes(), start, strict=True)]
        after = [size - at - own for size, at, own in zip(shape, before, x.inputs[0].shape, strict=True)]
        if all(dims.surely_at_least(margin, 0) for margin in (*before, *after)):
            return placed(x.inputs[0], before, shape)
    return view(x, start, [(axis, 1, size) for axis, size in enumerate(shape)])


def replaced(sizes: Sequence[Dim], axis: int, *new: Dim) -> Shape:
    return (*sizes[:axis], *new, *sizes[axis + 1 :])


def unbroadcast(g: Tensor, shape: Shape) -> Tensor:
    """`g`, summed over the axes along which something of `shape` was repeated."""
    aligned = (1,) * (g.rank - len(shape)) + shape
    repeated = [axis for axis, size in enumerate(aligned) if size == 1 and g.shape[axis] != 1]
    return ops.reshape(ops.reduce("sum", g, repeated), shape)


def total(parts: Sequence[Tensor]) -> Tensor:
    """The sum. Padded parts that lie side by side, such as the gates of a cell, are concatenated instead."""
    slabs: dict[int | None, list[Tensor]] = defaultdict(list)
    for x in parts:
        slabs[_padded_axis(x)].append(x)
    terms = slabs.pop(None, [])
    for axis, padded in slabs.items():
        assert axis is not None
        terms += _side_by_side(padded, axis)
    return reduce(operator.add, terms)


def _padded_axis(x: Tensor) -> int | None:
    if not is_among_zeros(x):
        return None
    own, before = x.inputs[0].shape, x.op.sizes()
    axes = [axis for axis in range(x.rank) if own[axis] != x.shape[axis]]
    return axes[0] if len(axes) == 1 and not dims.symbols_in(before[axes[0]], own[axes[0]]) else None


def _side_by_side(padded: list[Tensor], axis: int) -> list[Tensor]:
    def start(x: Tensor) -> int:
        return dims.fixed(x.op.sizes()[axis])

    first, *others = sorted(padded, key=start)
    row, overlapping, end = [first.inputs[0]], [], start(first) + dims.fixed(first.inputs[0].shape[axis])
    for x in others:
        if (gap := start(x) - end) < 0:
            overlapping.append(x)
            continue
        row += [ops.full(replaced(x.shape, axis, gap), 0, x.dtype)] * (gap > 0) + [x.inputs[0]]
        end += gap + dims.fixed(row[-1].shape[axis])
    return [placed(ops.concat(row, axis), first.op.sizes(), first.shape), *overlapping]


def unview(g: Tensor, op: p.View, source: Shape) -> Tensor:
    """For each element of a view's operand, the sum of `g` over the places where the view shows it."""
    moves = list(zip(op.axes, op.steps, g.shape, strict=True))
    repeats = [i for i, (axis, step, count) in enumerate(moves) if (axis is None or not step) and count != 1]
    g = ops.reduce("sum", g, repeats)
    kept = [(axis, step, count) for axis, step, count in moves if axis is not None and step and count != 1]
    g, start = ops.reshape(g, [count for _, _, count in kept]), list(op.start)
    for i, (axis, step, count) in enumerate(kept):
        if step < 0:
            g, start[axis] = ops.flip(g, i), start[axis] + step * dims.maximum(count - 1, 0)
    g = ops.transpose(g, sorted(range(g.rank), key=lambda i: (kept[i][0], -abs(kept[i][1]))))

    for axis, length in enumerate(source):
        steps = sorted((abs(step) for at, step, _ in kept if at == axis), reverse=True)
        if not steps:
            g, steps = ops.expand_dims(g, axis), [1]
        while len(steps) > 1:
            unit = math.gcd(*steps[:2])
            g, steps = _overlap_add(g, axis, steps[0] // unit, steps[1] // unit), [unit, *steps[2:]]
        if any(at == axis and not dims.surely_at_least(count, 1) for at, _, count in kept):
            start[axis] = dims.maximum(dims.minimum(start[axis], length), 0)  # an empty view starts anywhere
        if (spread := _dilated(g, axis, steps[0])) is not g or sum(at == axis for at, _, _ in kept) > 1:
            size = dims.minimum(spread.shape[axis], length - start[axis])  # only zeros lie beyond
            g = cropped(spread, [0] * g.rank, replaced(spread.shape, axis, size))
    return placed(g, start, source)


def _dilated(x: Tensor, axis: int, step: int) -> Tensor:
    """`x` with `step - 1` zeros after each element of an axis."""
    if step == 1:
        return x
    count = x.shape[axis]
    spaced = placed(ops.expand_dims(x, axis + 1), [0] * (x.rank + 1), replaced(x.shape, axis, count, step))
    return ops.reshape(spaced, replaced(x.shape, axis, count * step))


def _overlap_add(x: Tensor, axis: int, stride: int, dilation: int) -> Tensor:
    """Merges an axis of windows and the next one, of their taps: y[window * stride + tap * dilation] += x."""
    if not isinstance(x.shape[axis + 1], int):
        x, stride, dilation = ops.move_axis(x, axis, axis + 1), dilation, stride
    x = _dilated(x, axis + 1, dilation)
    before, (count, taps), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    # With the taps in `reach` runs of `stride`: y[q, r] = sum over j of x[q - j, j, r].
    reach = dims.fixed(dims.ceil_div(taps, stride))
    rows = count + 2 * (reach - 1)
    x = placed(x, replaced([0] * x.rank, axis, reach - 1), (*before, rows, reach * stride, *after))
    x = ops.reshape(x, (*before, rows * reach, stride, *after))
    moves = [(i, 1, size) for i, size in enumerate(x.shape)]
    moves[axis] = axis, reach, count + reach - 1
    skewed = view(x, replaced([0] * x.rank, axis, (reach - 1) * reach), [*moves, (axis, 1 - reach, reach)])
    return ops.reshape(ops.reduce("sum", skewed, [-1]) if reach > 1 else x, (*before, -1, *after))
