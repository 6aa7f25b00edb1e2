"""Attention of one query, as in decoding. It reads each key and each value once, in order.

for block of keys:
    logits[key] = formula(query · keys[key])      # lanes along the features, and then along the keys
    for key: sums += exp(logits[key] - largest) * values[key]
"""

from __future__ import annotations

import operator
from math import inf

from fastinfer.cpu.tuned.attention.head import Head, row_of
from fastinfer.cpu.tuned.context import Row
from fastinfer.cpu.vector import Index, Value, lane_sums, math
from fastinfer.graph import dims

_BLOCK = 256  # keys


def one_query(head: Head, query: Index) -> None:
    code, lanes, op = head.code, head.ctx.lanes, head.op
    length, size = code.value(head.keys.shape[0]), dims.fixed(head.values.shape[1])
    columns = {column: min(size - column, lanes) for column in range(0, size, lanes)}
    sums = {column: code.variable(head.filled(0, lanes)) for column in columns}
    largest, total = code.variable(head.lowest(lanes)), code.variable(head.filled(0, lanes))
    block = code.local_array(head.queries.layout.dtype, _BLOCK)

    def terms(key: Index) -> list[Value]:
        rows = (Row(x.pointer + query * x.strides[1], x.strides[0]) for x in head.terms)
        return [row.load(key, lanes, length - key) for row in rows]

    for first in code.loop(0, length, _BLOCK):
        count, before = (length - first).at_most(_BLOCK), largest.value
        for i in code.loop(0, count, lanes):
            logits = math.evaluate(
                code, op.logits, [_scores(head, query, first + i), *terms(first + i)], lanes
            )
            logits = code.first_lanes(count - i, lanes).select(logits, -inf)
            (block + i).store(logits)
            largest.value = largest.value.at_least(logits)
        largest.value = largest.value.all_reduce(Value.at_least)
        shrink = math.exp_of_negative(before - largest.value)
        for each in (total, *sums.values()):
            each.value *= shrink
        for i in code.loop(0, count, lanes):
            logits = (block + i).load(lanes)
            powers = math.exp_of_negative(logits - largest.value)
            total.value += powers
            if op.factor:
                powers *= math.evaluate(code, op.factor, [logits, *terms(first + i)], lanes)
            (block + i).store(powers)
        for i in code.loop(0, count):
            power, row = (block + i).load(lanes, stride=0), row_of(head.values, first + i)
            for column, each in sums.items():
                each.value = power.fma(row.load(column, lanes, columns[column]), each.value)
    scale, rows = 1 / total.value.all_reduce(operator.add), head.result_rows(query)
    for column, each in sums.items():
        head.ctx.store(each.value * scale, rows, column, columns[column])


def _scores(head: Head, query: Index, first: Index) -> Value:
    """Of a vector of keys. Past the last key, that one is repeated."""
    code, lanes, (length, size) = head.code, head.ctx.lanes, head.keys.shape
    partial, own = code.local_array(head.queries.layout.dtype, lanes * lanes), row_of(head.queries, query)
    for i in code.loop(0, lanes):
        row, total = row_of(head.keys, code.minimum(first + i, length - 1)), head.filled(0, lanes)
        for column in range(0, dims.fixed(size), lanes):
            count = min(dims.fixed(size) - column, lanes)
            total = own.load(column, lanes, count).fma(row.load(column, lanes, count), total)
        (partial + i * lanes).store(total)
    return lane_sums([(partial + i * lanes).load(lanes) for i in range(lanes)], lanes)[0]
