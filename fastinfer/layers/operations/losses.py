"""Losses and measures of image quality, where a model computes them as its outputs."""

from __future__ import annotations

import math
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation.functions import log_softmax, softplus
from fastinfer.layers.normalization import KERAS_EPSILON
from fastinfer.layers.operations.arrangement import Arrangement
from fastinfer.layers.operations.colours import convert_dtype
from fastinfer.layers.operations.filters import blurred, gaussian
from fastinfer.layers.operations.indexing import in_range
from fastinfer.layers.operations.operands import floating, promoted, tensor
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall


def _logits(output: Tensor, from_logits: bool, activation: p.Primitive) -> Tensor | None:
    """Keras goes back behind the activation that made `output`, where nothing needs to be clipped."""
    return output.inputs[0] if output.op == activation else output if from_logits else None


def _clipped(probabilities: Tensor) -> Tensor:
    return ops.clip(probabilities, KERAS_EPSILON, 1 - KERAS_EPSILON)


@ops.slopes(lambda y, x, z: ops.sigmoid(x) - z, lambda y, x, z: -x)
def _logistic_loss(x: Tensor, z: Tensor) -> Tensor:
    return ops.maximum(x, 0) - x * z + ops.log1p(ops.exp(-abs(x)))


@operation("sigmoid_cross_entropy_with_logits weighted_cross_entropy_with_logits")
def sigmoid_cross_entropy(call: LayerCall, labels: Any, logits: Any, pos_weight: Any = None) -> Tensor:
    z, x = promoted(call, labels, logits)
    if pos_weight is None:
        return _logistic_loss(x, z)
    return (1 - z) * x + (1 + (tensor(pos_weight, x.dtype) - 1) * z) * softplus(-x)


@operation("softmax_cross_entropy_with_logits softmax_cross_entropy_with_logits_v2", dim="axis")
def softmax_cross_entropy(call: LayerCall, labels: Any, logits: Tensor, axis: int = -1) -> Tensor:
    return -ops.reduce("sum", tensor(labels, logits.dtype) * log_softmax(logits, axis), [axis])


@operation("sparse_softmax_cross_entropy_with_logits")
def sparse_softmax_cross_entropy(call: LayerCall, labels: Tensor, logits: Tensor) -> Tensor:
    labels = ops.reshape(ops.cast(labels, "int64"), (*logits.shape[:-1], 1))
    return -ops.squeeze(ops.take_along(log_softmax(logits), in_range(labels, logits.shape[-1]), -1), -1)


@operation("raw_ops.SoftmaxCrossEntropyWithLogits")
def softmax_cross_entropy_kernel(call: LayerCall, logits: Tensor, labels: Any) -> list[Tensor]:
    """The loss and its gradient."""
    return [softmax_cross_entropy(call, labels, logits), ops.softmax(logits) - tensor(labels, logits.dtype)]


@operation("raw_ops.SparseSoftmaxCrossEntropyWithLogits")
def sparse_softmax_cross_entropy_kernel(call: LayerCall, logits: Tensor, labels: Tensor) -> list[Tensor]:
    hits = ops.equal(ops.expand_dims(ops.cast(labels, "int64"), -1), ops.arange(logits.shape[-1]))
    return [
        sparse_softmax_cross_entropy(call, labels, logits),
        ops.softmax(logits) - ops.cast(hits, logits.dtype),
    ]


@operation("binary_crossentropy tf.keras.backend.binary_crossentropy")
def binary_crossentropy(call: LayerCall, target: Tensor, output: Tensor, from_logits: bool = False) -> Tensor:
    output = floating(call, output)
    target = tensor(target, output.dtype)
    if (logits := _logits(output, from_logits, p.Elementwise("sigmoid"))) is not None:
        return sigmoid_cross_entropy(call, target, logits)
    margin = KERAS_EPSILON if call.writer.generation < 3 else 0
    return -(
        target * ops.log(_clipped(output) + margin) + (1 - target) * ops.log(1 - _clipped(output) + margin)
    )


