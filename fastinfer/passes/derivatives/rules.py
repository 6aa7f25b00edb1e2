"""The derivative of each primitive, but for those of loops, which `sweeps.py` follows itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from string import ascii_letters
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.derivatives import scalars, windows
from fastinfer.passes.derivatives.layouts import cropped, placed, replaced, unview
from fastinfer.passes.derivatives.parts import by_parts
from fastinfer.util.record import Record

# Of the primitive, its result y, the number of an operand, and a tangent or cotangent.
Step = Callable[[Any, Tensor, int, Tensor], Tensor]


class Rule(Record):
    """The sweeps broadcast or sum what a step gives to the right shape, and cast it."""

    push: Step  # from the tangent of one operand to its share of the tangent of y
    pull: Step  # from the cotangent of y to its share of the cotangent of one operand


def operands_that_count(y: Tensor) -> list[int]:
    """The numbers of the operands by which the derivative of `y` may be other than zero."""
    if not y.is_float or (isinstance(y.op, p.Elementwise) and y.op.function in scalars.FLAT):
        return []
    return [i for i, x in enumerate(y.inputs) if x.is_float and (i or not isinstance(y.op, p.Annotation))]


def _symmetric(step: Step) -> Rule:
    return Rule(step, step)


def _unchanged(op: p.Primitive, y: Tensor, i: int, change: Tensor) -> Tensor:
    return change


def _linear(op: p.Primitive, y: Tensor, i: int, tangent: Tensor) -> Tensor:
    """The primitive itself, with the tangent in place of an operand."""
    return y.with_inputs((*y.inputs[:i], tangent, *y.inputs[i + 1 :]))


def _elementwise(op: p.Elementwise, y: Tensor, i: int, change: Tensor) -> Tensor:
    slope = scalars.PARTIALS[op.function][i](y, *y.inputs)
    if (
        isinstance(slope, Tensor) and slope.is_static and slope.shape == y.shape[-1:]
    ):  # such as a BatchNormalization's
        return by_parts(scalars.times, change, [slope])
    return scalars.times(change, slope, op.function in scalars.UNBOUNDED)


def _slopes(op: p.Slopes, y: Tensor, i: int, change: Tensor) -> Tensor:
    def step(change: Tensor, *operands: Tensor) -> Tensor:
        return scalars.times(change, op.partials[i - 1](*operands))

    return by_parts(step, change, [y, *y.inputs[1:]])


def _corner_of_part(op: p.Concat, y: Tensor, i: int) -> dims.Shape:
    return replaced([0] * y.rank, op.axis, sum(x.shape[op.axis] for x in y.inputs[:i]))


def _push_product(op: p.MatMul | p.Conv, y: Tensor, i: int, tangent: Tensor) -> Tensor:
    """A bias joins a product only in later passes."""
    a, b = y.inputs
    return y.with_inputs((a, tangent) if i else (tangent, b))


def _pull_matmul(op: p.MatMul, y: Tensor, i: int, g: Tensor) -> Tensor:
    a, b = y.inputs
    if i == 0:
        return ops.matmul(g, ops.move_axis(b, -1, -2))
    if b.rank == 2:
        a, g = ops.reshape(a, (-1, a.shape[-1])), ops.reshape(g, (-1, g.shape[-1]))
    return ops.matmul(ops.move_axis(a, -1, -2), g)


def _pull_conv(op: p.Conv, y: Tensor, i: int, g: Tensor) -> Tensor:
    x, kernel = y.inputs
    return (windows.pull_to_kernel if i else windows.pull_to_image)(op, x, kernel, g)


def _shares(op: p.Reduce, y: Tensor) -> Tensor | float:
    """The derivative of a reduction by each element. Equal extremes share theirs evenly."""
    [x], axes = y.inputs, range(-op.count, 0)
    if op.kind == "sum":
        return 1
    if op.kind == "prod":
        return ops.reshape(
            _product_of_others(ops.reshape(x, (*y.shape, dims.size(x.shape[y.rank :])))), x.shape
        )
    hits = ops.cast(ops.equal(x, ops.reshape(y, (*y.shape, *[1] * op.count))), x.dtype)
    return hits / ops.reduce("sum", hits, axes, keepdims=True)


def _product_of_others(x: Tensor) -> Tensor:
    """For each element of the last axis. It does not divide, since an element may be zero."""
    positions = ops.arange(x.shape[-1])
    is_itself = ops.equal(ops.expand_dims(positions, 1), positions)
    return ops.reduce("prod", ops.where(is_itself, 1, ops.expand_dims(x, -2)), [-1])


def _push_reduce(op: p.Reduce, y: Tensor, i: int, tangent: Tensor) -> Tensor:
    return ops.reduce("sum", scalars.times(tangent, _shares(op, y)), range(-op.count, 0))


def _pull_reduce(op: p.Reduce, y: Tensor, i: int, g: Tensor) -> Tensor:
    spread = ops.broadcast_to(ops.reshape(g, (*y.shape, *[1] * op.count)), y.inputs[0].shape)
    return scalars.times(spread, _shares(op, y))


def _softmax(op: p.Softmax, y: Tensor, i: int, change: Tensor) -> Tensor:
    return (change - ops.reduce("sum", change * y, [-1], keepdims=True)) * y


def _standardize(op: p.Standardize, y: Tensor, i: int, change: Tensor) -> Tensor:
    def mean(x: Tensor) -> Tensor:
        return ops.mean(x, [-1], keepdims=True)

    [x], along_y = y.inputs, mean(change * y)
    if op.centred:
        x, change = x - mean(x), change - mean(change)
    return (change - y * along_y) * (1 / ops.sqrt(mean(x * x) + op.epsilon))


def _pull_gather(op: p.Gather, y: Tensor, i: int, g: Tensor) -> Tensor:
    """The product of `g` with the one-hot encoding of the indices."""
    table, indices = y.inputs
    length, letters = table.shape[op.axis], ascii_letters[: y.rank]
    varying = [axis for axis, size in enumerate(indices.shape) if size != 1 or axis == op.axis]
    picks = ops.reshape(ops.cast(indices, "int64"), (*(indices.shape[axis] for axis in varying), 1))
    hits = ops.cast(ops.equal(ops.clip(picks, 0, length - 1), ops.arange(length)), g.dtype)
    of_hits = "".join(letters[axis] for axis in varying) + "Z"
    of_table = "".join(
        "Z" if axis == op.axis else letters[axis] * (size != 1) for axis, size in enumerate(table.shape)
    )
    return ops.reshape(ops.einsum(f"{letters},{of_hits}->{of_table}", g, hits), table.shape)


RULES: dict[type[p.Primitive], Rule] = {
    p.Reshape: Rule(_linear, lambda op, y, i, g: ops.reshape(g, y.inputs[0].shape)),
    p.View: Rule(_linear, lambda op, y, i, g: unview(g, op, y.inputs[0].shape)),
    p.Concat: Rule(
        lambda op, y, i, tangent: placed(tangent, _corner_of_part(op, y, i), y.shape),
        lambda op, y, i, g: cropped(g, _corner_of_part(op, y, i), y.inputs[i].shape),
    ),
    p.Pad: Rule(
        lambda op, y, i, tangent: replace(y, op=p.Pad(op.before, 0), inputs=(tangent,)),
        lambda op, y, i, g: cropped(g, op.before, y.inputs[0].shape),
    ),
    p.Elementwise: _symmetric(_elementwise),
    p.MatMul: Rule(_push_product, _pull_matmul),
    p.Conv: Rule(_push_product, _pull_conv),
    p.Reduce: Rule(_push_reduce, _pull_reduce),
    p.Softmax: _symmetric(_softmax),
    p.Standardize: _symmetric(_standardize),
    p.Gather: Rule(_linear, _pull_gather),
    p.CumSum: Rule(_linear, lambda op, y, i, g: ops.flip(ops.cumsum(ops.flip(g, -1), -1), -1)),
    p.Require: _symmetric(_unchanged),
    p.Check: _symmetric(_unchanged),
    p.Slopes: _symmetric(_slopes),
    p.Pooled: Rule(
        lambda op, y, i, tangent: windows.push_pooling(op, y, y.inputs[1], tangent),
        lambda op, y, i, g: windows.pull_pooling(op, y, y.inputs[1], g),
    ),
}
