"""Finds, in traced code, the forms that the built-in layers are lowered to, so that it runs as fast.

Each rule is exact in real numbers. They run before `simplify`, which would move the reshapes that they read.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from operator import mul, truediv

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.guards import Guards
from fastinfer.passes.simplify import lift_requirements, permutation, scalar_value, share_equal
from fastinfer.util.record import Record

_DEEPEST_PRODUCT = 3  # levels of multiplications in which a normalization is looked for


def recognize(graph: Graph, guards: Guards) -> Graph:
    graph = share_equal(graph, guards)  # so that a pattern can ask for the same tensor twice
    users = graph.users()

    def rule(y: Tensor, original: Tensor) -> Tensor | None:
        if y.is_static or not y.is_float:
            return None
        rules = [_softmax, _normalization, _expanded_normalization]
        if all(len(users[x]) == 1 for x in original.inputs if not x.is_static):
            rules += [_unflattened_product, _flat_bias, _transposed_product]
        found = next((x for each in rules if (x := each(y)) is not None), None)
        return found if found is not None and found.shape == y.shape else None

    return lift_requirements(graph.rebuild(rule))  # new arithmetic states its conditions on sizes again


# Products


def _unflattened_product(y: Tensor) -> Tensor | None:
    """reshape(reshape(x, [-1, k]) W) is x W. That is how `tensordot` and Dense treat leading axes."""
    if not isinstance(y.op, p.Reshape) or not isinstance((product := y.inputs[0]).op, p.MatMul):
        return None
    x, *others = product.inputs
    if (x.rank, others[0].rank) != (2, 2) or y.rank < 3 or y.shape[-1] != product.shape[-1]:
        return None
    shape = (*y.shape[:-1], x.shape[-1])
    while x.shape != shape and isinstance(x.op, p.Reshape):
        x = x.inputs[0]
    return replace(product, inputs=(x, *others), shape=y.shape) if x.shape == shape else None


def _flat_bias(y: Tensor) -> Tensor | None:
    """reshape(x W) + b is reshape(x W + flat b), if b covers the axes that the last one is split into."""
    if (terms := _operands(y, "add")) is None:
        return None
    split, bias = terms[::-1] if terms[0].is_static else terms
    if not (isinstance(split.op, p.Reshape) and isinstance((product := split.inputs[0]).op, p.MatMul)):
        return None
    is_whole = bias.shape == split.shape[-bias.rank :] and dims.size(bias.shape) == product.shape[-1]
    if not (bias.is_static and bias.rank > 1 and is_whole):
        return None
    return replace(split, inputs=(product + ops.reshape(bias, [-1]),))


def _transposed_product(y: Tensor) -> Tensor | None:
    """(a b)' = b' a', for attention's scores, which an einsum may give with the keys first."""
    if permutation(y) != [*range(y.rank - 2), y.rank - 1, y.rank - 2] or y.rank < 3:
        return None
    product = y.inputs[0]
    if not isinstance(product.op, p.MatMul) or any(x.is_static or x.rank != y.rank for x in product.inputs):
        return None
    return replace(
        product, inputs=tuple(ops.move_axis(x, -1, -2) for x in product.inputs[::-1]), shape=y.shape
    )


# Softmax and normalization


class _Spread(Record):
    """A statistic: the mean square of `x`, or of its deviation from the mean if it is `centred`."""

    x: Tensor
    axes: list[int]
    centred: bool


def _softmax(y: Tensor) -> Tensor | None:
    """Finds e / sum(e), where e = exp(x - max(x))."""
    powers, total = _operands(y, "divide") or (None, None)
    if powers is None or total is None or not (exponent := _operands(powers, "exp")):
        return None
    x, top = _operands(exponent[0], "subtract") or (None, None)
    if x is None or top is None or not (axes := _reduced_axes(top, "max", x)):
        return None
    is_kept = top.shape == total.shape == _kept_shape(x, axes)
    return ops.softmax(x, axes) if is_kept and _reduced_axes(total, "sum", powers) == axes else None


def _normalization(y: Tensor) -> Tensor | None:
    """Finds (x - mean) / sqrt(variance + epsilon) or x / sqrt(mean square + epsilon), among any factors."""
    if not (_operands(y, "multiply") or _operands(y, "divide")):
        return None
    for root, is_divisor in _factors(y):
        radicand = _radicand(root, is_divisor)
        terms = None if radicand is None else _operands(_unreshaped(radicand), "add")
        for square, small in (terms, terms[::-1]) if terms else ():
            epsilon, spread = _number(small), _spread(square)
            if (
                epsilon is None
                or epsilon < 0
                or not spread
                or root.shape != _kept_shape(spread.x, spread.axes)
            ):
                continue
            factors = _factors(y, [spread.x])
            value = next((x for x, divides in factors if not divides and _is_scaled(x, spread)), None)
            if value is not None and (root, is_divisor) in factors:
                factors.remove((value, False))
                factors.remove((root, is_divisor))
                normal = ops.standardize(spread.x, spread.axes, epsilon, spread.centred)
                rest = [(x, divides) for x, divides in factors if x.rank or _number(x) != 1]
                return reduce(lambda z, each: (truediv if each[1] else mul)(z, each[0]), rest, normal)
    return None


def _expanded_normalization(y: Tensor) -> Tensor | None:
    """x s + (b - mean s) is (x - mean) s + b. `tf.nn.batch_normalization` writes it so."""
    scaled, shift = _operands(y, "add") or (y, y)
    x, scale = _operands(scaled, "multiply") or (y, y)
    if x is y:
        return None
    offset: Tensor | None = None
    if difference := _operands(shift, "subtract"):
        offset, shift = difference
    elif total := _operands(shift, "add"):
        shift, offset = total
    mean, again = _operands(shift, "multiply") or (y, y)
    if not difference:
        [mean] = _operands(mean, "negative") or [y]
    if again is not scale or not _mean_axes(mean, x):
        return None
    normal = _normalization((x - mean) * scale)
    return normal if normal is None or offset is None else normal + offset


def _factors(y: Tensor, whole: Collection[Tensor] = (), depth: int = 0) -> list[tuple[Tensor, bool]]:
    """The factors of `y`, and whether each divides. Those that are `whole` or static are not taken apart."""
    quotient = _operands(y, "divide")
    pair = quotient or _operands(y, "multiply")
    if not pair or y in whole or y.is_static or depth == _DEEPEST_PRODUCT:
        return [(y, False)]
    left, right = (_factors(x, whole, depth + 1) for x in pair)
    return left + [(x, divides != bool(quotient)) for x, divides in right]


def _radicand(root: Tensor, is_divisor: bool) -> Tensor | None:
    """`v`, if the factor amounts to 1 / sqrt(v)."""
    if is_divisor and (operands := _operands(root, "sqrt")):
        return operands[0]
    operands = _operands(root, "power")
    return operands[0] if operands and _number(operands[1]) == (0.5 if is_divisor else -0.5) else None


def _spread(v: Tensor) -> _Spread | None:
    v = _unreshaped(v)
    if (bounded := _operands(v, "maximum")) and _number(bounded[1]) == 0:
        v = _unreshaped(bounded[0])
    # The variance is also mean(d * d) - mean(d) ** 2, where d is x or x - mean(x).
    difference = _operands(v, "subtract")
    if (found := _mean_of(difference[0] if difference else v)) is None:
        return None
    squares, axes = found
    if (d := _squared(squares)) is None:
        return None
    if difference:
        mean = _squared(_unreshaped(difference[1]))
        if mean is None or _mean_axes(mean, d) != axes or difference[0].shape != difference[1].shape:
            return None
    x = _uncentred(d, axes)
    return _Spread(d, axes, bool(difference)) if x is None else _Spread(x, axes, True)


def _is_scaled(value: Tensor, spread: _Spread) -> bool:
    """Whether `value` is what a normalization by that statistic divides."""
    return (_uncentred(value, spread.axes) if spread.centred else value) is spread.x


def _uncentred(d: Tensor, axes: list[int]) -> Tensor | None:
    """`x`, if `d` is x - mean(x)."""
    x, mean = _operands(d, "subtract") or (d, d)
    return x if x is not d and _mean_axes(mean, x) == axes and mean.shape == _kept_shape(x, axes) else None


def _squared(y: Tensor) -> Tensor | None:
    pair = _operands(y, "multiply")
    return pair[0] if pair and pair[0] is pair[1] else None


def _mean_of(y: Tensor) -> tuple[Tensor, list[int]] | None:
    """The tensor that `y` is the mean of, and the axes of that mean."""
    total, _ = _operands(_unreshaped(y), "divide") or (y, y)
    if not isinstance((total := _unreshaped(total)).op, p.Reduce):
        return None
    moved = total.inputs[0]
    x = moved if permutation(moved) is None else moved.inputs[0]
    return (x, axes) if (axes := _mean_axes(y, x)) else None


def _mean_axes(y: Tensor, x: Tensor) -> list[int]:
    """The axes over which `y`, in any shape, is the mean of `x`. None of them if it is not."""
    total, count = _operands(_unreshaped(y), "divide") or (y, y)
    axes = _reduced_axes(total, "sum", x) if total is not y else []
    return axes if axes and _number(count) == dims.size(x.shape[axis] for axis in axes) else []


def _reduced_axes(y: Tensor, kind: str, x: Tensor) -> list[int]:
    y = _unreshaped(y)
    if not isinstance(y.op, p.Reduce) or y.op.kind != kind:
        return []
    moved, count = y.inputs[0], y.op.count
    order = list(range(x.rank)) if moved is x else permutation(moved) if moved.inputs == (x,) else None
    return sorted(order[-count:]) if order and order[:-count] == sorted(order[:-count]) else []


def _kept_shape(x: Tensor, axes: list[int]) -> dims.Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _operands(y: Tensor, function: str) -> tuple[Tensor, ...] | None:
    return y.inputs if isinstance(y.op, p.Elementwise) and y.op.function == function else None


def _unreshaped(y: Tensor) -> Tensor:
    while isinstance(y.op, p.Reshape):
        y = y.inputs[0]
    return y


def _number(y: Tensor) -> float | None:
    """The value of a scalar constant, also after a cast to floats."""
    return None if y.rank else scalar_value(y.inputs[0] if _operands(y, "cast") else y)
