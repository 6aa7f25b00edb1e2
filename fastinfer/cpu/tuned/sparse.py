"""Products with a matrix that is mostly zeros, of which only the other weights are stored, column by column.

Many rows go in tiles, transposed so that each lane holds another row:

    for column: for (k, weight) in column: sums[:] += tile[k, :] * weight

The few rows that fill no tile go one by one, and gather the inputs of eight weights into a vector.
Or, with AVX-512, each lane holds another column, and one instruction picks all their inputs from a window:

    for strip of columns: for (first, picks, weights) in strip: sums[:] += row[first:][picks] * weights

Zero times an infinity or NaN is NaN, so a row that holds one is gone over again, as if it met every weight.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import reduce

from fastinfer.cpu.primitives import (
    GROUP,
    STEPS_AT_ONCE,
    STRIP,
    TILE_VECTORS,
    CountNonFinite,
    Sparse,
    ToTiles,
)
from fastinfer.cpu.tuned.context import KernelContext, LoopNest, Row, strip_mine
from fastinfer.cpu.vector import Index, Pointer, Value, transposed
from fastinfer.graph import dims


def to_tiles(ctx: KernelContext, op: ToTiles) -> None:
    code, (x,), (result,) = ctx.code, ctx.operands, ctx.epilogue
    count, depth, height = ctx.shape
    rows = LoopNest(code, x.shape[:-1], [x.strides[:-1]])
    for task in code.loop(*ctx.thread_range(count * (height // GROUP))):
        tile, group = code.value(task).divmod(height // GROUP)
        numbers = (code.minimum(task * GROUP + i, rows.count - 1) for i in range(GROUP))
        sources = [x.row(*rows.offsets(number)) for number in numbers]
        for k, length in strip_mine(code, depth, GROUP):
            lines = transposed([source.load(k, GROUP, length) for source in sources])
            assert isinstance(length, int)
            for i in range(length):
                (result.pointer + (tile * depth + k + i) * height + group * GROUP).store(lines[i])


def count_non_finite(ctx: KernelContext, op: CountNonFinite) -> None:
    code, (x,), lanes = ctx.code, ctx.operands, ctx.lanes
    for (offset,), rows in ctx.each_row(x):
        count = code.variable(code.constant(0, "int32", lanes))
        for k, length in strip_mine(code, x.shape[-1], lanes):
            count.value += _is_not_finite(x.row(offset).load(k, lanes, length)).cast("int32")
        ctx.store(count.value.all_reduce(operator.add).shuffle([0]).cast("float32"), rows, 0, 1)


def _is_not_finite(x: Value) -> Value:
    return (x - x).differs(0)


def sparse(ctx: KernelContext, op: Sparse) -> None:
    code, (x, tiles, *_) = ctx.code, ctx.operands
    rows = LoopNest(code, ctx.shape[:-1], [each.strides[:-1] for each in (x, *ctx.epilogue)])
    tile_count, depth, height = tiles.shape[0], tiles.shape[1], dims.fixed(tiles.shape[2])
    groups = dims.ceil_div(ctx.shape[-1], GROUP)
    by_column, by_row = (code.local_array("float32", GROUP * height) for _ in range(2))

    for task in code.loop(*ctx.thread_range(tile_count * groups)):
        tile, group = code.value(task).divmod(groups)
        for i in code.loop(0, GROUP):
            sums = _column_for_tile(ctx, group * GROUP + i, tiles.pointer + tile * depth * height, height)
            for vector, total in enumerate(sums):
                (by_column + i * height + vector * total.lanes).store(total)
        for first in code.loop(0, height, GROUP):
            for i, line in enumerate(_square(by_column + first, height)):
                (by_row + (first + i) * GROUP).store(line)
        for i in code.loop(0, code.minimum(rows.count - tile * height, height)):
            _finish(ctx, (by_row + i * GROUP).load(GROUP), rows, tile * height + i, group)

    left_over = dims.maximum(rows.count - tile_count * height, 0)
    groups = dims.ceil_div(ctx.shape[-1], STRIP if op.in_windows else GROUP)
    for task in code.loop(*ctx.thread_range(left_over * groups)):
        number, group = code.value(task).divmod(groups)
        number += tile_count * height
        in_x = rows.offsets(number)[0]
        if op.in_windows:
            _finish(ctx, _strip_for_row(ctx, group, x.row(in_x)), rows, number, group)
            continue
        for i in code.loop(0, GROUP):
            (by_column + i * GROUP).store(_column_for_row(ctx, group * GROUP + i, x.row(in_x)))
        _finish(ctx, reduce(operator.add, _square(by_column, GROUP)), rows, number, group)


def _square(start: Pointer, stride: int) -> list[Value]:
    return transposed([(start + i * stride).load(GROUP) for i in range(GROUP)])


def _each_group(ctx: KernelContext, column: Index) -> Iterator[tuple[list[Value], Pointer]]:
    """Loops over a column's weights: the positions of the next eight, and where their values are."""
    starts, positions, weights = (each.pointer for each in ctx.operands[2:5])
    first, end = ((starts + column + i).load() for i in range(2))
    for at in ctx.code.loop(first, end, GROUP):
        words = [(positions + at + i).to("uint32").load() for i in range(0, GROUP, 2)]  # fewer loads
        yield [half.cast("int64") for word in words for half in (word & 0xFFFF, word >> 16)], weights + at


