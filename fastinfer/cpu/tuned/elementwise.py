"""Kernels in which each result comes from one element of each operand: formulas, copies and lookups."""

from __future__ import annotations

from dataclasses import replace

from fastinfer.cpu.tuned.frame import Array, Frame, Row, Walk, pieces
from fastinfer.cpu.vector import Index, math, transposed
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.schedule.places import Layout, merge_axes


def elementwise(frame: Frame) -> None:
    """for row: for vector of row: result = formula(operands)"""
    shape, strides = merge_axes(frame.shape, [x.strides for x in frame.outer])
    if strides[-1][-1:] != (1,):  # the result's rows are single elements
        shape, strides = (*shape, 1), [(*each, 0) for each in strides]
    frame.shape = shape
    frame.outer = [
        replace(x, layout=Layout(x.layout.dtype, shape, each))
        for x, each in zip(frame.outer, strides, strict=True)
    ]
    code, length, lanes = frame.code, shape[-1], frame.lanes_for(shape[-1])
    if frame.formula.is_identity and len(shape) > 1 and strides[0][-2] == 1 and strides[0][-1] not in (0, 1):
        _transpose(frame)
        return
    if len(shape) > 1:
        for _, rows in frame.each_row():
            _finish_row(frame, rows, length, lanes)
        return
    begin, end = frame.share(dims.ceil_div(length, lanes))  # one long row is shared out by vectors
    rows = frame.outer_rows([begin * lanes * x.strides[0] for x in frame.outer])
    _finish_row(frame, rows, code.smaller(end * lanes, length) - code.smaller(begin * lanes, length), lanes)


def _finish_row(frame: Frame, rows: list[Row], length: Index, lanes: int) -> None:
    wide = lanes * math.side_by_side(frame.code, frame.formula)
    done: Index = 0
    if wide > lanes:
        done = length // wide * wide
        for column in frame.code.loop(0, done, wide):
            frame.finish(None, rows, column, wide, wide)
    for column, count in pieces(frame.code, length - done, lanes):
        frame.finish(None, rows, done + column, count, lanes)


def _transpose(frame: Frame) -> None:
    """A copy that swaps the last two axes, a square of vectors at a time."""
    code, (source, result) = frame.code, frame.outer
    *leading, height, width = frame.shape
    side = min(frame.lanes_for(height), frame.lanes_for(width))
    walk = Walk(code, tuple(leading), [source.strides[:-2], result.strides[:-2]])
    for read_at, write_at in walk.between(*frame.share(walk.count)):
        for top, rows in pieces(code, height, side):
            for left, columns in pieces(code, width, side):
                # Past an edge, the last line is read or written again.
                offsets = [(left + code.smaller(i, columns - 1)) * source.strides[-1] for i in range(side)]
                lines = [(source.pointer + read_at + top + offset).load(side, rows) for offset in offsets]
                lines = transposed(lines)
                for i in reversed(range(min(rows, side) if isinstance(rows, int) else side)):
                    row = result.row(write_at + (top + code.smaller(i, rows - 1)) * result.strides[-2])
                    row.at(left).store(lines[i], columns)


def arange(frame: Frame, op: p.Arange) -> None:
    for _, rows in frame.each_row():
        for column, count in pieces(frame.code, frame.shape[-1], frame.lanes):
            frame.finish(frame.code.lane_numbers(frame.lanes) + column + op.start, rows, column, count)


def gather(frame: Frame, op: p.Gather) -> None:
    """Where a whole row has one index, as in an embedding, it is read with plain vector loads."""
    code, lanes = frame.code, frame.lanes_for(frame.shape[-1])
    table, indices = frame.operands
    last, step = table.shape[op.axis] - 1, table.strides[op.axis]
    strides = [0 if axis == op.axis else stride for axis, stride in enumerate(table.strides)]
    table = Array(table.pointer, Layout.of(table.layout.dtype, frame.shape, strides))
    for (in_table, in_indices), rows in frame.each_row(table, indices):
        for column, count in pieces(code, frame.shape[-1], lanes):
            if indices.strides[-1] == 0:
                chosen = (indices.pointer + in_indices).load().cast("int64").at_least(0).at_most(last)
                found = table.row(in_table + chosen * step).load(column, lanes, count)
            else:
                chosen = (
                    indices.row(in_indices).load(column, lanes, count).cast("int64").at_least(0).at_most(last)
                )
                offsets = chosen * step + (code.lane_numbers(lanes) + column) * table.strides[-1]
                found = (table.pointer + in_table).gather(offsets, count)
            frame.finish(found, rows, column, count)
