"""The layers that only apply an activation."""

from __future__ import annotations

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation import functions
from fastinfer.layers.activation.names import activation
from fastinfer.lowering.call import LayerCall, axis_list
from fastinfer.lowering.registry import layer, refuse

_MASKED_LOGIT = -1e9

refuse("ParametricSoftplus", "SReLU", because="it was dropped after Keras 1")


@layer("Activation", passes_mask=True)
def activation_layer(call: LayerCall, x: Tensor) -> Tensor:
    name = call.setting("activation")
    keeps_dtype = name == "linear" or (name in ("relu", "relu6") and x.dtype != "bool")
    return activation(call)(x if keeps_dtype else call.floats(x))


@layer("ReLU", passes_mask=True)
def relu(call: LayerCall, x: Tensor) -> Tensor:
    slope, threshold = call.number("negative_slope", 0), call.number("threshold", 0)
    ceiling = None if call.setting("max_value", None) is None else call.number("max_value")
    return functions.relu(call.floats(x) if slope else x, slope, ceiling, threshold)


@layer("LeakyReLU", passes_mask=True)
def leaky_relu(call: LayerCall, x: Tensor) -> Tensor:
    return functions.relu(call.floats(x), call.number("negative_slope", call.number("alpha", 0.3)))


@layer("ELU", passes_mask=True)
def elu(call: LayerCall, x: Tensor) -> Tensor:
    return functions.elu(call.floats(x), call.number("alpha", 1))


@layer("PReLU", passes_mask=True)
def prelu(call: LayerCall, x: Tensor) -> Tensor:
    shape = list(x.shape[1:])
    for axis in axis_list(call.setting("shared_axes", None)):
        if axis is not None:  # Keras 1 wrote [null] for none
            shape[axis - 1] = 1
    return functions.prelu(call.floats(x), call.weight("alpha", shape))


@layer("ThresholdedReLU", passes_mask=True)
def thresholded_relu(call: LayerCall, x: Tensor) -> Tensor:
    return functions.relu(call.floats(x), threshold=call.number("theta", 1))


@layer("Softmax", passes_mask=True)
def softmax(call: LayerCall, x: Tensor, mask: Tensor | None = None) -> Tensor:
    x, axes = call.floats(x), axis_list(call.setting("axis", -1))
    replaces_logits = call.setting("robust_masking", False) or call.writer.softmax_replaces_masked_logits
    mask = call.mask if mask is None else mask
    if mask is None:
        return ops.softmax(x, axes)
    # As in Keras, the mask is aligned with the trailing axes.
    if replaces_logits and mask.dtype != "bool":
        mask = call.floats(mask) > 0.5
    if replaces_logits:
        y = ops.softmax(ops.where(mask, x, _MASKED_LOGIT), axes)
    else:
        y = ops.softmax(x + (1 - call.floats(mask)) * _MASKED_LOGIT, axes)
    return y * call.floats(mask) if call.writer.softmax_zeroes_masked_results else y
