"""Normalisations, called as functions."""

from __future__ import annotations

from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.normalization import KERAS_EPSILON, spread, unit_length
from fastinfer.layers.operations.operands import axes_of, floating, tensor
from fastinfer.layers.operations.reductions import norm, variance
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall


@operation("l2_normalize", dim="axis")
def l2_normalize(call: LayerCall, x: Tensor, axis: Any = None, epsilon: float = 1e-12) -> Tensor:
    return unit_length(x, axes_of(call, x, axis), epsilon)


@operation("normalize")
def normalize(
    call: LayerCall, x: Tensor, axis: Any = -1, order: int = 2, epsilon: float = KERAS_EPSILON
) -> Tensor:
    x = floating(call, x)
    if order == 2:
        return unit_length(x, axes_of(call, x, axis), epsilon**2)
    return x / ops.maximum(norm(call, x, order, axis, keepdims=True), epsilon)


@operation("tf.linalg.normalize", ord="order")
def normalize_with_norm(
    call: LayerCall, x: Tensor, order: Any = None, axis: Any = None
) -> tuple[Tensor, Tensor]:
    length = norm(call, x, order, axis, keepdims=True)
    return x / length, length


@operation("clip_by_norm")
def clip_by_norm(call: LayerCall, x: Tensor, clip_norm: Any, axes: Any = None) -> Tensor:
    most = tensor(clip_norm, x.dtype)
    return x * most / ops.maximum(ops.sqrt(ops.reduce("sum", x * x, axes_of(call, x, axes), True)), most)


@operation("rms_normalization rms_norm")
def rms_normalization(
    call: LayerCall, x: Tensor, scale: Any = None, axis: Any = -1, epsilon: float = KERAS_EPSILON
) -> Tensor:
    y = ops.standardize(floating(call, x), axes_of(call, x, axis), epsilon, centred=False)
    return ops.cast(y if scale is None else y * tensor(scale, y.dtype), x.dtype)


@operation("layer_normalization layer_norm")
def layer_normalization(
    call: LayerCall,
    x: Tensor,
    gamma: Any = None,
    beta: Any = None,
    axis: Any = -1,
    epsilon: float = KERAS_EPSILON,
    rms_scaling: bool = False,
) -> Tensor:
    y, axes = floating(call, x), axes_of(call, x, axis)

    def along_axes(values: Any) -> Tensor:
        given = tensor(values, y.dtype)
        return given if given.rank == x.rank or axes == [x.rank - 1] else spread(given, x, axes)

    # Despite its name, `rms_scaling` divides by the deviation from the mean. It has no use for beta.
    y = y / ops.sqrt(variance(call, y, axes) + epsilon) if rms_scaling else ops.standardize(y, axes, epsilon)
    y = y if gamma is None else y * along_axes(gamma)
    return ops.cast(y if beta is None or rms_scaling else y + along_axes(beta), x.dtype)


@operation("tf.batch_normalization")
def normalize_by_statistics(
    call: LayerCall,
    x: Tensor,
    mean: Any,
    variance: Any,
    offset: Any = None,
    scale: Any = None,
    variance_epsilon: Any = 0,
) -> Tensor:
    factor = 1 / ops.sqrt(tensor(variance, x.dtype) + tensor(variance_epsilon, x.dtype))
    factor = factor if scale is None else factor * tensor(scale, x.dtype)
    shift = -tensor(mean, x.dtype) * factor
    return x * factor + (shift if offset is None else tensor(offset, x.dtype) + shift)


@operation("batch_normalization batch_norm")
def batch_normalization(
    call: LayerCall,
    x: Tensor,
    mean: Any,
    variance: Any,
    axis: int,
    offset: Any = None,
    scale: Any = None,
    epsilon: float = 1e-3,
) -> Tensor:
    vectors = [each if each is None else tensor(each, x.dtype) for each in (mean, variance, offset, scale)]
    if axis != -1:
        vectors = [each if each is None else spread(each, x, [axis]) for each in vectors]
    mean, variance, offset, scale = vectors
    return normalize_by_statistics(call, x, mean, variance, offset, scale, epsilon)


@operation("raw_ops.FusedBatchNorm raw_ops.FusedBatchNormV2 raw_ops.FusedBatchNormV3")
def fused_batch_normalization(
    call: LayerCall,
    x: Tensor,
    scale: Any,
    offset: Any,
    mean: Any = None,
    variance: Any = None,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
    exponential_avg_factor: float = 1,
) -> list[Tensor]:
    """The result, and the statistics. The kernel's further outputs are only for its gradient."""
    if is_training:
        raise call.unsupported("it was saved with is_training=True, so it uses the statistics of each batch")
    axis = 1 if data_format.startswith("NC") else -1
    y = batch_normalization(call, x, mean, variance, axis, offset, scale, epsilon)
    return [y, tensor(mean, x.dtype), tensor(variance, x.dtype)]


@operation("tf.fused_batch_norm")
def fused_batch_norm_function(call: LayerCall, x: Tensor, *given: Any, **settings: Any) -> list[Tensor]:
    """The function has another default epsilon than the kernel, and a least one."""
    settings["epsilon"] = max(settings.get("epsilon", 1e-3), 1.001e-5)
    return fused_batch_normalization(call, x, *given, **settings)


@operation("local_response_normalization lrn")
def local_response_normalization(
    call: LayerCall, x: Tensor, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Tensor:
    squares = ops.pad(x * x, [*[(0, 0)] * (x.rank - 1), (depth_radius, depth_radius)])
    base = ops.reduce("sum", ops.frames(squares, -1, 2 * depth_radius + 1, 1), [-1]) * alpha + bias
    return x / (ops.sqrt(base) if beta == 0.5 else ops.power(base, beta))
