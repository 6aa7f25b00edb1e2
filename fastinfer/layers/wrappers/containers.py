"""Layers that, at inference, only call the layers inside them."""

from __future__ import annotations

from typing import Any

from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.registry import layer, refuse
from fastinfer.util.nest import map_structure

refuse("FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper", because="it runs another framework's code")
refuse("Layer", because="it is only the base class of custom layers")


@layer("Pipeline", takes_text=True)
def pipeline(call: LayerCall, inputs: Any) -> Any:
    value = Masked(inputs, call.mask) if isinstance(inputs, Tensor) else map_structure(Masked, inputs)
    for inner in call.layer.inner["layers"]:
        value = call.apply(inner, value)
    return value


@layer("SpectralNormalization", ignores=["power_iterations"], note="in Keras 3, not of integers")
def spectral_normalization(call: LayerCall, x: Tensor) -> Any:
    """Training has left the wrapped kernel normalised already."""
    if call.training:
        raise call.unsupported("with training=True, each call would change its kernel")
    if call.writer.normalizations_keep_integers:
        call.require_float_input(x)
    [inner] = call.layer.inner["layer"]
    result = call.apply(inner, Masked(x, call.mask))
    kernel = call.walker.needs[inner].weights[0]
    call.weight("vector_u", (1, kernel.shape[-1]), trainable=False)
    return result
