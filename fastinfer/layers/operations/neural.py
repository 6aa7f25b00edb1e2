"""Activations and normalisations, called as functions."""

from __future__ import annotations

import inspect
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers import activations
from fastinfer.layers.call import LayerCall
from fastinfer.layers.normalization import KERAS_EPSILON, unit_length
from fastinfer.layers.operations.operands import axes_of, floating, promoted
from fastinfer.layers.operations.table import operation


def _register(name: str) -> None:
    def implementation(call: LayerCall, x: Any, **settings: Any) -> Tensor:
        return activations.as_written_by(call.writer, name)(floating(call, x), **settings)

    # The table reads the settings that an operation takes from its signature.
    implementation.__signature__ = inspect.signature(activations.ACTIVATIONS[name])  # type: ignore[attr-defined]
    renames = {"alpha": "negative_slope"} if name == "leaky_relu" else {}
    operation(name, dim="axis", **renames)(implementation)


for _name in activations.ACTIVATIONS.keys() - {"exponential", "linear", "relu", "relu6", "softmax"}:
    _register(_name)


@operation("threshold", threshold_value="threshold", value="default_value")
def thresholded(call: LayerCall, x: Tensor, threshold: float, default_value: float) -> Tensor:
    return activations.threshold(x, threshold, default_value)


@operation("relu", max_value="ceiling", negative_slope="slope")
def relu(
    call: LayerCall, x: Tensor, slope: float = 0, ceiling: float | None = None, threshold: float = 0
) -> Tensor:
    return activations.relu(x, slope, ceiling, threshold)


@operation("relu6")
def relu6(call: LayerCall, x: Tensor) -> Tensor:
    return ops.clip(x, 0, 6)


@operation("softmax", dim="axis")
def softmax(call: LayerCall, x: Tensor, axis: Any = -1) -> Tensor:
    return ops.softmax(floating(call, x), axes_of(call, x, axis))


@operation("bias_add")
def bias_add(call: LayerCall, value: Any, bias: Any, data_format: str = "NHWC") -> Tensor:
    x, y = promoted(call, value, bias)
    return x + (ops.reshape(y, (-1, *[1] * (x.rank - 2))) if data_format.startswith("NC") else y)


@operation("l2_normalize", dim="axis")
def l2_normalize(call: LayerCall, x: Tensor, axis: Any = None, epsilon: float = 1e-12) -> Tensor:
    return unit_length(x, axes_of(call, x, axis), epsilon)


@operation("normalize")
def normalize(
    call: LayerCall, x: Tensor, axis: Any = None, order: int = 2, epsilon: float = KERAS_EPSILON
) -> Tensor:
    x, axes = floating(call, x), axes_of(call, x, axis)
    if order == 2:
        return unit_length(x, axes, epsilon**2)
    if order != 1 or len(axes) != 1:
        raise call.unsupported(f"order={order} over {len(axes)} axes is not implemented")
    return x / ops.maximum(ops.reduce("sum", abs(x), axes, keepdims=True), epsilon)
