"""What Keras 3's `model.quantize("int8")` makes of a layer. It rounds the inputs too, each row by itself."""

from __future__ import annotations

from collections.abc import Sequence

from fastinfer.formats import Layer, OtherLayout
from fastinfer.graph import ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import CHECKS

_INT8_CLASSES = ("Dense", "EinsumDense", "Embedding")


@CHECKS.append
def _other_mode(layer: Layer, *_: object) -> str | None:
    if (mode := layer.config.get("quantization_mode")) and not (
        mode == "int8" and layer.class_name in _INT8_CLASSES
    ):
        return f"it is quantized ({mode}), and only int8 is implemented, for {', '.join(_INT8_CLASSES)}"
    return None


def is_int8(call: LayerCall) -> bool:
    if call.setting("quantization_mode", None) is None:
        return False
    if call.policy != "float32":  # in half precision, the rounding of the scale would change the integers
        raise call.unsupported(f"int8 is implemented from float32, not from {call.policy}")
    wrappers = (x for x in call.walker.saved.network.walk() if x.class_name == "TimeDistributed")
    if any(call.layer in x.inner["layer"] for x in wrappers if x.inner):
        raise call.unsupported(
            "it is quantized inside a TimeDistributed, where Keras ignores its scales: "
            "save the model unquantized, and load it with precision='int8'"
        )
    return True


def codes(call: LayerCall, name: str, shape: Sequence[Dim]) -> Tensor:
    return call.weight(name, shape, trainable=False, dtype="int8")


def scale(call: LayerCall, name: str, shape: Sequence[Dim]) -> Tensor:
    """What the codes are to be divided by. Ask for it last."""
    weight = call.weight(f"{name}_scale", shape, trainable=False)
    # A .keras file keeps them in the order in which they were made, and not the trainable bias first.
    call.accept(OtherLayout([spec.shape for spec in call.walker.needs[call.layer].weights], list))
    return weight


def quantized_input(call: LayerCall, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor] | None:
    """`x` as int8 and its factor, which keeps `axes` at size 1. None if only the weights are quantized."""
    match call.setting("quantization_config", None):
        case None:
            lowest, highest, epsilon = -127, 127, 1e-7
        case {"config": {"activation_quantizer": None}}:
            return None
        case {"config": {"activation_quantizer": {"class_name": "AbsMaxQuantizer", "config": dict(own)}}}:
            (lowest, highest), epsilon = own["value_range"], float(own["epsilon"])
            if own.get("output_dtype") != "int8" or not -128 <= lowest < highest <= 127:
                raise call.unsupported("its inputs are quantized to another type than int8")
        case _:
            raise call.unsupported("its inputs have another quantizer than AbsMaxQuantizer")
    factor = highest / (ops.reduce("max", abs(x), axes, keepdims=True) + epsilon)
    factor = ops.without_derivative(factor, "a layer that Keras has quantized to int8")
    return ops.cast(ops.clip(ops.elementwise("rint", x * factor), lowest, highest), "int8"), factor
