"""Operations on numbers that the table lacks, or that have a better lowering in a whole graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastinfer.formats.tensorflow.graph import Node
from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.graph.graph import toposort
from fastinfer.graph.oracle import Oracle
from fastinfer.graph.tensor import DTYPES, Tensor
from fastinfer.layers.activation import functions as activations
from fastinfer.layers.common.fourier import COMPLEX_DTYPES, Complex
from fastinfer.layers.operations.sizes import as_integers, as_sizes, depends_on_values, known_values
from fastinfer.layers.preprocessing.categories import encode
from fastinfer.layers.tensorflow.assertions import Assertion
from fastinfer.layers.tensorflow.kernels import kernel
from fastinfer.layers.tensorflow.scope import Scope
from fastinfer.layers.tensorflow.steps import pick
from fastinfer.layers.tensorflow.text import compare_text, is_text
from fastinfer.layers.tensorflow.values import Refusal, fill_value
from fastinfer.lowering.dtypes import HALVES

_FUSED_CORES = {
    "_FusedConv2D": "Conv2D",
    "_FusedMatMul": "MatMul",
    "_FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
    "FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
}
_CORE_ATTRIBUTES = (
    "data_format", "dilations", "explicit_paddings", "padding", "strides", "transpose_a", "transpose_b",
)  # fmt: skip


@kernel("Const")
def constant(scope: Scope, node: Node) -> Any:
    if node.attributes.get("dtype") in ("resource", "variant"):
        raise Refusal(f"a constant {node.attributes['dtype']} is not implemented")
    array = np.asarray(node.attributes["value"])
    dtype = array.dtype.name
    if array.dtype.kind in "OS":
        return array.astype(object)
    if dtype in COMPLEX_DTYPES:
        return Complex(*(ops.constant(part, COMPLEX_DTYPES[dtype]) for part in (array.real, array.imag)))
    if dtype not in (*DTYPES, *HALVES):
        raise Refusal(f"the dtype {dtype} is not implemented")
    return ops.constant(array, "float32" if dtype in HALVES else dtype)


@kernel("Assert")
def assertion(scope: Scope, node: Node, condition: Tensor, *message: None) -> list[Any]:
    if known_values(condition) not in (True, [True]):
        scope.assertions.append(Assertion(condition, f"the assertion {node.name!r} does not hold"))
    return []


@kernel("CheckNumerics", "CheckNumericsV2")
def check_numerics(scope: Scope, node: Node, x: Tensor) -> Tensor:
    scope.assertions.append(Assertion(abs(x) < math.inf, f"a value is NaN or infinite at {node.name!r}"))
    return x


def _is_less(a: Dim, b: Dim) -> bool | None:
    return True if dims.surely_at_least(b, a + 1) else False if dims.surely_at_least(a, b) else None


def _is_equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if _is_less(a, b) or _is_less(b, a) else None


_ON_SIZES: dict[str, Callable[[Dim, Dim], bool | None]] = {
    "Equal": _is_equal,
    "NotEqual": lambda a, b: None if (is_equal := _is_equal(a, b)) is None else not is_equal,
    "Greater": lambda a, b: _is_less(b, a),
    "GreaterEqual": lambda a, b: _is_less(b, a + 1),
    "Less": _is_less,
    "LessEqual": lambda a, b: _is_less(a, b + 1),
}


@kernel(*_ON_SIZES)
def compare(scope: Scope, node: Node, x: Any, y: Any) -> Any:
    """A comparison of sizes is a constant if it comes out the same for all inputs."""
    if is_text(x) or is_text(y):
        return compare_text(scope, node, x, y)
    are_integers = all(isinstance(each, Tensor) and each.dtype in ("int32", "int64") for each in (x, y))
    if are_integers and not (x.is_static and y.is_static) and not depends_on_values([x, y]):
        sizes = (np.array(as_sizes(scope.call, each), object) for each in (x, y))
        answers = np.array(np.frompyfunc(_ON_SIZES[node.op], 2, 1)(*sizes), object)
        if None not in answers.ravel().tolist():
            return ops.constant(answers, "bool")
    return scope.by_table(node, x, y)


@kernel("Minimum")
def minimum(scope: Scope, node: Node, a: Any, b: Any) -> Any:
    """min(n, max(n, x)) is n. That is how `tf.math.bincount` is told to give n counts."""
    if isinstance(b, Tensor) and b.op == p.Elementwise("maximum") and not (b.is_float or a.rank or b.rank):
        bound = known_values(a)
        if bound is not None and bound == known_values(b.inputs[0]):
            return a
    return scope.by_table(node, a, b)


@kernel("Bincount", "DenseBincount")
def bincount(scope: Scope, node: Node, ids: Tensor, size: Tensor, weights: Tensor) -> Any:
    if depends_on_values(size):
        raise Refusal("unless minlength and maxlength fix it, the shape of its result depends on values")
    ids = ops.reshape(ids, [-1]) if node.op == "Bincount" else ids
    ids = ops.check(ids, ids < 0, "a number to count is negative")
    mode = "multi_hot" if node.attributes.get("binary_output", False) else "count"
    shares = None if 0 in weights.shape or mode == "multi_hot" else ops.reshape(weights, ids.shape)
    return encode(ids, mode, as_integers(scope.call, size), weights.dtype, shares)


@kernel("Tile")
def tile(scope: Scope, node: Node, x: Any, repeats: Tensor) -> Any:
    """A recurrent layer widens its mask so at each step, and a broadcast costs no copy."""
    if isinstance(x, Tensor) and not depends_on_values(repeats):
        pairs = list(zip(x.shape, as_sizes(scope.call, repeats), strict=True))
        if all(1 in pair for pair in pairs):
            return ops.broadcast_to(x, [size * count for size, count in pairs])
    return scope.by_table(node, x, repeats)


@kernel("StridedSlice")
def strided_slice(scope: Scope, node: Node, x: Any, starts: Tensor, stops: Tensor, strides: Tensor) -> Any:
    """The table takes only positions that follow from sizes. This adds `x[:, i]` for any scalar `i`."""
    if not isinstance(x, Tensor) or not depends_on_values(starts):
        return scope.by_table(node, x, starts, stops, strides)

    def has(mask: str, i: int) -> bool:
        return bool(node.attributes.get(f"{mask}_mask", 0) >> i & 1)

    key: list[Any] = []
    picks: list[tuple[int, Tensor]] = []  # a place in the key, and the position to take there
    for i, step in enumerate(as_integers(scope.call, strides)):
        start, stop = _item(starts, i), _item(stops, i)
        if has("ellipsis", i) or has("new_axis", i):
            key.append(... if has("ellipsis", i) else None)
        elif has("shrink_axis", i):
            picks.append((i, start))
            key.append(slice(None))
        else:
            bounds = [None if has("begin", i) else start, None if has("end", i) else stop]
            if depends_on_values(bounds):
                raise Refusal("the bounds of a slice depend on the values of a tensor")
            first, last = as_sizes(scope.call, bounds)
            key.append(slice(first, last, step))
    y = ops.index(x, key)
    axes = [i + y.rank - len(key) if ... in key[:i] else i for i, _ in picks]
    for axis, (_, position) in zip(axes[::-1], picks[::-1], strict=True):
        y = pick(scope, y, axis, position, wraps=True)
    return y


def _item(vector: Tensor, i: int) -> Tensor:
    """`vector[i]`. Of a stack, it is the part itself, which does not depend on the other parts."""
    if isinstance(vector.op, p.Concat) and all(part.shape == (1,) for part in vector.inputs):
        return ops.reshape(vector.inputs[i], ())
    return ops.reshape(vector, ()) if vector.shape == (1,) else ops.index(vector, [i])


@kernel("XlaDynamicUpdateSlice")
def update_slice(scope: Scope, node: Node, x: Tensor, updates: Tensor, starts: Tensor) -> Any:
    """What `keras.ops.slice_update` is traced to."""
    return scope.by_table(node._replace(op="slice_update", attributes={}), x, starts, updates)


@kernel("MaxPoolWithArgmax")
def pool_with_positions(scope: Scope, node: Node, x: Tensor) -> list[Tensor]:
    """A position counts through a whole image, or the whole batch. Of equal pixels, the first is taken."""
    given = node.attributes
    settings = given["ksize"][1:3], given["strides"][1:3]
    padding, image = given["padding"].lower(), x.shape[1:]

    def windows(values: Tensor, fill: float) -> Tensor:
        return ops.patches(values, *settings, (1, 1), padding, fill)

    largest, count = ops.pool("max", x, *settings, padding), dims.size(image)
    places = windows(ops.reshape(ops.arange(count), (1, *image)), -1)
    is_largest = ~(windows(x, -math.inf) < ops.expand_dims(ops.expand_dims(largest, 3), 3)) & (places >= 0)
    first = ops.reduce("min", ops.where(is_largest, places, ops.cast(count, "int64")), [3, 4])
    if given.get("include_batch_in_index", False):
        first = first + ops.reshape(ops.arange(x.shape[0]) * count, (-1, 1, 1, 1))
    return [largest, ops.cast(first, given.get("Targmax", "int64"))]


@kernel("Where")
def true_positions(scope: Scope, node: Node, mask: Tensor) -> Tensor:
    """Only for a constant is their number known, as in `tf.boolean_mask` with a mask from NumPy."""
    if not mask.is_static or any(isinstance(x.op, p.Weight) for x in toposort([mask])):
        raise Refusal("unless its operand is a constant, the shape of its result depends on values")
    return ops.constant(np.argwhere(next(Oracle().values([mask]))), "int64")


@kernel("SparseMatMul")
def product_with_zeros(scope: Scope, node: Node, a: Tensor, b: Tensor) -> Any:
    """Its operands are dense, and only hinted to hold many zeros."""
    attributes = {key: value for key, value in node.attributes.items() if key.startswith("transpose")}
    return scope.by_table(node._replace(op="MatMul", attributes=attributes), a, b)


@kernel("Erfc")
def erfc(scope: Scope, node: Node, x: Tensor) -> Any:
    [y] = scope.by_table(node, x)
    scope.complements[y] = x
    return y


@kernel("Mul")
def multiply(scope: Scope, node: Node, a: Any, b: Any) -> Any:
    """0.5 x erfc(-x / sqrt(2)) is GELU, whose usual formula is much shorter than that of erfc."""
    for half, tail in ((a, b), (b, a)):
        if tail in scope.complements:
            x, negated = _without_factor(half, 0.5), _without_factor(scope.complements[tail], math.sqrt(0.5))
            if negated is not None and (negated.op, negated.inputs) == (p.Elementwise("negative"), (x,)):
                return activations.gelu(negated.inputs[0])
    return scope.by_table(node, a, b)


def _without_factor(y: Tensor, number: float) -> Tensor | None:
    """`x`, if `y` is `x * number`."""
    if y.op != p.Elementwise("multiply"):
        return None
    pairs, rounded = (y.inputs, y.inputs[::-1]), (number, float(np.float32(number)))
    return next((x for x, other in pairs if not other.rank and fill_value(other) in rounded), None)


@kernel("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_normalization(
    scope: Scope, node: Node, x: Tensor, scale: Tensor, offset: Tensor, *rest: Any
) -> Any:
    """Keras 2's LayerNormalization is the training form, with each row as a channel: [1, rows, size, 1]."""
    if not node.attributes.get("is_training", True):
        return scope.by_table(node, x, scale, offset, *rest)
    axis = 1 if node.attributes.get("data_format", "NHWC").startswith("NC") else x.rank - 1
    moved = x if dims.size(x.shape[:axis]) == 1 else ops.move_axis(x, axis, 0)
    rows = ops.reshape(moved, (x.shape[axis], dims.size((*x.shape[:axis], *x.shape[axis + 1 :]))))
    y = ops.standardize(rows, [1], node.attributes.get("epsilon", 1e-4))
    y = y if fill_value(scale) == 1 else y * ops.expand_dims(scale, 1)
    y = ops.reshape(y if fill_value(offset) == 0 else y + ops.expand_dims(offset, 1), moved.shape)
    return y if moved is x else ops.move_axis(y, 0, axis)


