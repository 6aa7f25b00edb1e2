"""Folding a per-channel `x * scale + shift` into the weights of a matmul or convolution.

That is how biases, BatchNormalization, Normalization and Rescaling come to cost nothing.
"""

from __future__ import annotations

from dataclasses import replace

from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph, layers_of
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.guards import Guards
from fastinfer.util.record import Record

# Folded before a matmul, x * scale and shift cancel only after the sum, which loses log2(shift) bits of
# a normalised input. Inputs such as timestamps, whose mean is thousands of deviations, would lose most.
_LARGEST_SHIFT = 8
_LARGEST_SCALE = 2.0**80  # beyond it, or below its inverse, a scaled weight could leave float32's range


class _Affine(Record):
    """x * scale + shift, where each is static with one value for each channel or for all, or absent."""

    x: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None

    def of(self, inner: _Affine) -> _Affine:
        scale = self.scale if inner.scale is None else _times(inner.scale, self.scale)
        return _Affine(inner.x, scale, _plus(_times(inner.shift, self.scale), self.shift))


def fold_affine_after(graph: Graph, guards: Guards) -> Graph:
    """Rewrites (x W + b) s + t as x (W s) + (b s + t), if nothing else reads x W + b."""
    users = graph.users()

    def rule(y: Tensor, original: Tensor) -> Tensor | None:
        affine = _as_affine(y)
        if affine is None or not is_linear(affine.x):
            return None
        if len(users[original.inputs[y.inputs.index(affine.x)]]) > 1:
            return None
        if affine.scale is not None and not guards.assume(abs(affine.scale) < _LARGEST_SCALE):
            return None
        x, weights, bias = _operands(affine.x)
        bias = _plus(_times(bias, affine.scale), affine.shift)
        return _linear(affine.x, x, _times(weights, affine.scale), bias, layers_of(affine.x, y))

    return graph.rebuild(rule)


def fold_affine_before(graph: Graph, guards: Guards) -> Graph:
    """Rewrites (x s + t) W + b as x (s W) + (t W + b), if t is small and only products read x s + t."""
    users = graph.users()

    def takes_fold(y: Tensor | None) -> bool:
        return y is not None and is_linear(y) and not (isinstance(y.op, p.Conv) and y.op.groups > 1)

    def rule(y: Tensor, original: Tensor) -> Tensor | None:
        if not takes_fold(y) or not all(map(takes_fold, users[original.inputs[0]])):
            return None
        x, weights, bias = _operands(y)
        affine = _Affine(x)
        folded: list[Tensor] = []
        while (inner := _as_affine(affine.x)) is not None:
            folded.insert(0, affine.x)
            affine = affine.of(inner)
        bounds = [(affine.scale, _LARGEST_SCALE), (affine.shift, _LARGEST_SHIFT)]
        if not folded or not all(
            guards.assume(abs(part) < bound) for part, bound in bounds if part is not None
        ):
            return None
        if affine.scale is not None and not guards.assume(
            ops.equal(affine.scale, 0) | (abs(affine.scale) > 1 / _LARGEST_SCALE)
        ):
            return None
        if affine.shift is not None:
            terms = ops.cast(weights, "float64") * ops.cast(ops.expand_dims(affine.shift, -1), "float64")
            bias = _plus(bias, ops.cast(ops.reduce("sum", terms, range(weights.rank - 1)), y.dtype))
        scale = None if affine.scale is None else ops.expand_dims(affine.scale, -1)
        return _linear(y, affine.x, _times(weights, scale), bias, layers_of(*folded, y))

    return graph.rebuild(rule)


def _as_affine(y: Tensor) -> _Affine | None:
    if not isinstance(y.op, p.Elementwise) or len(y.inputs) != 2 or not y.is_float or y.is_static:
        return None
    x_is_first = not y.inputs[0].is_static
    x, other = y.inputs if x_is_first else y.inputs[::-1]
    if not other.is_static or set(other.shape[:-1]) - {1} or x.shape != y.shape:
        return None
    other = ops.reshape(other, (-1,))
    match y.op.function:
        case "add":
            return _Affine(x, shift=other)
        case "multiply":
            return _Affine(x, scale=other)
        case "subtract":
            return _Affine(x, shift=-other) if x_is_first else _Affine(x, ops.constant([-1], y.dtype), other)
        case "divide" if x_is_first:
            return _Affine(x, scale=1 / other)
    return None


def is_linear(y: Tensor) -> bool:
    """A product with weights that are known at load time."""
    if not isinstance(y.op, p.Conv | p.MatMul) or not y.is_float or y.is_static:
        return False
    return y.inputs[1].is_static and (isinstance(y.op, p.Conv) or y.inputs[1].rank == 2)


def _operands(y: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    return y.inputs[0], y.inputs[1], y.inputs[2] if len(y.inputs) > 2 else None


def _linear(
    like: Tensor, x: Tensor, weights: Tensor | None, bias: Tensor | None, layers: tuple[str, ...]
) -> Tensor:
    assert weights is not None
    operands = (x, weights) if bias is None else (x, weights, ops.broadcast_to(bias, like.shape[-1:]))
    return replace(like, inputs=operands, layers=layers)


def _times(x: Tensor | None, scale: Tensor | None) -> Tensor | None:
    return x if x is None or scale is None else x * scale


def _plus(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b
