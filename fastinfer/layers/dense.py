"""Fully connected layers."""

from __future__ import annotations

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activations import activation
from fastinfer.layers.call import LayerCall
from fastinfer.layers.registry import layer


@layer("Dense", passes_mask=True)
def dense(call: LayerCall, x: Tensor) -> Tensor:
    units = call.setting("units")
    y = ops.matmul(call.floats(x), call.weight("kernel", (x.shape[-1], units)))
    if call.setting("use_bias", True):
        y = y + call.weight("bias", (units,))
    return activation(call)(y)
