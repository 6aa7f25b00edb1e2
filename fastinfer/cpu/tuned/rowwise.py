"""Softmax and standardisation: a few passes over a row while it is in cache."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from math import inf

from fastinfer.cpu.tuned.context import KernelContext, LoopNest, Row, strip_mine
from fastinfer.cpu.vector import Index, Value, join, math
from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim

_HELD = 8  # a row of up to this many vectors stays in registers through all passes


class _Passes:
    """A row, and what has been computed from it elementwise so far.

    A pass waits for the sum of the one before. So short rows come in pairs, side by side in each vector.
    """

    def __init__(self, ctx: KernelContext, sources: list[Row], outer: list[list[Row]]) -> None:
        self._frame, self._code, self._sources, self._outer = ctx, ctx.code, sources, outer
        self._length = ctx.shape[-1]
        self._lanes = ctx.lanes_for(self._length)
        self._pending: list[Callable[[Value], Value]] = []
        self._held: list[tuple[Value, Index, Index]] | None = None
        if isinstance(self._length, int) and self._length <= _HELD * self._lanes:
            counts = {i: min(self._length - i, self._lanes) for i in range(0, self._length, self._lanes)}
            self._held = [(self._load(i, count), i, count) for i, count in counts.items()]

    def _load(self, column: Index, count: Index) -> Value:
        return join([source.load(column, self._lanes, count) for source in self._sources])

    def __iter__(self) -> Iterator[tuple[Value, Index, Index]]:
        """Each vector, with its column and count."""
        if self._held is not None:
            yield from self._held
            return
        for column, count in strip_mine(self._code, self._length, self._lanes):
            value = self._load(column, count)
            for function in self._pending:
                value = function(value)
            yield value, column, count

    def apply(self, function: Callable[[Value], Value], is_costly: bool = False) -> None:
        """A long row repeats `function` in every later pass, or keeps its values in the result's place."""
        if self._held is not None:
            self._held = [(function(value), column, count) for value, column, count in self._held]
            return
        self._pending.append(function)
        [source], [[*_, spare]] = self._sources, self._outer
        if is_costly and spare.start.dtype == source.start.dtype:
            for value, column, count in self:
                spare.at(column).store(value, count)
            self._sources, self._pending = [spare], []

    def fold(
        self,
        combine: Callable[[Value, Value], Value],
        empty: float,
        term: Callable[[Value], Value] = lambda x: x,
    ) -> Value:
        code, rows = self._code, len(self._sources)
        total = code.variable(code.constant(empty, self._sources[0].start.dtype, rows * self._lanes))
        for value, column, count in self:
            value = join([code.first_lanes(count, self._lanes)] * rows).select(term(value), empty)
            is_first = self._held is not None and column == 0
            total.value = value if is_first else combine(total.value, value)
        return total.value.all_reduce(combine, self._lanes)

    def finish(self, factor: Value) -> None:
        for value, column, count in self:
            for own, rows in zip((value * factor).split(self._lanes), self._outer, strict=True):
                self._frame.store(own, rows, column, count)


def _each_row(ctx: KernelContext) -> Iterator[_Passes]:
    (x,), code, length = ctx.operands, ctx.code, ctx.shape[-1]
    per_sample = dims.substitute(dims.size(ctx.shape[:-1]), dims.BATCH, 1)
    fits = isinstance(length, int) and length <= code.target.registers // 8 * ctx.lanes
    if not fits or per_sample == 1:
        for (offset,), rows in ctx.each_row(x):
            yield _Passes(ctx, [x.row(offset)], [rows])
        return
    nest = LoopNest(code, ctx.shape[:-1], [each.strides[:-1] for each in (x, *ctx.epilogue)])
    begin, end = ctx.thread_range(nest.count)
    for first in code.loop(begin, end, 2):
        pair = [nest.offsets(row) for row in (first, code.minimum(first + 1, end - 1))]
        yield _Passes(ctx, [x.row(at[0]) for at in pair], [ctx.epilogue_rows(at[1:]) for at in pair])


def softmax(ctx: KernelContext, op: p.Softmax) -> None:
    for row in _each_row(ctx):
        _softmax_row(row)


def _softmax_row(row: _Passes) -> None:
    largest = row.fold(Value.at_least, -inf)  # it may miss a NaN, which the sum then spreads
    row.apply(lambda x: math.exp_of_negative(x - largest), is_costly=True)
    row.finish(1 / row.fold(operator.add, 0))


def standardize(ctx: KernelContext, op: p.Standardize) -> None:
    for row in _each_row(ctx):
        _standardize_row(row, op, ctx.shape[-1])


def _standardize_row(row: _Passes, op: p.Standardize, length: Dim) -> None:
    if op.centred:
        mean = row.fold(operator.add, 0) / length
        row.apply(lambda x: x - mean)
    variance = row.fold(operator.add, 0, lambda x: x * x) / length
    row.finish(1 / (variance + op.epsilon).intrinsic("sqrt"))
