"""Whether each row of a batch is computed without a look at the others."""

from __future__ import annotations

from fastinfer.graph import primitives as p
from fastinfer.graph.dims import BATCH, DRAW, Dim, symbols_in
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor


def rows_are_independent(graph: Graph) -> bool:
    """If so, a batch may be cut anywhere. The test is cautious: when in doubt, it says no.

    Every tensor must either have nothing to do with the batch, or hold the rows in order along axis 0.
    """
    if graph.updates or any(x.shape[:1] != (BATCH,) for x in graph.outputs):
        return False
    for condition in graph.conditions:
        need = condition.requirement
        if _varies(need.left - need.right):
            return False
    return all(map(keeps_rows_apart, graph.tensors()))


def _varies(*sizes: Dim) -> bool:
    return not symbols_in(*sizes).isdisjoint((str(BATCH), str(DRAW)))


def _has_rows(x: Tensor) -> bool:
    return _varies(*x.shape[:1])


def keeps_rows_apart(x: Tensor) -> bool:
    if _varies(*x.shape[1:]) or (_has_rows(x) and _varies(x.shape[0] // BATCH)):
        return False
    op, operands = x.op, list(x.inputs)
    if isinstance(op, p.Scan | p.History | p.Final | p.Check):
        return True  # they pass on what their operands, or the loop's body, have been tested for
    batched = [y for y in operands if _has_rows(y)]
    if batched and not _has_rows(x):
        return False
    if isinstance(op, p.Fused):
        if any(y.rank != x.rank for y in operands[op.arity :] if y in batched):
            return False
        operands, op = operands[: op.arity], op.core or op
    match op:
        case p.Arange(start):
            return not _varies(start, *x.shape)
        case p.View(start, axes, steps) if batched:
            whole = (start[0], axes[0], steps[0], x.shape[0]) == (0, 0, 1, operands[0].shape[0])
            return whole and 0 not in axes[1:] and not _varies(*start)
        case p.View(start, axes, _):
            return not _varies(*start) and (not _has_rows(x) or axes[0] is None)
        case p.Pad(before, _):
            return not _varies(*before) and (not batched or x.shape[0] == operands[0].shape[0])
        case p.Concat(axis):
            return axis > 0 or not batched
        case p.Gather(axis):
            return axis > 0 or operands[0] not in batched
        case p.MatMul():
            return operands[1] not in batched or operands[1].rank > 2
        case p.Conv() | p.SearchSorted():
            return operands[1] not in batched
        case p.Softmax() | p.Standardize() | p.Argsort() | p.CumSum():
            return x.rank > 1 or not batched
    return True
