"""Makes one kernel of each attention."""

from __future__ import annotations

from fastinfer.cpu.primitives import Attend
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph, substituted
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.attention import Attention
from fastinfer.passes.fuse import copy
from fastinfer.passes.guards import Guards
from fastinfer.passes.simplify import share_equal, simplify

_FEATURES = range(1, 257)  # of a head. A block of queries and one of results are on the stack
_FEW_SCORES = 64  # so many fill too few lanes to pay for transposing the queries and the results


def attend(graph: Graph, guards: Guards) -> Graph | None:
    users = graph.users()
    found = {y: x for y in graph.tensors() if (x := Attention.at(y, users)) and _suits(x)}
    new: dict[Tensor, Tensor] = {}

    def rule(y: Tensor, original: Tensor) -> Tensor:
        new[original] = substituted(_kernel(found[original], y), new) if original in found else y
        return new[original]

    return share_equal(simplify(graph.rebuild(rule), guards), guards) if found else None


def _suits(x: Attention) -> bool:
    has_features = all(isinstance(y.shape[-1], int) and y.shape[-1] in _FEATURES for y in (x.keys, x.values))
    is_tiny = dims.surely_at_least(_FEW_SCORES, x.queries.shape[-2] * x.keys.shape[-2])
    return (
        has_features
        and not is_tiny
        and all(dims.surely_at_least(y.shape[-2], 1) for y in (x.queries, x.keys))
    )


def _kernel(x: Attention, y: Tensor) -> Tensor:
    # The lanes of a vector run along the queries, so a term that varies both ways is laid out anew.
    swapped = [ops.move_axis(term, -1, -2) for term in x.terms]
    terms = [term if term.is_static or 1 in term.shape[-2:] else copy(term) for term in swapped]
    heads = y.shape[1:-2] if x.queries.rank == y.rank else x.queries.shape[1:-2]
    shape = (*y.shape[:-2][:1], *heads, *y.shape[-2:])
    op = Attend(x.logits, x.hidden, x.factor, x.zeroed)
    result = Tensor(op, (x.queries, x.keys, x.values, *terms), shape, y.dtype, x.layers)
    return result if shape == y.shape else Tensor(p.Reshape(), (result,), y.shape, y.dtype)
