"""Softmax and normalisation along an axis that is not the last, as in channels-first code."""

from __future__ import annotations

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.guards import Guards
from fastinfer.passes.simplify import permutation, simplify

_NARROWEST = 8  # the last axis must fill much of a vector


def strided_rows(graph: Graph, guards: Guards) -> Graph | None:
    """Spells them out as reductions, whose lanes run along the last axis. Their own kernels would gather."""
    found = [x for x in graph.tensors() if _is_strided(x)]
    if not found:
        return None
    graph = simplify(graph.rebuild(lambda y, old: _spelled_out(y) if old in found else None), guards)
    return strided_rows(graph, guards) or graph  # the transposition has moved on, perhaps to the next


def _is_strided(y: Tensor) -> bool:
    if not isinstance(y.op, p.Softmax | p.Standardize) or y.is_static:
        return False
    order = permutation(y.inputs[0])
    if order is None or order[-1] == y.rank - 1:
        return False
    width = y.inputs[0].inputs[0].shape[-1]
    return not isinstance(width, int) or dims.surely_at_least(width, _NARROWEST)


def _spelled_out(y: Tensor) -> Tensor:
    order, x = permutation(y.inputs[0]), y.inputs[0].inputs[0]
    assert order is not None
    axes = order[-1:]
    if isinstance(y.op, p.Standardize):
        x = x - ops.mean(x, axes, keepdims=True) if y.op.centred else x
        x = x * (1 / ops.sqrt(ops.mean(x * x, axes, keepdims=True) + y.op.epsilon))
    else:
        x = ops.exp(x - ops.reduce("max", x, axes, keepdims=True))
        x = x * (1 / ops.reduce("sum", x, axes, keepdims=True))
    return ops.transpose(x, order)
