"""The test of whether each row of a batch is computed without a look at the others."""

from __future__ import annotations

from fastinfer.graph import primitives as p
from fastinfer.graph.dims import BATCH, DRAW, Dim, symbols_in
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor


def rows_are_independent(graph: Graph) -> bool:
    """Whether a batch may be cut anywhere. The test is cautious: when in doubt, it says no.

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
    if isinstance(x.op, p.Scan | p.History | p.Final | p.Check):
        return True  # they pass on what their operands, or the loop's body, have been tested for
    batched = [y.shape if _has_rows(y) else None for y in x.inputs]
    if _varies(*x.op.sizes()):
        return False
    return x.op.keeps_axis(0, x.shape, batched) if _has_rows(x) else not any(batched)
