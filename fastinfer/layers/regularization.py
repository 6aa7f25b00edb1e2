"""Layers that hand their input on unchanged, unless they run with `training=True`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fastinfer.graph import ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation.functions import SELU_ALPHA, SELU_SCALE
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.registry import layer

_RANDOM = "random with `training=True`"


@layer("Identity")
def identity(call: LayerCall, x: Tensor | list[Tensor]) -> Masked | list[Tensor]:
    return call.with_preprocessing_mask(x) if isinstance(x, Tensor) else x


@layer("TFDIdentity", takes_text=True, note="FeatureSpace's own")
def feature_identity(call: LayerCall, x: Tensor) -> Tensor:
    return x


@layer("ActivityRegularization", passes_mask=True, ignores=["l1", "l2"])
def activity_regularization(call: LayerCall, x: Tensor) -> Tensor:
    return x


@layer("Dropout", passes_mask=True, ignores=["seed", "noise_shape"], note=_RANDOM)
def dropout(call: LayerCall, x: Tensor) -> Tensor:
    rate = _rate(call)
    return drop(call, x, rate, _noise_shape(call, x)) if rate else x


@layer(
    "SpatialDropout1D",
    "SpatialDropout2D",
    "SpatialDropout3D",
    passes_mask=True,
    ignores=["seed", "noise_shape"],
    note=_RANDOM,
)
def spatial_dropout(call: LayerCall, x: Tensor) -> Tensor:
    rate = _rate(call)
    channel_axis = 1 if call.setting("data_format", None) == "channels_first" else x.rank - 1
    shape = [size if axis in (0, channel_axis) else 1 for axis, size in enumerate(x.shape)]
    return drop(call, x, rate, shape) if rate else x


@layer("AlphaDropout", passes_mask=True, ignores=["seed", "noise_shape"], note=_RANDOM)
def alpha_dropout(call: LayerCall, x: Tensor) -> Tensor:
    """Drops to SELU's lowest value, and then restores a mean of 0 and a variance of 1."""
    rate, lowest = _rate(call), -SELU_ALPHA * SELU_SCALE
    if not rate:
        return x
    dropped = ops.where(call.uniform(_noise_shape(call, x)) < rate, lowest, x)
    return (dropped - lowest * rate) / math.sqrt((1 - rate) * (1 + rate * lowest**2))


@layer("GaussianDropout", passes_mask=True, ignores=["seed"], note=_RANDOM)
def gaussian_dropout(call: LayerCall, x: Tensor) -> Tensor:
    rate = _rate(call)
    return x * (1 + _normal(call, x.shape) * math.sqrt(rate / (1 - rate))) if rate else x


@layer("GaussianNoise", passes_mask=True, ignores=["seed"], note=_RANDOM)
def gaussian_noise(call: LayerCall, x: Tensor) -> Tensor:
    deviation = call.number("stddev")
    return x + _normal(call, x.shape) * deviation if call.training and deviation else x


def _rate(call: LayerCall) -> float:
    """The share of values that this call drops."""
    rate = call.number("rate")
    return rate if call.training else 0


def _noise_shape(call: LayerCall, x: Tensor) -> list[Dim]:
    given = call.setting("noise_shape", None) or x.shape
    return [x.shape[axis] if size is None else size for axis, size in enumerate(given, -len(given))]


def with_dropout(call: LayerCall, x: Tensor) -> Tensor:
    """For a layer that has the setting `dropout` built in."""
    rate = call.setting("dropout", 0)
    return drop(call, x, rate, x.shape) if rate and call.training else x


def drop(call: LayerCall, x: Tensor, rate: float, noise_shape: Sequence[Dim]) -> Tensor:
    return ops.where(call.uniform(noise_shape) < rate, 0, x * (1 / (1 - rate)))


def _normal(call: LayerCall, shape: Sequence[Dim]) -> Tensor:
    """Standard normal noise, by the Box-Muller transform."""
    radius = ops.sqrt(-2 * ops.log(1 - call.uniform(shape)))
    return radius * ops.elementwise("cos", call.uniform(shape) * math.tau)