@operation("categorical_crossentropy tf.keras.backend.categorical_crossentropy")
def categorical_crossentropy(
    call: LayerCall, target: Any, output: Tensor, from_logits: bool = False, axis: int = -1
) -> Tensor:
    if (logits := _logits(output, from_logits, p.Softmax())) is not None:
        return softmax_cross_entropy(call, target, logits, axis)
    shares = _clipped(output / ops.reduce("sum", output, [axis], keepdims=True))
    return -ops.reduce("sum", tensor(target, output.dtype) * ops.log(shares), [axis])


@operation("sparse_categorical_crossentropy tf.keras.backend.sparse_categorical_crossentropy")
def sparse_categorical_crossentropy(
    call: LayerCall, target: Tensor, output: Tensor, from_logits: bool = False, axis: int = -1
) -> Tensor:
    logits = _logits(output, from_logits, p.Softmax())
    logits = ops.log(_clipped(output)) if logits is None else logits
    return sparse_softmax_cross_entropy(call, target, ops.move_axis(logits, axis, -1))


@operation("log_poisson_loss")
def log_poisson_loss(
    call: LayerCall, targets: Any, log_input: Tensor, compute_full_loss: bool = False
) -> Tensor:
    if compute_full_loss:
        raise call.unsupported("compute_full_loss=True is not implemented")
    return ops.exp(log_input) - log_input * tensor(targets, log_input.dtype)


@operation("l2_loss")
def l2_loss(call: LayerCall, x: Tensor) -> Tensor:
    return ops.reduce("sum", x * x, range(x.rank)) / 2


def _decibels(a: Tensor, b: Tensor, peak: Tensor, axes: range) -> Tensor:
    return (2 * ops.log(peak) - ops.log(ops.mean((a - b) * (a - b), axes))) * (10 / math.log(10))


@operation("psnr")
def psnr(call: LayerCall, a: Any, b: Any, max_val: Any) -> Tensor:
    """Keras gives one figure for the whole batch."""
    a, b = promoted(call, a, b)
    return _decibels(a, b, tensor(max_val, b.dtype), range(a.rank))


def _as_float_images(call: LayerCall, a: Any, b: Any, max_val: Any) -> list[Tensor]:
    return [convert_dtype(call, x, "float32") for x in promoted(call, a, b, max_val)]


@operation("tf.image.psnr")
def psnr_of_each_image(call: LayerCall, a: Any, b: Any, max_val: Any) -> Tensor:
    a, b, peak = _as_float_images(call, a, b, max_val)
    return _decibels(a, b, peak, range(-3, 0))


@operation("ssim")
def ssim(
    call: LayerCall,
    image1: Tensor,
    image2: Any,
    max_val: Any = 1.0,
    filter_size: int = 11,
    filter_sigma: float = 1.5,
    k1: float = 0.01,
    k2: float = 0.03,
    data_format: str | None = None,
) -> Tensor:
    space, dtype = Arrangement.of(call, image1, data_format), floating(call, image1).dtype
    a, b = (space.enter(tensor(x, dtype)) for x in (image1, image2))
    weights, peak = gaussian(filter_size, filter_sigma, dtype), tensor(max_val, dtype)
    mean_a, mean_b, product, squares = (
        blurred(call, x, weights, weights, "valid") for x in (a, b, a * b, a * a + b * b)
    )
    of_means, squared_means = 2 * mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    c1, c2 = k1 * k1 * peak * peak, k2 * k2 * peak * peak
    similarity = (
        (of_means + c1)
        / (squared_means + c1)
        * (2 * product - of_means + c2)
        / (squares - squared_means + c2)
    )
    return ops.cast(ops.reshape(ops.mean(similarity, [1, 2, 3]), space.batch), image1.dtype)


@operation("tf.image.ssim")
def ssim_of_float_images(
    call: LayerCall,
    img1: Any,
    img2: Any,
    max_val: Any,
    *given: Any,
    return_index_map: bool = False,
    **settings: Any,
) -> Tensor:
    if return_index_map:
        raise call.unsupported("return_index_map=True is not implemented")
    a, b, peak = _as_float_images(call, img1, img2, max_val)
    return ssim(call, a, b, peak, *given, **settings)
