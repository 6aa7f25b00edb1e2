"""The nodes that a `GradientTape` inside `call` leaves, as in a model that derives forces from an energy."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from fastinfer.formats.tensorflow.graph import Node
from fastinfer.graph import ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.sizes import as_integers, as_sizes, from_sizes
from fastinfer.layers.tensorflow.kernels import kernel
from fastinfer.layers.tensorflow.scope import Scope
from fastinfer.layers.tensorflow.values import Refusal

_SELU_SCALE, _SELU_SCALED_ALPHA = 1.0507009873554805, 1.7580993408473768

# `g` is the incoming gradient, `x` the function's operand and `y` its result, in the order of each node.
_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "EluGrad": lambda g, y: ops.where(y < 0, g * (y + 1), g),
    "ReciprocalGrad": lambda y, g: -g * y * y,
    "Relu6Grad": lambda g, x: ops.where((x > 0) & (x < 6), g, 0),
    "ReluGrad": lambda g, x: ops.where(x > 0, g, 0),
    "RsqrtGrad": lambda y, g: -0.5 * g * y * y * y,
    "SeluGrad": lambda g, y: ops.where(y < 0, g * (y + _SELU_SCALED_ALPHA), g * _SELU_SCALE),
    "SigmoidGrad": lambda y, g: g * y * (1 - y),
    "SoftplusGrad": lambda g, x: g * ops.elementwise("sigmoid", x),
    "SoftsignGrad": lambda g, x: g / ((1 + abs(x)) * (1 + abs(x))),
    "SqrtGrad": lambda y, g: 0.5 * g / y,
    "TanhGrad": lambda y, g: g * (1 - y * y),
}


@kernel(*_SLOPES)
def slope(scope: Scope, node: Node, first: Tensor, second: Tensor) -> Tensor:
    return _SLOPES[node.op](first, second)


@kernel("LeakyReluGrad")
def leaky_slope(scope: Scope, node: Node, g: Tensor, x: Tensor) -> Tensor:
    return ops.where(x > 0, g, g * node.attributes.get("alpha", 0.2))


@kernel("BroadcastGradientArgs")
def broadcast_axes(scope: Scope, node: Node, *shapes: Tensor) -> list[Tensor]:
    """For each of two shapes, the axes to sum over. An open size is never broadcast."""
    sizes = [as_sizes(scope.call, shape) for shape in shapes]
    padded = [[1] * (max(map(len, sizes)) - len(each)) + each for each in sizes]
    return [ops.constant([i for i, n in enumerate(each) if n == 1], shapes[0].dtype) for each in padded]


@kernel("ConcatOffset")
def concat_offsets(scope: Scope, node: Node, axis: Tensor, *shapes: Tensor) -> list[Tensor]:
    sizes = [as_sizes(scope.call, shape) for shape in shapes]
    rank = len(sizes[0])
    along = ops.normal_axis(as_integers(scope.call, axis), rank)
    starts = accumulate((each[along] for each in sizes[:-1]), initial=0)
    return [from_sizes([n if i == along else 0 for i in range(rank)], shapes[0].dtype) for n in starts]


@kernel("DynamicStitch")
def stitch(scope: Scope, node: Node, *operands: Tensor) -> Tensor:
    """Positions come first, and then the values for them. The gradient of a sum makes a shape with it."""
    places, values = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    positions = np.concatenate([np.ravel(as_integers(scope.call, each)) for each in places]).astype("int64")
    last = {position: i for i, position in enumerate(positions.tolist())}
    if sorted(last) != list(range(len(last))):
        raise Refusal("it leaves positions without a value")
    rows = [ops.reshape(x, (-1, *x.shape[each.rank :])) for each, x in zip(places, values, strict=True)]
    return ops.gather(ops.concat(rows, 0), ops.constant([last[i] for i in sorted(last)], "int64"), 0)


@kernel("StridedSliceGrad")
def unslice(
    scope: Scope, node: Node, shape: Tensor, starts: Tensor, stops: Tensor, strides: Tensor, g: Tensor
) -> Any:
    """Zeros around `g`."""
    sizes, first, last = (as_sizes(scope.call, each) for each in (shape, starts, stops))
    if set(as_integers(scope.call, strides)) - {1}:
        raise Refusal("it is implemented only for a step of 1")

    def has(mask: str, i: int) -> bool:
        return bool(node.attributes.get(f"{mask}_mask", 0) >> i & 1)

    items = [i for i in range(len(first)) if has("ellipsis", i) or not has("new_axis", i)]
    gap = next((k for k, i in enumerate(items) if has("ellipsis", i)), len(items))
    before, after = items[:gap], items[gap + 1 :]
    counts: list[Dim] = list(sizes)
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * len(sizes)
    for axis, i in (*enumerate(before), *enumerate(after, len(sizes) - len(after))):
        positions = ops.arange(sizes[axis])
        start = 0 if has("begin", i) and not has("shrink_axis", i) else first[i]
        taken = ops.slice_axis(positions, 0, start, None if has("end", i) else last[i])
        counts[axis] = 1 if has("shrink_axis", i) else taken.shape[0]
        skipped = ops.slice_axis(positions, 0, None, start).shape[0]
        widths[axis] = skipped, sizes[axis] - skipped - counts[axis]
    return ops.pad(ops.reshape(g, counts), widths)
