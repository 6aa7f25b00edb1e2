"""Applies a slope to the parts that a change is put together from, so that it joins their kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Shape
from fastinfer.graph.ops.layout import view
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.derivatives.layouts import cropped, is_among_zeros, placed, replaced

Function = Callable[..., Tensor]


def by_parts(function: Function, change: Tensor, others: Sequence[Tensor]) -> Tensor:
    """`function(change, *others)`, which is elementwise, and zero where the change is."""
    if any(y.shape not in (change.shape, change.shape[-1:]) for y in others):
        return function(change, *others)
    if is_among_zeros(change):
        [inner], corner = change.inputs, change.op.sizes()
        others = [cropped(y, corner[-y.rank :], inner.shape[-y.rank :]) for y in others]
        return placed(by_parts(function, inner, others), corner, change.shape)
    if _is_interleaved(change):
        [phased] = change.inputs
        strides = [dims.fixed(stride) for stride in phased.shape[2:-1:2]]
        return ops.reshape(_by_phases(function, phased, others, strides, (0,) * len(strides)), change.shape)
    return function(change, *others)


def _is_interleaved(x: Tensor) -> bool:
    """Whether it merges [batch, q, r, q, r, ..., channel] into an image, as `windows.py` does."""
    if not isinstance(x.op, p.Reshape) or x.rank < 3 or x.inputs[0].rank != 2 * x.rank - 2:
        return False
    batch, *pairs, channels = x.inputs[0].shape
    merged = map(operator.mul, pairs[::2], pairs[1::2])
    return x.shape == (batch, *merged, channels) and not dims.symbols_in(*pairs[1::2])


def _by_phases(
    function: Function, part: Tensor, others: Sequence[Tensor], strides: list[int], first: Shape
) -> Tensor:
    """`first` has the part's first r along each axis."""
    phase_axes = range(2, part.rank - 1, 2)
    if isinstance(part.op, p.Concat) and part.op.axis in phase_axes:
        axis, parts = phase_axes.index(part.op.axis), []
        for each in part.inputs:
            parts.append(_by_phases(function, each, others, strides, first))
            first = replaced(first, axis, first[axis] + each.shape[part.op.axis])
        return ops.concat(parts, part.op.axis)
    steps = [
        (0, 1),
        *((axis, step) for axis, s in enumerate(strides, 1) for step in (s, 1)),
        (len(strides) + 1, 1),
    ]
    moves = [(*step, size) for step, size in zip(steps, part.shape, strict=True)]
    source, of_one_phase = part, [move for i, move in enumerate(moves) if i not in phase_axes]
    if isinstance(part.op, p.Reshape) and part.inputs[0].shape == tuple(size for _, _, size in of_one_phase):
        source, moves = part.inputs[0], of_one_phase
    operands = (view(y, (0, *first, 0), moves) if y.rank > 1 else y for y in others)
    return ops.reshape(function(source, *operands), part.shape)
