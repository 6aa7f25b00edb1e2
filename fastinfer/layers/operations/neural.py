"""Activations and attention, called as functions."""

from __future__ import annotations

import inspect
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation import functions
from fastinfer.layers.operations.layout import repeat
from fastinfer.layers.operations.operands import axes_of, floating, promoted, tensor
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall

_PRIMITIVES = ("sigmoid", "tanh")  # which have no settings, and no signature to say so
_MASKED_SCORE = -0.7 * 3.38953e38  # finite, so a query that may see nothing attends to all keys alike


def _register(name: str) -> None:
    def implementation(call: LayerCall, x: Any, *given: Any, **settings: Any) -> Tensor:
        return functions.as_written_by(call.writer, name)(floating(call, x), *given, **settings)

    # The table reads the settings that an operation takes from its signature.
    parameters = list(inspect.signature(implementation).parameters.values())[:2]
    if name not in _PRIMITIVES:
        parameters += list(inspect.signature(functions.ACTIVATIONS[name]).parameters.values())[1:]
    implementation.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    renames = {"alpha": "negative_slope"} if name == "leaky_relu" else {}
    operation(name, dim="axis", **renames)(implementation)


for _name in functions.ACTIVATIONS.keys() - {
    "exponential",
    "linear",
    "relu",
    "relu6",
    "softmax",
    "log_softmax",
}:
    _register(_name)


@operation("threshold", threshold_value="threshold", value="default_value")
def thresholded(call: LayerCall, x: Tensor, threshold: float, default_value: float) -> Tensor:
    return functions.threshold(x, threshold, default_value)


@operation("relu", max_value="ceiling", negative_slope="slope")
def relu(
    call: LayerCall, x: Tensor, slope: float = 0, ceiling: float | None = None, threshold: float = 0
) -> Tensor:
    return functions.relu(x, slope, ceiling, threshold)


@operation("relu6")
def relu6(call: LayerCall, x: Tensor) -> Tensor:
    return functions.relu(x, ceiling=6)


@operation("softmax", dim="axis")
def softmax(call: LayerCall, x: Tensor, axis: Any = -1) -> Tensor:
    return ops.softmax(floating(call, x), axes_of(call, x, axis))


@operation("log_softmax", dim="axis")
def log_softmax(call: LayerCall, x: Tensor, axis: Any = -1) -> Tensor:
    if axis is None:
        return ops.reshape(log_softmax(call, ops.reshape(x, [-1])), x.shape)
    return functions.log_softmax(floating(call, x), axis)


@operation("tf.silu tf.swish")
def silu(call: LayerCall, x: Tensor, beta: Any = 1) -> Tensor:
    return functions.silu(x) if beta == 1 else x * ops.sigmoid(x * tensor(beta, x.dtype))


@operation("crelu")
def concatenated_relu(call: LayerCall, x: Tensor, axis: int = -1) -> Tensor:
    return functions.relu(ops.concat([x, -x], axis))


@operation("bias_add bias_add_v1")
def bias_add(call: LayerCall, value: Any, bias: Any, data_format: str = "NHWC") -> Tensor:
    x, y = promoted(call, value, bias)
    return x + (ops.reshape(y, (-1, *[1] * (x.rank - 2))) if data_format.startswith("NC") else y)


@operation("dot_product_attention")
def dot_product_attention(
    call: LayerCall,
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Tensor | None = None,
    scale: Any = None,
    is_causal: bool = False,
) -> Tensor:
    """The operands are [batch, steps, heads, features]. Several heads of the query may share a key."""
    query, key, value = (ops.move_axis(x, 1, 2) for x in promoted(call, query, key, value))
    if key.shape[1] not in (1, query.shape[1]):
        key, value = (repeat(call, x, query.shape[1] // key.shape[1], 1) for x in (key, value))
    scale = 1 / ops.sqrt(ops.cast(key.shape[-1], "float32")) if scale is None else scale
    scores = ops.matmul(query, ops.move_axis(key, -1, -2)) * tensor(scale, query.dtype)
    if bias is not None:
        scores = scores + tensor(bias, query.dtype)
    if mask is not None:
        scores = ops.where(mask, scores, _MASKED_SCORE)
    if is_causal:
        is_past = ops.arange(key.shape[2]) <= ops.expand_dims(ops.arange(query.shape[2]), 1)
        scores = ops.where(is_past, scores, _MASKED_SCORE)
    return ops.move_axis(ops.matmul(ops.softmax(scores), value), 2, 1)
