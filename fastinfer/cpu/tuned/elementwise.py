"""Kernels in which each result comes from one element of each operand: formulas, copies and lookups."""

from __future__ import annotations

from dataclasses import replace

from fastinfer.cpu.tuned.context import Array, KernelContext, LoopNest, Row, strip_mine
from fastinfer.cpu.vector import Index, math, transposed
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.schedule.places import Layout, merge_axes


def elementwise(ctx: KernelContext) -> None:
    """Emits `for row: for vector of row: result = formula(operands)`."""
    shape, strides = merge_axes(ctx.shape, [x.strides for x in ctx.epilogue])
    if strides[-1][-1:] != (1,):  # the result's rows are single elements
        shape, strides = (*shape, 1), [(*each, 0) for each in strides]
    ctx.shape = shape
    ctx.epilogue = [
        replace(x, layout=Layout(x.layout.dtype, shape, each))
        for x, each in zip(ctx.epilogue, strides, strict=True)
    ]
    code, length, lanes = ctx.code, shape[-1], ctx.lanes_for(shape[-1])
    if ctx.formula.is_identity and len(shape) > 1 and strides[0][-2] == 1 and strides[0][-1] not in (0, 1):
        _transpose(ctx)
        return
    if len(shape) > 1:
        for _, rows in ctx.each_row():
            _finish_row(ctx, rows, length, lanes)
        return
    begin, end = ctx.thread_range(dims.ceil_div(length, lanes))  # one long row is shared out by vectors
    rows = ctx.epilogue_rows([begin * lanes * x.strides[0] for x in ctx.epilogue])
    _finish_row(ctx, rows, code.minimum(end * lanes, length) - code.minimum(begin * lanes, length), lanes)


def _finish_row(ctx: KernelContext, rows: list[Row], length: Index, lanes: int) -> None:
    wide = lanes * math.interleave_factor(ctx.code, ctx.formula)
    done: Index = 0
    if wide > lanes:
        done = length // wide * wide
        for column in ctx.code.loop(0, done, wide):
            ctx.store(None, rows, column, wide, wide)
    for column, count in strip_mine(ctx.code, length - done, lanes):
        ctx.store(None, rows, done + column, count, lanes)


def _transpose(ctx: KernelContext) -> None:
    """A copy that swaps the last two axes, a square of vectors at a time."""
    code, (source, result) = ctx.code, ctx.epilogue
    *leading, height, width = ctx.shape
    side = min(ctx.lanes_for(height), ctx.lanes_for(width))
    nest = LoopNest(code, tuple(leading), [source.strides[:-2], result.strides[:-2]])
    for read_at, write_at in nest.between(*ctx.thread_range(nest.count)):
        for top, rows in strip_mine(code, height, side):
            for left, columns in strip_mine(code, width, side):
                # Past an edge, the last line is read or written again.
                offsets = [(left + code.minimum(i, columns - 1)) * source.strides[-1] for i in range(side)]
                lines = [(source.pointer + read_at + top + offset).load(side, rows) for offset in offsets]
                lines = transposed(lines)
                for i in reversed(range(min(rows, side) if isinstance(rows, int) else side)):
                    row = result.row(write_at + (top + code.minimum(i, rows - 1)) * result.strides[-2])
                    row.at(left).store(lines[i], columns)


def arange(ctx: KernelContext, op: p.Arange) -> None:
    for _, rows in ctx.each_row():
        for column, count in strip_mine(ctx.code, ctx.shape[-1], ctx.lanes):
            ctx.store(ctx.code.lane_numbers(ctx.lanes) + column + op.start, rows, column, count)


def gather(ctx: KernelContext, op: p.Gather) -> None:
    """Emits a lookup. Where a whole row has one index, as in an embedding, it uses plain vector loads."""
    code, lanes = ctx.code, ctx.lanes_for(ctx.shape[-1])
    table, indices = ctx.operands
    last, step = table.shape[op.axis] - 1, table.strides[op.axis]
    strides = [0 if axis == op.axis else stride for axis, stride in enumerate(table.strides)]
    table = Array(table.pointer, Layout.of(table.layout.dtype, ctx.shape, strides))
    for (in_table, in_indices), rows in ctx.each_row(table, indices):
        for column, count in strip_mine(code, ctx.shape[-1], lanes):
            if indices.strides[-1] == 0:
                chosen = (indices.pointer + in_indices).load().cast("int64").at_least(0).at_most(last)
                found = table.row(in_table + chosen * step).load(column, lanes, count)
            else:
                chosen = (
                    indices.row(in_indices).load(column, lanes, count).cast("int64").at_least(0).at_most(last)
                )
                offsets = chosen * step + (code.lane_numbers(lanes) + column) * table.strides[-1]
                found = (table.pointer + in_table).gather(offsets, count)
            ctx.store(found, rows, column, count)