@kernel(*_FUSED_CORES)
def fused(scope: Scope, node: Node, x: Tensor, weights: Tensor, *arguments: Tensor) -> Tensor:
    """A product and the steps after it, as Grappler and the converter of TensorFlow.js join them."""

    def step(op: str, operands: list[Tensor], **attributes: Any) -> Tensor:
        result: Tensor = scope.by_table(node._replace(op=op, attributes=attributes), *operands)[0]
        return result

    given, waiting = node.attributes, list(arguments)
    layout = given.get("data_format", "NHWC")
    y = step(_FUSED_CORES[node.op], [x, weights], **{k: given[k] for k in _CORE_ATTRIBUTES if k in given})
    for op in given.get("fused_ops", []):
        if op == "BiasAdd":
            y = step(op, [y, waiting.pop(0)], data_format=layout)
        elif op == "Add":
            y = y + waiting.pop(0)
        elif op == "Prelu":
            y = prelu(scope, node, y, waiting.pop(0))
        elif op == "LeakyRelu":
            y = step(op, [y], alpha=given.get("leakyrelu_alpha", 0.2))
        elif op in ("GeluApproximate", "GeluExact"):
            y = activations.gelu(y, approximate=op == "GeluApproximate")
        elif op in ("Elu", "Relu", "Relu6", "Sigmoid", "Tanh"):
            y = step(op, [y])
        else:
            raise Refusal(f"its fused step {op} is not implemented")
    if waiting:
        raise ValueError("it has more operands than its fused steps take")
    return y


@kernel("Prelu")
def prelu(scope: Scope, node: Node, x: Tensor, slope: Tensor) -> Tensor:
    """Only TensorFlow.js has it."""
    return ops.where(x < 0, x * slope, x)
