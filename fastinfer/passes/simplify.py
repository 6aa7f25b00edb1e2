"""Rewrites that remove work and change no bit of the result."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Condition, Graph
from fastinfer.graph.ops.layout import view
from fastinfer.graph.oracle import Oracle
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.guards import Guards


def lift_requirements(graph: Graph) -> Graph:
    """Moves each `Require` to the graph's conditions, where it stands in the way of no other pass."""
    conditions = {each.requirement: each for each in graph.conditions}

    def rule(x: Tensor, _: Tensor) -> Tensor | None:
        if not isinstance(x.op, p.Require):
            return None
        conditions.setdefault(x.op, Condition(x.op, x.layers))
        return x.inputs[0]

    return replace(graph.rebuild(rule), conditions=tuple(conditions.values()))


def simplify(graph: Graph, guards: Guards) -> Graph:
    def rule(x: Tensor, _: Tensor) -> Tensor:
        for each in (_fold_scalar, _drop_identity, _merge_layouts, _compute_before_layout):
            if (simpler := each(x)) is not None:
                return simpler
        return x

    # A layout that has moved past arithmetic can merge with the next, and the other way round.
    return graph.rebuild(rule).rebuild(rule)


def share_equal(graph: Graph, guards: Guards) -> Graph:
    """Computes equal tensors once: common subexpression elimination."""
    seen: dict[Hashable, Tensor] = {}

    def rule(x: Tensor, _: Tensor) -> Tensor:
        op = x.op.array.tobytes() if isinstance(x.op, p.Constant) else x.op
        return seen.setdefault((op, x.inputs, x.shape, x.dtype), x)

    return graph.rebuild(rule)


def scalar_value(x: Tensor) -> float | None:
    """The number in a constant of one element."""
    if isinstance(x.op, p.Constant) and x.op.array.size == 1:
        number: float = x.op.array.item()
        return number
    return None


def _fold_scalar(x: Tensor) -> Tensor | None:
    """Arithmetic on scalar constants gives one, which a kernel can then hold in its code."""
    if (
        x.is_static
        and x.inputs
        and set(x.shape) <= {1}
        and all(scalar_value(y) is not None for y in x.inputs)
    ):
        return ops.constant(next(Oracle().values([x])), x.dtype)
    return None


def _drop_identity(x: Tensor) -> Tensor | None:
    """x + 0, x - 0, x * 1 and x / 1 are x."""
    identities = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}
    if isinstance(x.op, p.Elementwise) and x.op.function in identities:
        left, right = x.inputs
        if scalar_value(right) == identities[x.op.function] and left.shape == x.shape:
            return left
    return None


def _merge_layouts(x: Tensor) -> Tensor | None:
    """Two reshapes, views or like paddings in a row are one."""
    if not x.inputs or type(x.op) is not type(x.inputs[0].op):
        return None
    inner = x.inputs[0]
    match x.op, inner.op:
        case p.Reshape(), p.Reshape():
            return inner.inputs[0] if inner.inputs[0].shape == x.shape else replace(x, inputs=inner.inputs)
        case p.Pad(outside, value), p.Pad(inside, inner_value) if value == inner_value:
            before = tuple(a + b for a, b in zip(outside, inside, strict=True))
            return replace(x, op=p.Pad(before, value), inputs=inner.inputs)
        case p.View() as outer, p.View() as first:
            start = list(first.start)
            for position, axis, step in zip(outer.start, first.axes, first.steps, strict=True):
                if axis is not None:
                    start[axis] += position * step
            moves = [
                (None, 1, dim) if axis is None else (first.axes[axis], first.steps[axis] * step, dim)
                for axis, step, dim in zip(outer.axes, outer.steps, x.shape, strict=True)
            ]
            return view(inner.inputs[0], start, moves)
    return None


def _compute_before_layout(x: Tensor) -> Tensor | None:
    """f(transpose(x)) = transpose(f(x)), and likewise for a reshape, so that f can fuse with x's maker.

    It also lets the transpositions around each layer of a channels-first model cancel.
    """
    if not isinstance(x.op, p.Elementwise) or x.is_static:
        return None
    first, *others = (y for y in x.inputs if not y.is_static)
    if not isinstance(first.op, p.Reshape | p.View) or first.shape != x.shape:
        return None
    source = first.inputs[0]
    if any(y.op != first.op or y.shape != x.shape or y.inputs[0].shape != source.shape for y in others):
        return None
    operands = []
    for y in x.inputs:
        if not y.is_static:
            operands.append(y.inputs[0])
        elif set(y.shape) <= {1}:
            operands.append(_as_scalar(y))
        elif (order := permutation(first)) is not None:
            aligned = ops.reshape(y, (1,) * (x.rank - y.rank) + y.shape)
            operands.append(ops.transpose(aligned, [order.index(axis) for axis in range(x.rank)]))
        elif set(y.shape[:-1]) <= {1} and source.shape[-1:] == x.shape[-1:]:
            operands.append(ops.reshape(y, y.shape[-1:]))
        else:
            return None
    if isinstance(first.op, p.View) and permutation(first) is None:
        return None
    computed = replace(x, inputs=tuple(operands), shape=source.shape)
    return replace(first, inputs=(computed,), dtype=x.dtype, layers=x.layers)


def _as_scalar(x: Tensor) -> Tensor:
    value = scalar_value(x)
    return ops.reshape(x, ()) if value is None else ops.constant(value, x.dtype)


def permutation(x: Tensor) -> list[int] | None:
    """The order of the axes, if `x` is a plain transposition."""
    if not isinstance(x.op, p.View) or set(x.op.steps) - {1} or set(x.op.start) - {0}:
        return None
    order, source = [axis for axis in x.op.axes if axis is not None], x.inputs[0]
    is_whole = sorted(order) == list(range(source.rank)) and x.shape == tuple(source.shape[i] for i in order)
    return order if is_whole else None
