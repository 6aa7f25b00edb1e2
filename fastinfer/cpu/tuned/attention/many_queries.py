"""Attention of a block of queries, one in each lane.

Keys and values are then only read a number at a time, so they need no packing, and the softmax never
combines lanes.

    for block of keys, from the first to the last that any of the queries may see:
        scores[key] = sum over features of keys[key, feature] * queries[feature]
        powers[key] = exp(formula(scores[key]) - largest)
        sums[feature] += sum over keys of values[key, feature] * powers[key]
    result = (sums / sum of the powers), transposed
"""

from __future__ import annotations

from collections.abc import Sequence

from fastinfer.cpu.tiling import IN_FLIGHT
from fastinfer.cpu.tuned.attention.head import Head, row_of
from fastinfer.cpu.tuned.context import Array, Row, strip_mine
from fastinfer.cpu.tuned.matmul.product import CACHE_LINE
from fastinfer.cpu.vector import Index, Pointer, Value, join, math, transposed
from fastinfer.graph import dims
from fastinfer.graph.formula import Formula

_BLOCK = 48  # keys. Their scores, the queries and the sums all stay in the level-1 cache
# Hidden keys are passed over only if that surely changes nothing: they, their values and the queries are
# below the first bound, and each query has a logit above the second.
_ORDINARY, _VISIBLE = 1e3, -1e7


