"""Softmax and standardisation: a few passes over a row while it is in cache."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from math import inf

from fastinfer.cpu.tuned.frame import Frame, Row, pieces
from fastinfer.cpu.vector import Index, Value, math
from fastinfer.graph import primitives as p

_HELD = 8  # a row of up to this many vectors stays in registers through all passes


class _Passes:
    """A row, and what has been computed from it elementwise so far."""

    def __init__(self, frame: Frame, source: Row) -> None:
        self._code, self._source, self._length = frame.code, source, frame.shape[-1]
        self._lanes = frame.lanes_for(self._length)
        self._pending: list[Callable[[Value], Value]] = []
        self._held: list[tuple[Value, Index, Index]] | None = None
        if isinstance(self._length, int) and self._length <= _HELD * self._lanes:
            counts = {i: min(self._length - i, self._lanes) for i in range(0, self._length, self._lanes)}
            self._held = [(source.load(i, self._lanes, count), i, count) for i, count in counts.items()]

    def __iter__(self) -> Iterator[tuple[Value, Index, Index]]:
        """Each vector, with its column and count."""
        if self._held is not None:
            yield from self._held
            return
        for column, count in pieces(self._code, self._length, self._lanes):
            value = self._source.load(column, self._lanes, count)
            for function in self._pending:
                value = function(value)
            yield value, column, count

    def apply(self, function: Callable[[Value], Value], spare: Row | None = None) -> None:
        """A long row repeats `function` in every later pass, unless it can be kept in `spare`."""
        if self._held is not None:
            self._held = [(function(value), column, count) for value, column, count in self._held]
            return
        self._pending.append(function)
        if spare is not None and spare.start.dtype == self._source.start.dtype:
            for value, column, count in self:
                spare.at(column).store(value, count)
            self._source, self._pending = spare, []

    def fold(
        self,
        combine: Callable[[Value, Value], Value],
        empty: float,
        term: Callable[[Value], Value] = lambda x: x,
    ) -> Value:
        total = self._code.variable(self._code.constant(empty, self._source.start.dtype, self._lanes))
        for value, column, count in self:
            value = self._code.first_lanes(count, self._lanes).choose(term(value), empty)
            is_first = self._held is not None and column == 0
            total.value = value if is_first else combine(total.value, value)
        return total.value.across(combine)


def softmax(frame: Frame, op: p.Softmax) -> None:
    (x,) = frame.operands
    for (offset,), rows in frame.each_row(x):
        _softmax_row(frame, _Passes(frame, x.row(offset)), rows)


def _softmax_row(frame: Frame, row: _Passes, rows: list[Row]) -> None:
    largest = row.fold(Value.at_least, -inf)  # it may miss a NaN, which the sum then spreads
    row.apply(lambda x: math.exp(x - largest), spare=rows[-1])
    factor = 1 / row.fold(operator.add, 0)
    for value, column, count in row:
        frame.finish(value * factor, rows, column, count)


def standardize(frame: Frame, op: p.Standardize) -> None:
    (x,) = frame.operands
    for (offset,), rows in frame.each_row(x):
        _standardize_row(frame, op, _Passes(frame, x.row(offset)), rows)


def _standardize_row(frame: Frame, op: p.Standardize, row: _Passes, rows: list[Row]) -> None:
    if op.centred:
        mean = row.fold(operator.add, 0) / frame.shape[-1]
        row.apply(lambda x: x - mean)
    variance = row.fold(operator.add, 0, lambda x: x * x) / frame.shape[-1]
    factor = 1 / (variance + op.epsilon).intrinsic("sqrt")
    for value, column, count in row:
        frame.finish(value * factor, rows, column, count)
