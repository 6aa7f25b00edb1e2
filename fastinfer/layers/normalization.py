"""Normalisation, by stored statistics or by each sample's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.call import LayerCall, Masked, axis_list
from fastinfer.lowering.registry import layer

KERAS_EPSILON = 1e-7


def unit_length(x: Tensor, axes: Sequence[int], least_square: float) -> Tensor:
    """`x` over its Euclidean length, whose square counts as `least_square` at the least."""
    return x * (1 / ops.sqrt(ops.maximum(ops.reduce("sum", x * x, axes, keepdims=True), least_square)))


def spread(values: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`values`, one for each position along `axes`, shaped to broadcast against `x`."""
    kept = {ops.normal_axis(axis, x.rank) for axis in axes}
    return ops.reshape(values, [x.shape[i] if i in kept else 1 for i in range(min(kept, default=0), x.rank)])


@layer(
    "BatchNormalization",
    "SyncBatchNormalization",
    passes_mask=True,
    ignores=["momentum", "renorm_clipping", "renorm_momentum", "synchronized"],
    note="not with `virtual_batch_size`",
)
def batch_normalization(call: LayerCall, x: Tensor, mask: Tensor | None = None) -> Tensor:
    call.choice("mode", [0], 0)  # Keras 1's other modes never use the stored statistics
    axes = [ops.normal_axis(axis, x.rank) for axis in axis_list(call.setting("axis", -1))]
    shape = [x.shape[axes[0]]] if len(axes) == 1 else [n if i in axes else 1 for i, n in enumerate(x.shape)]

    def weight(name: str, trainable: bool = False) -> Tensor:
        return spread(call.weight(name, shape, trainable), x, axes)

    gamma = weight("gamma", trainable=True) if call.setting("scale", True) else 1
    beta = weight("beta", trainable=True) if call.setting("center", True) else 0
    mean, variance = weight("moving_mean"), weight("moving_variance")
    if call.setting("renorm", False):
        for name in ("moving_stddev", "renorm_mean", "renorm_stddev"):  # only training reads them
            weight(name)
    x, epsilon = call.floats(x), call.number("epsilon", 1e-3)
    # Freezing has switched the layer to its stored statistics only since TensorFlow 2.
    if call.training and (call.layer.trainable or not call.writer.freezing_fixes_batch_statistics):
        others = [axis for axis in range(x.rank) if axis not in axes]
        mean, variance = _batch_statistics(call, x, others, call.mask if mask is None else mask)
        return (x - mean) * (gamma / ops.sqrt(variance + epsilon)) + beta
    scale = gamma / ops.sqrt(variance + epsilon)
    return x * scale + (beta - mean * scale)


