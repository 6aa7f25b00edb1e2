"""Makes one kernel of each attention."""

from __future__ import annotations

from dataclasses import replace

from fastinfer.cpu.primitives import Attend
from fastinfer.graph import dims, ops
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.attention import Attention, with_attention
from fastinfer.passes.fuse import copy
from fastinfer.passes.guards import Guards
from fastinfer.passes.simplify import share_equal, simplify

_FEATURES = range(1, 257)  # of a head. A block of queries and one of results are on the stack
_FEW_SCORES = 64  # so many fill too few lanes to pay for transposing the queries and the results


def attend(graph: Graph, guards: Guards) -> Graph | None:
    found = with_attention(graph, _suits)
    return found and share_equal(simplify(found.rebuild(_kernel), guards), guards)


def _suits(y: Tensor) -> bool:
    queries, keys, values = (x.shape for x in y.inputs[:3])
    return (
        all(isinstance(size, int) and size in _FEATURES for size in (keys[-1], values[-1]))
        and all(dims.surely_at_least(length, 1) for length in (queries[-2], keys[-2]))
        and not dims.surely_at_least(_FEW_SCORES, queries[-2] * keys[-2])
    )


def _kernel(y: Tensor, _: Tensor) -> Tensor | None:
    if not isinstance(op := y.op, Attention):
        return None
    # The lanes of a vector run along the queries, so a term that varies both ways is laid out anew.
    swapped = [ops.move_axis(term, -1, -2) for term in y.inputs[3:]]
    terms = [term if term.is_static or 1 in term.shape[-2:] else copy(term) for term in swapped]
    return replace(y, op=Attend(op.logits, op.hidden, op.factor, op.zeroed), inputs=(*y.inputs[:3], *terms))