class ManyQueries:
    def __init__(self, head: Head, first: Index, count: Index, width: int) -> None:
        """`count` queries from `first` on, in `width` lanes."""
        self.head, self.first, self.count, self.width = head, first, count, width
        code = self.code = head.code
        self.lanes, self.length = head.ctx.lanes, head.keys.shape[0]
        self.key_size, self.value_size = dims.fixed(head.keys.shape[1]), dims.fixed(head.values.shape[1])
        self.queries, self.scores, self.sums = (
            code.local_array(head.queries.layout.dtype, dims.fixed(dims.round_up(rows, self.lanes)) * width)
            for rows in (self.key_size, _BLOCK, self.value_size)
        )
        self.is_query = code.first_lanes(count, width)
        self.largest, self.total = (code.variable(head.filled(0, width)) for _ in range(2))
        self._of_queries = [
            None if x.strides[0] != 0 else x.row(0).load(first, width, count) for x in head.terms
        ]

    def emit(self) -> None:
        code = self.code
        self._transpose_queries()
        if (hidden := self.head.op.hidden) is None:
            self._attend(0, self.length)
        else:
            start, stop = map(code.variable, self._visible_keys(hidden))
            attempts = code.variable(code.constant(0))
            with code.while_below(attempts, 2):
                self._attend(start.value, stop.value)
                is_done = (stop.value - start.value).equals(self.length) | self._all_see_a_key()
                attempts.value = is_done.select(2, attempts.value + 1)
                start.value, stop.value = code.constant(0), code.value(self.length)
        self._store_results()

    def _terms(self, key: Index) -> list[Value]:
        return [
            row_of(x, key).load(self.first, self.width, self.count) if loaded is None else loaded
            for x, loaded in zip(self.head.terms, self._of_queries, strict=True)
        ]

    def _visible_keys(self, hidden: Formula) -> tuple[Value, Value]:
        """The range of keys outside which all are hidden from all the queries. It is never empty."""
        code, head = self.code, self.head
        are_ordinary = code.variable(code.constant(True, "bool"))
        for i in code.loop(0, self.count):
            are_ordinary.value &= self._is_ordinary(row_of(head.queries, self.first + i), self.key_size)

        def count_hidden(key: Index, step: int, most: Value) -> Value:
            found, tried = code.variable(code.constant(0)), code.variable(are_ordinary.value.select(0, most))
            with code.while_below(tried, most) as i:
                at = key + step * i
                is_seen = math.evaluate(code, hidden, [self.total.value, *self._terms(at)], self.width) ^ True
                may_skip = (is_seen & self.is_query).any() ^ True
                may_skip &= self._is_ordinary(row_of(head.keys, at), self.key_size)
                may_skip &= self._is_ordinary(row_of(head.values, at), self.value_size)
                found.value, tried.value = may_skip.select(i + 1, i), may_skip.select(i + 1, most)
            return found.value

        length = code.value(self.length)
        stop = length - count_hidden(length - 1, -1, length - 1)
        return count_hidden(0, 1, stop - 1), stop

    def _is_ordinary(self, row: Row, size: int) -> Value:
        is_small = self.code.constant(True, "bool", self.lanes)
        for column in range(0, size, self.lanes):
            is_small &= abs(row.load(column, self.lanes, min(size - column, self.lanes))) < _ORDINARY
        return (is_small ^ True).any() ^ True

    def _all_see_a_key(self) -> Value:
        """A query from which all keys are hidden attends to them all, unless its weights are set to zero."""
        is_settled = self.largest.value > _VISIBLE
        if self.head.op.zeroed is not None:
            is_settled |= self.largest.value.equals(self.head.op.zeroed)
        return ((is_settled ^ True) & self.is_query).any() ^ True

    def _attend(self, start: Index, stop: Index) -> None:
        code, head, width = self.code, self.head, self.width
        self.largest.value, self.total.value = head.lowest(width), head.filled(0, width)
        for feature in code.loop(0, self.value_size):
            (self.sums + feature * width).store(head.filled(0, width))
        for first in code.loop(start, stop, _BLOCK):
            count = code.minimum(stop - first, _BLOCK)
            keys = Row(row_of(head.keys, first).start, head.keys.strides[0])
            self._multiply(keys, count, head.keys.strides[1], self.key_size, self.queries, self.scores)
            shrink = self._softmax(first, count)
            values = row_of(head.values, first)
            self._multiply(
                values, self.value_size, head.values.strides[0], count, self.scores, self.sums, shrink
            )

    def _multiply(
        self,
        a: Row,
        rows: Index,
        step: Index,
        depth: Index,
        b: Pointer,
        c: Pointer,
        keep: Value | None = None,
    ) -> None:
        """c[row] = keep * c[row] + sum over k of a[row][k] * b[k], where `a[row][k]` are `step` apart."""
        code, width = self.code, self.width

        def tile(top: Index, offsets: Sequence[Index]) -> None:
            places, corner = [c + (top + i) * width for i in offsets], a.at(top)
            initial = [self.head.filled(0, width) if keep is None else x.load(width) * keep for x in places]
            sums = [code.variable(x) for x in initial]
            for k in code.loop(0, depth):
                line, column = (b + k * width).load(width), corner + k * step
                for i, total in zip(offsets, sums, strict=True):
                    total.value = (column + i * a.stride).load(width, stride=0).fma(line, total.value)
            for place, total in zip(places, sums, strict=True):
                place.store(total.value)

        vectors = width // self.lanes
        tallest = min(code.target.registers * 3 // 4 // vectors, 12)
        if isinstance(rows, int) and rows:  # tiles of nearly one height, since a low one waits for its sums
            lower, taller = divmod(rows, -(-rows // tallest))
            for top in code.loop(0, taller * (lower + 1), lower + 1):
                tile(top, range(lower + 1))
            for top in code.loop(taller * (lower + 1), rows, lower):
                tile(top, range(lower))
            return
        for top, count in strip_mine(code, rows, tallest):
            if isinstance(count, int):
                tile(top, range(count))
                continue
            height = -(-IN_FLIGHT // vectors)
            for first in code.loop(0, count, height):  # past the last row, that one is computed again
                tile(top + first, [code.minimum(i, count - first - 1) for i in range(height)])

    def _softmax(self, first: Index, count: Index) -> Value:
        """Turns a block of scores into powers. Gives the factor by which the earlier ones must shrink."""
        code, op, width, before = self.code, self.head.op, self.width, self.largest.value
        for i in code.loop(0, count):
            place = self.scores + i * width
            logits = math.evaluate(code, op.logits, [place.load(width), *self._terms(first + i)], width)
            if not op.logits.is_identity:
                place.store(logits)
            self.largest.value = self.largest.value.at_least(logits)  # it misses a NaN, which the sum spreads
        shrink = math.exp_of_negative(before - self.largest.value)
        self.total.value *= shrink
        for top, rows in strip_mine(code, count, 2):  # one polynomial alone would mostly wait for itself
            self._to_powers(first, top, rows if isinstance(rows, int) else 1)
        return shrink

    def _to_powers(self, first: Index, top: Index, rows: int) -> None:
        """Of these rows of the scores, which are of the block of keys from `first`."""
        code, op, width = self.code, self.head.op, self.width
        logits = [(self.scores + (top + i) * width).load(width) for i in range(rows)]
        weights = math.attention_weight(join([x - self.largest.value for x in logits]))
        for i, powers in enumerate(weights.split(width)):
            key = first + top + i
            self.total.value += powers
            if op.factor:
                powers *= math.evaluate(code, op.factor, [logits[i], *self._terms(key)], width)
            (self.scores + (top + i) * width).store(powers)
            _prefetch(self.head.values, key)
            _prefetch(self.head.keys, key + _BLOCK)

    def _transpose_queries(self) -> None:
        """Past the last query, that one is repeated."""
        code, lanes = self.code, self.lanes
        for top in code.loop(0, self.width, lanes):
            for feature, size in strip_mine(code, self.key_size, lanes):
                rows = (self.first + code.minimum(top + i, self.count - 1) for i in range(lanes))
                lines = [row_of(self.head.queries, row).load(feature, lanes, size) for row in rows]
                _store_lines(self.queries + feature * self.width + top, self.width, transposed(lines))

    def _store_results(self) -> None:
        code, lanes, width = self.code, self.lanes, self.width
        scale, square = 1 / self.total.value, self.scores
        for feature in code.loop(0, self.value_size):
            (self.sums + feature * width).store((self.sums + feature * width).load(width) * scale)
        for top in code.loop(0, self.count, lanes):
            for feature, size in strip_mine(code, self.value_size, lanes):
                rows = (feature + code.minimum(i, size - 1) for i in range(lanes))
                _store_lines(
                    square, lanes, transposed([(self.sums + row * width + top).load(lanes) for row in rows])
                )
                for i in code.loop(0, code.minimum(self.count - top, lanes)):
                    results = self.head.result_rows(self.first + top + i)
                    self.head.ctx.store((square + i * lanes).load(lanes), results, feature, size)


def _store_lines(start: Pointer, stride: int, lines: Sequence[Value]) -> None:
    for i, line in enumerate(lines):
        (start + i * stride).store(line)


def _prefetch(matrix: Array, row: Index) -> None:
    """A head's rows lie far apart, among those of the other heads, and the CPU does not foresee them."""
    if matrix.strides[1] == 1:
        for column in range(0, dims.fixed(matrix.shape[1]), CACHE_LINE // matrix.layout.itemsize):
            row_of(matrix, row).at(column).prefetch(level=2)