def _column_for_tile(ctx: KernelContext, column: Index, tile: Pointer, height: int) -> list[Value]:
    code, lanes = ctx.code, height // TILE_VECTORS
    zero = code.constant(0, "float32", lanes)
    even, odd = ([code.variable(zero) for _ in range(TILE_VECTORS)] for _ in range(2))
    for positions, weights in _each_group(ctx, column):
        for i, k in enumerate(positions):
            weight = (weights + i).load(lanes, stride=0)
            for number, total in enumerate(odd if i % 2 else even):
                total.value = (tile + k * height + number * lanes).load(lanes).fma(weight, total.value)
    return [a.value + b.value for a, b in zip(even, odd, strict=True)]


def _column_for_row(ctx: KernelContext, column: Index, row: Row) -> Value:
    """Eight partial sums. Plain loads are as fast as a gather instruction, or faster."""
    zero = ctx.code.constant(0, "float32", GROUP)
    total = ctx.code.variable(zero)
    for positions, weights in _each_group(ctx, column):
        gathered = zero
        for lane, k in enumerate(positions):
            gathered = gathered.with_lane(lane, row.at(k).load())
        total.value = gathered.fma(weights.load(GROUP), total.value)
    return total.value


def _strip_for_row(ctx: KernelContext, strip: Value, row: Row) -> Value:
    code, (starts, firsts, picks, weights) = ctx.code, (each.pointer for each in ctx.operands[7:])
    totals = [code.variable(code.constant(0, "float32", STRIP)) for _ in range(STEPS_AT_ONCE)]
    for at in code.loop((starts + strip).load(), (starts + strip + 1).load(), STEPS_AT_ONCE):
        for i, total in enumerate(totals):
            first, slots = (firsts + at + i).load().cast("int64"), (at + i) * STRIP
            low, high = (row.load(first + half, STRIP, STRIP) for half in (0, STRIP))
            operands = [low, (picks + slots).load(STRIP).cast("int32"), high]
            inputs = code.external("llvm.x86.avx512.vpermi2var.ps.512", operands, "float32", STRIP)
            factors = (weights + slots).load(STRIP)
            # The mask changes no result, but the loop is 3% quicker with it on AMD's Zen.
            total.value = factors.differs(0).select(inputs, 0).fma(factors, total.value)
    return reduce(operator.add, [total.value for total in totals])


def _as_if_dense(ctx: KernelContext, row: Row, non_finite: Value, first: Value, lanes: int) -> Value:
    """The sums of these columns, for a row with so many values that are not finite."""
    code, (starts, positions, weights) = ctx.code, (each.pointer for each in ctx.operands[2:5])
    sums = code.local_array("float32", lanes)
    for lane in code.loop(0, lanes):
        column = (first + lane).at_most(ctx.shape[-1] - 1)
        total, unmet = code.variable(code.constant(0, "float32")), code.variable(non_finite)
        for at in code.loop((starts + column).load(), (starts + column + 1).load()):
            x, weight = row.at((positions + at).load().cast("int64")).load(), (weights + at).load()
            with code.if_then(weight.differs(0)):
                total.value = x.fma(weight, total.value)
                unmet.value -= _is_not_finite(x).cast("float32")
        (sums + lane).store((unmet.value > 0).select(math.nan, total.value))
    return sums.load(lanes)


def _finish(ctx: KernelContext, sums: Value, rows: LoopNest, number: Index, group: Value) -> None:
    """Stores one group of columns for the row of this number."""
    lanes, (in_x, *offsets), checked = sums.lanes, rows.offsets(number), ctx.code.variable(sums)
    non_finite = (ctx.operands[6].pointer + number).load()
    with ctx.code.if_then(non_finite > 0):
        checked.value = _as_if_dense(ctx, ctx.operands[0].row(in_x), non_finite, group * lanes, lanes)
    whole, rest = divmod(dims.fixed(ctx.shape[-1]), lanes)
    sums = checked.value + (ctx.operands[5].pointer + group * lanes).load(lanes)
    for is_last in ctx.code.if_else(group >= whole) if rest else [False]:
        ctx.store(sums, ctx.epilogue_rows(offsets), group * lanes, rest if is_last else lanes)
