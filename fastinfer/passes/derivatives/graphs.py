"""The passes themselves. Each appends to a graph's outputs the derivatives of those that are floats.

A source is what they are taken with respect to: an input, or a tensor that `watching` has returned.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fastinfer.errors import UnsupportedError
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph, failure
from fastinfer.graph.ops.annotations import annotating, distinct
from fastinfer.graph.rows import rows_are_independent
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.derivatives.mapping import mapped
from fastinfer.passes.derivatives.sweeps import pull_back, push_forward, recording_products
from fastinfer.passes.simplify import lift_requirements

_TYPICAL_SIZES: dict[str, int] = defaultdict(lambda: 64)  # stand in for those that only the call knows


def watching(graph: Graph, sources: Sequence[Tensor]) -> tuple[Graph, list[Tensor]]:
    """The first step. Each source becomes a tensor of its own, so that no rule looks past it."""
    if inside := next((x for x in sources if x.loop), None):
        raise UnsupportedError(failure(inside.layers, "it runs within a loop, so it has no one result"))
    watched = {x: x for x in sources}

    def rule(x: Tensor, original: Tensor) -> Tensor | None:
        if isinstance(x.op, p.Scan):
            return recording_products(x)
        if original not in watched:
            return None
        watched[original] = distinct(x)
        return watched[original]

    with annotating():
        return graph.rebuild(rule), [watched[x] for x in sources]


def with_gradients(graph: Graph, sources: Sequence[Tensor], seeds: Sequence[Tensor]) -> Graph:
    """Appends, for each source, the derivative of the sum of all `output * seed`. The seeds are inputs."""
    pairs = [(y, _shaped_like(seed, y)) for y, seed in zip(_floats(graph), seeds, strict=True)]
    return replace(graph, outputs=(*graph.outputs, *pull_back(pairs, sources)))


def with_jacobians(graph: Graph, sources: Sequence[Tensor]) -> Graph:
    """Appends [batch, *row of y, *row of x] for each output y, and within that for each source x."""
    results = _floats(graph)
    # Each mode costs one sweep for each element on its side. Where rows affect each other they differ too,
    # and it is reverse mode that gives what TensorFlow's `batch_jacobian` does.
    if _typical_width(sources) < _typical_width(results) and rows_are_independent(lift_requirements(graph)):
        rows = list(zip(*(_by_forward_mode(results, x) for x in sources), strict=True))
    else:
        rows = [tuple(_by_reverse_mode(y, sources)) for y in results]
    return replace(graph, outputs=(*graph.outputs, *(block for row in rows for block in row)))


def without_annotations(graph: Graph) -> Graph:
    """The last step, once no further derivative is to be taken."""
    return graph.rebuild(lambda x, _: x.inputs[0] if isinstance(x.op, p.Annotation) else None)


def _by_forward_mode(results: Sequence[Tensor], x: Tensor) -> list[Tensor]:
    seed, basis = _basis(x)
    tangents = mapped(push_forward(x, seed, results), {seed: basis}, basis.shape[1])
    return [
        ops.reshape(ops.cast(ops.move_axis(tangent, 1, -1), x.dtype), (*y.shape, *x.shape[1:]))
        for tangent, y in zip(tangents, results, strict=True)
    ]


def _by_reverse_mode(y: Tensor, sources: Sequence[Tensor]) -> list[Tensor]:
    seed, basis = _basis(y)
    cotangents = mapped(pull_back([(y, seed)], sources), {seed: basis}, basis.shape[1])
    return [ops.reshape(each, (*y.shape, *each.shape[2:])) for each in cotangents]


def _basis(x: Tensor) -> tuple[Tensor, Tensor]:
    """A stand-in for a change of `x`, and [batch, element, *row], which changes each element in turn."""
    count = dims.size(x.shape[1:])
    positions = ops.arange(count)
    identity = ops.cast(ops.equal(ops.expand_dims(positions, 1), positions), x.dtype)
    directions = ops.reshape(identity, (count, *x.shape[1:]))
    seed = Tensor(p.Input(-1), (), x.shape, x.dtype)
    return seed, ops.broadcast_to(directions, (x.shape[0], *directions.shape))


def _shaped_like(seed: Tensor, y: Tensor) -> Tensor:
    message = "the gradient that is given for its output has another shape than that output"
    for given, size in zip(seed.shape, y.shape, strict=True):
        if given != size:
            seed = replace(ops.require(seed, given, "==", size, message), layers=y.layers)
    return ops.reshape(seed, y.shape)


def _floats(graph: Graph) -> list[Tensor]:
    return [y for y in graph.outputs if y.is_float]


def _typical_width(tensors: Sequence[Tensor]) -> int:
    return sum(dims.evaluate(dims.size(x.shape[1:]), _TYPICAL_SIZES) for x in tensors)
