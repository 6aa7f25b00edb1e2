"""Layers that rearrange each sample's elements."""

from __future__ import annotations

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer


@layer("Flatten")
def flatten(call: LayerCall, x: Tensor) -> Tensor:
    if call.setting("data_format", None) == "channels_first" and x.rank > 1:
        x = ops.move_axis(x, 1, -1)
    return ops.reshape(x, (x.shape[0], dims.size(x.shape[1:])))


@layer("Reshape")
def reshape(call: LayerCall, x: Tensor) -> Tensor:
    target: list[dims.Dim] = [
        -1 if size is None or size < 0 else int(size) for size in call.setting("target_shape")
    ]
    if target and target[0] in call.walker.streamed_lengths and (time := dims.symbols_in(*x.shape[1:])):
        target[0] = dims.symbol(min(time))  # it spells out the length, which a stream leaves open
    return ops.reshape(x, (x.shape[0], *target))


@layer("Permute")
def permute(call: LayerCall, x: Tensor) -> Tensor:
    return ops.transpose(x, (0, *call.setting("dims")))


@layer("RepeatVector")
def repeat_vector(call: LayerCall, x: Tensor) -> Tensor:
    batch, features = x.shape
    return ops.broadcast_to(ops.expand_dims(x, 1), (batch, call.setting("n"), features))
