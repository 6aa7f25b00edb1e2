"""Wide encodings of a few ids, such as a bag of words, without a vector for each id."""

from __future__ import annotations

import math
import operator
from functools import reduce

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph, substituted
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.bags import PAIRWISE, Bag, Segment, find_bags, sole_bag, width
from fastinfer.passes.fold import is_linear
from fastinfer.passes.guards import Guards
from fastinfer.passes.simplify import lift_requirements

_FEW_IDS = 4  # their vectors are as quick to build and add up as anything else
_SHORT_SUM = 256  # a longer one is in float64, or the rounding errors of a repeated id would add up
_TYPICAL_COUNT = 64  # stands in for a number of ids that only the call knows
_PER_ELEMENT = 8  # the cost of writing an element and reading it back, in multiply-adds
_PER_SORTED_ID = 3000
_LARGEST_SHIFT = 32  # it cancels only after the sum, which loses log2(shift) bits of that one term


def gather_encodings(graph: Graph, guards: Guards) -> Graph:
    """Turns encoding(ids) W into the sum of the rows `ids` of W. For other readers, it counts the ids."""
    found = find_bags(graph)
    if not found:
        return graph
    rebuilt: dict[Tensor, Tensor] = {}

    def rule(y: Tensor, original: Tensor) -> Tensor:
        new = None
        if isinstance(y.op, p.MatMul) and is_linear(y) and original.inputs[0] in found:
            new = _product(found[original.inputs[0]], y.inputs[1], guards)
            new = None if new is None else sum(y.inputs[2:], start=new)
        elif isinstance(y.op, p.Reduce) and (bag := sole_bag(found.get(original))):
            new = _counted(bag, y.dtype)
        # Bags are made of the old graph's tensors, some of which have been replaced since.
        rebuilt[original] = y if new is None else substituted(new, rebuilt)
        return rebuilt[original]

    return lift_requirements(graph.rebuild(rule))


def _product(segments: list[Segment], matrix: Tensor, guards: Guards) -> Tensor | None:
    if not _is_cheaper([x for x in segments if isinstance(x, Bag)], dims.fixed(matrix.shape[1])):
        return None
    bags, tables, shifts = list[Bag](), list[Tensor](), list[Tensor]()
    dense, dense_rows, start = list[Tensor](), list[Tensor](), 0
    for segment in segments:
        rows = ops.slice_axis(matrix, 0, start, start := start + width(segment))
        if not isinstance(segment, Bag):
            dense.append(segment)
            dense_rows.append(rows)
            continue
        bags.append(segment.summable())
        tables.append(rows if segment.scale is None else rows * _column(segment.scale, matrix.dtype))
        if segment.shift is not None:
            if not guards.assume(abs(segment.shift) < _LARGEST_SHIFT):
                return None
            shifts.append(
                ops.reduce("sum", ops.cast(rows, "float64") * _column(segment.shift, "float64"), [0])
            )
    table = ops.concat(tables, 0)
    # In the product, a weight that is not finite spoils the rows without its id too: 0 * inf is NaN.
    if not guards.assume(abs(table) < math.inf):
        return None
    terms = [_sum_of_rows(bags, table)]
    if dense:
        terms.append(ops.matmul(ops.concat(dense, -1), ops.concat(dense_rows, 0)))
    if shifts:
        terms.append(ops.cast(reduce(operator.add, shifts), matrix.dtype))
    return reduce(operator.add, terms)


def _column(vector: Tensor, dtype: str) -> Tensor:
    return ops.expand_dims(ops.cast(vector, dtype), -1)


def _is_cheaper(bags: list[Bag], units: int) -> bool:
    """Whether gathering costs less than counting the ids and multiplying whole vectors."""
    gathered = whole = 0
    for bag in bags:
        size = bag.ids.shape[-1]
        count = size if isinstance(size, int) else _TYPICAL_COUNT
        gathered += count * units * _PER_ELEMENT
        if bag.counts_once:
            gathered += count * (
                count * _PER_ELEMENT if dims.surely_at_least(PAIRWISE, size) else _PER_SORTED_ID
            )
        whole += bag.depth * (count + _PER_ELEMENT + units)
    return gathered <= whole


def _sum_of_rows(bags: list[Bag], table: Tensor) -> Tensor:
    """The weighted sum of the rows that the bags pick from `table`, which has the rows of each in turn."""
    ids, factors, start = [], [], 0
    for bag in bags:
        ids.append(ops.clip(bag.ids, 0, bag.depth - 1) + start)
        weights = ops.cast(1 if bag.weights is None else bag.weights, table.dtype)
        factors.append(ops.where(bag.is_valid, weights, 0))
        start += bag.depth
    rows = ops.gather(table, ops.concat(ids, -1)) * ops.expand_dims(ops.concat(factors, -1), -1)
    if rows.shape[-2] == 1:
        return ops.squeeze(rows, -2)
    rows = rows if dims.surely_at_least(_SHORT_SUM, rows.shape[-2]) else ops.cast(rows, "float64")
    return ops.cast(ops.reduce("sum", rows, [-2]), table.dtype)


def _counted(bag: Bag, dtype: str) -> Tensor | None:
    if dims.surely_at_least(_FEW_IDS, bag.ids.shape[-1]):
        return None
    if bag.weights is None or bag.weights.dtype == "uint32":  # the dtype of counts
        counts = _counted_by_digits(bag)
        return ops.cast(ops.minimum(counts, 1) if bag.counts_once else counts, dtype)
    return None if bag.ids.rank == 1 or bag.ids.loop or bag.weights.loop else _added_in_turn(bag, dtype)


def _counted_by_digits(bag: Bag) -> Tensor:
    """The count of each id [high, low], as the product of one-hot encodings of its two digits."""
    bits = bag.depth.bit_length() // 2
    base, highs = 1 << bits, dims.ceil_div(bag.depth, 1 << bits)
    high, low = ops.elementwise("shift_right", bag.ids, bits), bag.ids & base - 1
    has_high = ops.equal(ops.expand_dims(high, -2), ops.expand_dims(ops.arange(highs), -1))
    has_low = ops.cast(ops.equal(ops.expand_dims(low, -1), ops.arange(base)), "float32")
    if bag.weights is not None:
        has_low = has_low * _column(bag.weights, "float32")
    counts = ops.matmul(ops.cast(has_high, "float32"), has_low)
    return ops.slice_axis(ops.reshape(counts, (*bag.ids.shape[:-1], highs * base)), -1, 0, bag.depth)


def _added_in_turn(bag: Bag, dtype: str) -> Tensor:
    """The encoding, summed in a loop: a product would spread a weight that is not finite to other ids."""
    assert bag.weights is not None

    def step(current: list[Tensor], totals: list[Tensor]) -> list[Tensor]:
        ids, weights = (ops.expand_dims(x, -1) for x in current)
        return [totals[0] + ops.where(ops.equal(ids, ops.arange(bag.depth)), weights, 0)]

    sequences = [ops.move_axis(x, -1, 1) for x in (bag.ids, ops.cast(bag.weights, dtype))]
    return ops.final(ops.scan(step, sequences, [ops.full((*bag.ids.shape[:-1], bag.depth), 0, dtype)])[0])
