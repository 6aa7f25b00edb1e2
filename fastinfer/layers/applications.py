"""The layers that `keras.applications` defines for its own architectures."""

from __future__ import annotations

from collections.abc import Sequence

from fastinfer.graph.tensor import Tensor
from fastinfer.layers.regularization import drop
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer


@layer("LayerScale", ignores=("init_values",), note="ConvNeXt's own")
def layer_scale(call: LayerCall, x: Tensor) -> Tensor:
    return x * call.weight("gamma", (call.setting("projection_dim"),))


@layer("StochasticDepth", note="ConvNeXt's own")
def stochastic_depth(call: LayerCall, x: Tensor) -> Tensor:
    rate = call.number("drop_path_rate")
    return drop(call, x, rate, [x.shape[0], *[1] * (x.rank - 1)]) if rate and call.training else x


@layer("CustomScaleLayer", note="InceptionResNetV2's own")
def scaled_residual(call: LayerCall, inputs: Sequence[Tensor]) -> Tensor:
    shortcut, residual = inputs
    return shortcut + residual * call.number("scale")