def _batch_statistics(
    call: LayerCall, x: Tensor, axes: list[int], mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The mean and the variance over `axes`. Unlike Keras, nothing adds them to the stored ones."""
    if call.setting("renorm", False):
        raise call.unsupported("renorm is not implemented with training=True")
    if mask is None:
        mean = ops.mean(x, axes, keepdims=True)
        return mean, ops.mean((centred := x - mean) * centred, axes, keepdims=True)
    if call.writer.generation < 3:
        raise call.unsupported("with training=True, releases of Keras 2 differ in whether it heeds its mask")
    counts = ops.broadcast_to(ops.expand_dims(ops.cast(mask, "bool"), -1), x.shape)
    count = ops.reduce("sum", call.floats(counts), axes, keepdims=True) + KERAS_EPSILON
    mean = ops.reduce("sum", ops.where(counts, x, 0), axes, keepdims=True) / count
    centred = ops.where(counts, x - mean, 0)
    return mean, ops.reduce("sum", centred * centred, axes, keepdims=True) / count


@layer("Normalization")
def normalization(call: LayerCall, x: Tensor) -> Masked:
    call.require_floats()
    axes = sorted(ops.normal_axis(axis, x.rank) for axis in axis_list(call.setting("axis", -1)))
    shape = [x.shape[axis] for axis in axes]
    given = [call.setting("mean", None), call.setting("variance", None)]
    if given[0] is None:
        statistics = [call.weight(name, shape, trainable=False) for name in ("mean", "variance")]
        call.weight("count", (), trainable=False, dtype="int64")
    else:
        statistics = [_given_statistic(call, values, x, axes) for values in given]
    mean, variance = (spread(values, x, axes) for values in statistics)
    deviation, x = ops.maximum(ops.sqrt(variance), KERAS_EPSILON), call.floats(x)
    y = x * deviation + mean if call.setting("invert", False) else (x - mean) * (1 / deviation)
    return call.with_preprocessing_mask(y)


def _given_statistic(call: LayerCall, values: Any, x: Tensor, axes: list[int]) -> Tensor:
    """A mean or variance of the config, with one value for each position along `axes`."""
    shape, given = (
        [x.shape[axis] for axis in axes],
        _constant(call, values, call.writer.rounds_given_statistics),
    )
    if dims.size(given.shape) in (1, dims.size(shape)):  # it may have axes of size 1 to spare, anywhere
        return ops.broadcast_to(ops.reshape(given, shape if dims.size(given.shape) != 1 else ()), shape)
    if (
        call.writer.aligns_statistics_with_input
    ):  # these align it with the input's axes, and not the kept ones
        return ops.reshape(
            ops.broadcast_to(given, [n if i in axes else 1 for i, n in enumerate(x.shape)]), shape
        )
    return ops.broadcast_to(ops.reshape(given, given.shape[max(given.rank - len(shape), 0) :]), shape)


def _constant(call: LayerCall, values: Any, is_rounded: bool = True) -> Tensor:
    """TensorFlow makes float32 of Python's floats, even on their way to float64."""
    array = np.asarray(values)
    is_rounded = is_rounded and array is not values and array.dtype.kind == "f"
    return ops.constant(array.astype("float32") if is_rounded else array, call.dtype)


@layer("Rescaling")
def rescaling(call: LayerCall, x: Tensor) -> Masked:
    call.require_floats()
    scale, offset = (_constant(call, call.setting(key)) for key in ("scale", "offset"))
    return call.with_preprocessing_mask(call.floats(x) * _along_channels(call, scale, x) + offset)


def _along_channels(call: LayerCall, scale: Tensor, x: Tensor) -> Tensor:
    """Keras 3 applies a vector of scales as its global `image_data_format` says, which no file records."""
    data_format = call.setting("image_data_format", None)  # that of a live model
    if not call.writer.rescaling_reads_data_format or scale.rank not in (1, 2) or dims.size(scale.shape) == 1:
        return scale
    readings = {"channels_last": scale, "channels_first": ops.reshape(scale, (*scale.shape, 1, 1)[:3])}
    fitting = {name for name, each in readings.items() if _broadcasts_to(each, x)}
    shown = {each.config.get("data_format") for each in call.walker.saved.network.walk()} & readings.keys()
    usual = {"channels_last"} if call.writer.takes_usual_reading else set()
    for formats in ({data_format} & readings.keys(), fitting, shown, usual):
        if len(formats) == 1:
            return readings[str(formats.pop())]
    raise call.unsupported(
        "the axis that its scales run along depends on Keras's global image_data_format, which the file does "
        "not show. Give them the shape (1, 1, n) or (n, 1, 1), or use from_keras"
    )


def _broadcasts_to(values: Tensor, x: Tensor) -> bool:
    pairs = zip(values.shape[::-1], x.shape[::-1], strict=False)
    return values.rank < x.rank and all(n in (1, size) for n, size in pairs)


@layer("LayerNormalization", passes_mask=True, note="from Keras 3.11 on, not of integers")
def layer_normalization(call: LayerCall, x: Tensor) -> Tensor:
    call.require_floats()
    if call.writer.layer_normalization_keeps_integers:
        call.require_float_input(x)
    x, axes, epsilon = call.floats(x), axis_list(call.setting("axis", -1)), call.number("epsilon", 1e-3)
    scale, center = call.setting("scale", True), call.setting("center", True)
    if not call.setting("rms_scaling", False):
        return _with_gamma_and_beta(call, ops.standardize(x, axes, epsilon), axes, scale, center)
    # Whatever its name says, this divides by the deviation from the mean.
    centred = x - ops.mean(x, axes, keepdims=True)
    y = x / ops.sqrt(ops.mean(centred * centred, axes, keepdims=True) + epsilon)
    return _with_gamma_and_beta(call, y, axes, scale=True, center=False)


@layer("RMSNormalization", ignores=["input_dim"], note="not of integers")
def rms_normalization(call: LayerCall, x: Tensor) -> Tensor:
    call.require_float_input(x)
    axes = axis_list(call.setting("axis", -1))
    y = ops.standardize(call.floats(x), axes, call.number("epsilon", 1e-6), centred=False)
    return y * call.weight("scale", [x.shape[axis] for axis in axes])


@layer(
    "GroupNormalization", passes_mask=True, note="in Keras 2, not with a mask; in Keras 3, not of integers"
)
def group_normalization(call: LayerCall, x: Tensor, mask: Tensor | None = None) -> Tensor:
    if call.writer.group_normalization_weighs_by_mask and (mask is not None or call.mask is not None):
        raise call.unsupported("statistics that are weighted by a mask are not implemented")
    if call.writer.normalizations_keep_integers:
        call.require_float_input(x)
    axis = ops.normal_axis(call.setting("axis", -1), x.rank)
    channels, groups = x.shape[axis], call.setting("groups", 32)
    groups = channels if groups == -1 else groups
    grouped = ops.reshape(call.floats(x), (*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :]))
    within_group = [i for i in range(1, grouped.rank) if i != axis]
    y = ops.reshape(ops.standardize(grouped, within_group, call.number("epsilon", 1e-3)), x.shape)
    return _with_gamma_and_beta(call, y, [axis], call.setting("scale", True), call.setting("center", True))


@layer("UnitNormalization", passes_mask=True)
def unit_normalization(call: LayerCall, x: Tensor) -> Tensor:
    least_square = 1e-24 if call.writer.unit_normalization_bounds_the_norm else 1e-12
    return unit_length(call.floats(x), axis_list(call.setting("axis", -1)), least_square)


def _with_gamma_and_beta(call: LayerCall, x: Tensor, axes: list[int], scale: bool, center: bool) -> Tensor:
    shape = [x.shape[axis] for axis in axes]
    if scale:
        x = x * spread(call.weight("gamma", shape), x, axes)
    return x + spread(call.weight("beta", shape), x, axes) if center else x
