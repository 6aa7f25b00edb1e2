"""Fully connected layers."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from fastinfer.formats import OtherLayout
from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation.names import activation
from fastinfer.layers.core import quantized
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer, refuse

refuse("Highway", "MaxoutDense", because="it was dropped after Keras 1")
refuse("RandomFourierFeatures", because="it never left Keras 2's experimental API")


@layer("Dense", passes_mask=True, ignores=["lora_alpha"], note="also with LoRA, or quantized to int8")
def dense(call: LayerCall, x: Tensor) -> Tensor:
    if quantized.is_int8(call):
        return _int8_dense(call, call.floats(x))
    kernel = call.weight("kernel", (x.shape[-1], call.setting("units")))
    if call.setting("lora_rank", None):
        _accept_unmerged_lora(call, *(dims.fixed(size) for size in kernel.shape))
    return _finish(call, ops.matmul(call.floats(x), kernel))


@layer("TernaryDense", passes_mask=True, note="not once its kernel is packed by `quantize`")
def ternary_dense(call: LayerCall, x: Tensor) -> Tensor:
    kernel = call.weight("kernel", (x.shape[-1], call.setting("units")))
    if call.setting("threshold", None) is None:
        level = ops.mean(abs(kernel), [0, 1])
        threshold = level * 0.5
    else:
        level, threshold = (ops.constant(value, call.dtype) for value in (1, call.number("threshold")))
    ternary = ops.where(abs(kernel) > threshold, ops.where(kernel > 0, level, -level), 0)
    return _finish(call, ops.matmul(call.floats(x), ternary))


def _int8_dense(call: LayerCall, x: Tensor) -> Tensor:
    call.setting("lora_rank", None)  # a .keras file holds it merged
    kernel = quantized.codes(call, "kernel", (x.shape[-1], call.setting("units")))
    bias = call.weight("bias", kernel.shape[1:]) if call.setting("use_bias", True) else None
    scale = quantized.scale(call, "kernel", kernel.shape[1:])
    if (found := quantized.quantized_input(call, x, [-1])) is None:
        y = ops.matmul(x, call.floats(kernel) / scale)
    else:
        y = call.floats(ops.byte_matmul(found[0], kernel)) / (found[1] * scale)
    return activation(call)(y if bias is None else y + bias)


def _finish(call: LayerCall, product: Tensor) -> Tensor:
    if call.setting("use_bias", True):
        product = product + call.weight("bias", product.shape[-1:])
    return activation(call)(product)


def _accept_unmerged_lora(call: LayerCall, features: int, units: int) -> None:
    """A .keras file holds kernel + scale * A @ B, but an HDF5 file the three apart."""
    rank = call.setting("lora_rank")
    scale = (call.setting("lora_alpha", None) or rank) / rank
    shapes = {"kernel": (features, units), "bias": (units,), "a": (features, rank), "b": (rank, units)}
    # LoRA freezes the kernel, and frozen weights come last.
    order = ["bias", "a", "b", "kernel"] if call.layer.trainable else list(shapes)
    if not call.setting("use_bias", True):
        order.remove("bias")

    def merge(arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        named = dict(zip(order, arrays, strict=True))
        kernel = named["kernel"] + scale * (named["a"] @ named["b"])
        return [kernel, named["bias"]] if "bias" in named else [kernel]

    call.accept(OtherLayout([shapes[name] for name in order], merge))
