"""Joining sibling layers: narrow heads, and the projections of an attention."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph, layers_of
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.attention import Attention
from fastinfer.passes.guards import Guards

_NARROW = 8  # wider heads fill most of a vector by themselves, and joining them only adds copies


def join_heads(graph: Graph, guards: Guards) -> Graph:
    """Makes f(x A) and f(x B) two slices of f(x [A B]), which fills the lanes better and reads x once."""
    families: dict[Hashable, list[Tensor]] = defaultdict(list)
    tensors = graph.tensors()
    projections = {_origin(x) for y in tensors if _is_attention(y) for x in y.inputs[:3]}
    for head in filter(_is_dense, tensors):
        if head in projections or dims.surely_at_least(_NARROW, head.shape[-1]):
            families[head.op, head.inputs[0]].append(head)
    siblings = {head: family for family in families.values() if len(family) > 1 for head in family}
    joined: dict[Tensor, Tensor] = {}  # by the first of each family

    def rule(head: Tensor, original: Tensor) -> Tensor | None:
        if original not in siblings:
            return None
        family = siblings[original]
        if family[0] not in joined:
            weights = [ops.concat(parts, -1) for parts in zip(*(x.inputs[1:] for x in family), strict=True)]
            shape = (*head.shape[:-1], weights[0].shape[-1])
            inputs = (head.inputs[0], *weights)
            joined[family[0]] = replace(head, inputs=inputs, shape=shape, layers=layers_of(*family))
        start = sum(x.shape[-1] for x in family[: family.index(original)])
        return ops.slice_axis(joined[family[0]], -1, start, start + head.shape[-1])

    return graph.rebuild(rule)


def _is_attention(y: Tensor) -> bool:
    return isinstance(y.op, p.Fused) and isinstance(y.op.core, Attention)


def _origin(x: Tensor) -> Tensor:
    while isinstance(x.op, p.View | p.Reshape):
        x = x.inputs[0]
    return x


def _is_dense(x: Tensor) -> bool:
    if not (isinstance(x.op, p.Fused) and x.op.core == p.MatMul() and x.op.arity == len(x.inputs)):
        return False
    return x.inputs[1].is_static and x.inputs[1].rank == 2 and all(y.is_static for y in x.inputs[2:])
