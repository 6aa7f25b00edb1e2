"""Reductions, and so pooling."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from fastinfer.cpu.tuned.context import Array, KernelContext, Row, strip_mine
from fastinfer.cpu.vector import Builder, Index, Value, join, math
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.graph.oracle import identity_element
from fastinfer.schedule.places import Layout

Combine = Callable[[Value, Value], Value]
_COMBINE: dict[str, Combine] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": math.maximum,
    "min": math.minimum,
}
_UNROLLED = 4  # a window axis up to this size gets no loop
_INTERLEAVED = 4  # vectors of results in flight, to hide the latency of combining


def reduce(ctx: KernelContext, op: p.Reduce) -> None:
    """Emits a reduction. Lanes run along whichever is dense: the results (in pooling) or the reduced axis."""
    code, (x,) = ctx.code, ctx.operands
    if len(x.shape) == op.count:
        x = Array(x.pointer, x.layout.broadcast_to((1, *x.shape)))
    length, stride = ctx.shape[-1], x.strides[-op.count - 1]
    reduced = Layout(x.layout.dtype, x.shape[-op.count :], x.strides[-op.count :])
    along_reduced = stride != 1 and reduced.strides[-1] == 1 and op.kind in _COMBINE
    lanes = ctx.lanes_for(length)
    for (offset,), rows in ctx.each_row(x):
        source = Row(x.pointer + offset, stride)
        if along_reduced:
            for column in code.loop(0, length):
                lanes = ctx.lanes_for(reduced.shape[-1])
                (partial,) = _fold(code, op, reduced, Row(source.at(column), 1), lanes, None)
                ctx.store(partial.all_reduce(_COMBINE[op.kind]).shuffle([0]), rows, column, 1)
            continue
        group = lanes * (_INTERLEAVED if isinstance(length, int) and op.kind in _COMBINE else 1)
        for first, width in strip_mine(code, length, group):
            counts = (
                [min(width - i, lanes) for i in range(0, width, lanes)] if isinstance(width, int) else [width]
            )
            start = Row(source.at(first), stride)
            if op.kind in _COMBINE:
                results = _fold(code, op, reduced, start, lanes, counts)
            else:
                results = [_position(code, op, reduced, start, lanes, width)]
            for i, (result, count) in enumerate(zip(results, counts, strict=True)):
                ctx.store(result, rows, first + i * lanes, count)


def _fold(
    code: Builder, op: p.Reduce, axes: Layout, start: Row, lanes: int, counts: Sequence[Index] | None
) -> list[Value]:
    """Reduces `axes` for vectors of `counts` results; or, for None, with the lanes along the last axis.

    Each axis has its own running totals, which keeps a sum over a large image accurate.
    """
    if not axes.shape:
        return [start.load(i * lanes, lanes, count) for i, count in enumerate(counts or [])]
    combine, empty = (
        _COMBINE[op.kind],
        code.constant(identity_element(op.kind, axes.dtype), axes.dtype, lanes),
    )
    size, inner = axes.shape[0], Layout(axes.dtype, axes.shape[1:], axes.strides[1:])
    totals = [code.variable(empty) for _ in counts or [lanes]]
    if counts is None and not inner.shape:
        totals[0].value = _fold_row(code, combine, start, size, empty)
    else:
        is_short = isinstance(size, int) and dims.surely_at_least(_UNROLLED**2, dims.size(axes.shape))
        for i in range(size) if isinstance(size, int) and is_short else code.loop(0, size):
            parts = _fold(
                code, op, inner, Row(start.start + i * axes.strides[0], start.stride), lanes, counts
            )
            for total, part in zip(totals, parts, strict=True):
                total.value = part if i == 0 else combine(total.value, part)
    return [total.value for total in totals]


def _fold_row(code: Builder, combine: Combine, row: Row, size: Dim, empty: Value) -> Value:
    """A dense row, down to one vector."""
    lanes, total = empty.lanes, code.variable(empty)
    wide = _INTERLEAVED * lanes
    done = 0 if dims.surely_at_least(2 * wide, size) else size // wide * wide
    if done != 0:
        totals = code.variable(join([empty] * _INTERLEAVED))
        for column in code.loop(0, done, wide):
            totals.value = combine(totals.value, row.load(column, wide, wide))
        total.value = functools.reduce(combine, totals.value.split(lanes))
    for column, count in strip_mine(code, size - done, lanes):
        loaded = code.first_lanes(count, lanes).select(row.load(done + column, lanes, count), empty)
        total.value = combine(total.value, loaded)
    return total.value


def _position(code: Builder, op: p.Reduce, axis: Layout, start: Row, lanes: int, count: Index) -> Value:
    """argmax or argmin: the first of equals. As in TensorFlow, NaN is passed over."""
    best = code.variable(code.constant(identity_element(op.kind, axis.dtype), axis.dtype, lanes))
    position = code.variable(code.constant(0, "int64", lanes))
    for i in code.loop(0, axis.shape[0]):
        new, old = Row(start.start + i * axis.strides[0], start.stride).load(0, lanes, count), best.value
        is_better = new > old if op.kind == "argmax" else new < old
        best.value, position.value = is_better.select(new, old), is_better.select(i, position.value)
    return position.value
