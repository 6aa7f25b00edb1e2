"""What a model's config alone says about whether it can run."""

from __future__ import annotations

from fastinfer.errors import UnsupportedError
from fastinfer.formats import Call, Layer, Network, Source, flatten
from fastinfer.layers import registry
from fastinfer.layers.activations import ACTIVATIONS
from fastinfer.layers.quantized import INT8_CLASSES
from fastinfer.layers.registry import refuse

_OPERATION_LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_TRAINING_SINKS = ("AddLoss", "AddMetric")

refuse("Lambda", because="it holds Python code, which is never run")
refuse("FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper", because="it runs another framework's code")
refuse("Layer", because="it is only the base class of custom layers")


def refuse_unsupported(network: Network) -> None:
    """Name every layer that cannot be lowered, all at once."""
    layers = list(network.walk())
    nested = [layer for layer in layers if isinstance(layer, Network)]
    skipped = {call.layer for each in nested for call in each.calls}
    skipped -= {call.layer for each in nested for call in needed_calls(each)}
    lines = [f"{layer}: {reason}" for layer in layers if layer not in skipped and (reason := _reason(layer))]
    if lines:
        raise UnsupportedError("\n  ".join(["the model has layers that fastinfer cannot run:", *lines]))


def needed_calls(network: Network) -> list[Call]:
    """The calls in order, less the arithmetic that only feeds a loss or a metric."""
    needed = {source.call for source in flatten(network.outputs)}
    for call in reversed(network.calls):
        # A real layer counts even if nothing reads it, because the file holds its weights.
        if call in needed or not (is_operation(call.layer) or call.layer.class_name in _TRAINING_SINKS):
            needed.add(call)
            needed.update(x.call for x in sources_in((call.args, call.kwargs)))
    return [call for call in network.calls if call in needed]


def sources_in(structure: object) -> list[Source]:
    leaves = [(x.start, x.stop, x.step) if isinstance(x, slice) else x for x in flatten(structure)]
    return [x for x in flatten(leaves) if isinstance(x, Source)]


def is_operation(layer: Layer) -> bool:
    """Whether it stands for a bare function, which has no dtype of its own."""
    return layer.is_operation or layer.class_name in _OPERATION_LAYERS


def _reason(layer: Layer) -> str | None:
    if isinstance(layer, Network):
        return None
    if layer.is_custom:
        return "it is a custom class"
    if layer.class_name == "InputLayer":
        return "ragged inputs are not implemented" if layer.config.get("ragged") else None
    entry = registry.find(layer)
    if entry is None:
        return registry.REFUSED.get(layer.class_name, "it is a custom class, or one that is not implemented")
    mode = layer.config.get("quantization_mode")
    if mode and not (mode == "int8" and layer.class_name in INT8_CLASSES):
        return f"it is quantized ({mode}), and only int8 is implemented, for {', '.join(INT8_CLASSES)}"
    for key in ("activation", "recurrent_activation"):
        name = layer.config.get(key)
        if isinstance(name, str) and name not in ACTIVATIONS:
            return f"{key}={name!r} is not one of Keras's own activations"
    return entry.objection(layer)
