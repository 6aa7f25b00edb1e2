"""What a model's config alone says about whether it can run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fastinfer.errors import UnsupportedError
from fastinfer.formats import Call, Layer, ModelFile, Network
from fastinfer.formats.keras.settings import ACTIVATION_KEYS
from fastinfer.formats.subnetwork import layers_read
from fastinfer.lowering import registry
from fastinfer.lowering.replacements import example, replacement
from fastinfer.util.nest import flatten

_OPERATION_LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_TRAINING_SINKS = ("AddLoss", "AddMetric")


def refuse_unsupported(saved: ModelFile, custom_objects: Mapping[str, Any]) -> None:
    """Name every layer that cannot be lowered, all at once."""
    layers = list(saved.network.walk())
    nested = [layer for layer in layers if isinstance(layer, Network)]
    skipped = {call.layer for each in nested for call in each.calls}
    skipped -= {call.layer for each in nested for call in needed_calls(each)}
    if saved.kept_for:  # inputs that nothing reads any more
        skipped |= {source.call.layer for source in flatten(saved.network.inputs)} - layers_read(
            saved.network
        )
    refused = {x: why for x in layers if x not in skipped and (why := why_refused(x, saved, custom_objects))}
    if refused:
        lines = [
            "the model has layers that fastinfer cannot run:",
            *(f"  {x}: {why}" for x, why in refused.items()),
        ]
        raise UnsupportedError("\n".join([*lines, *_way_out(saved, refused, custom_objects)]))


def _way_out(saved: ModelFile, refused: dict[Layer, str], custom_objects: Mapping[str, Any]) -> list[str]:
    heading = "For {}, give a function of your own:".format
    cells = {
        x for each in saved.network.walk() for role in ("cell", "cells") for x in each.inner.get(role, ())
    }
    for layer, reason in refused.items():
        if is_operation(layer) or layer.class_name == "InputLayer":
            continue
        if layer in cells:
            return [_pass_the_class(layer).removesuffix(" Without Keras:")]
        if registry.find(layer) is None or layer.class_name == "Lambda" or replacement(layer, custom_objects):
            shapes = [spec.shape for spec in saved.stored_weights(layer)]
            lines = [heading(layer), example(layer, shapes=shapes)]
            return lines if layer.class_name == "Lambda" else [_pass_the_class(layer), *lines]
        for name in map(layer.config.get, ACTIVATION_KEYS):
            if f"activation {str(name)!r}" in reason:
                return [heading(repr(str(name))), example(layer, name)]
    return []


def _pass_the_class(layer: Layer) -> str:
    name = layer.class_name.rpartition(">")[2]
    return (
        f"Pass each class as you would to Keras, as in custom_objects={{{name!r}: TheClass}}. Without Keras:"
    )


def needed_calls(network: Network) -> list[Call]:
    """The calls in order, less the arithmetic that only feeds a loss or a metric."""
    needed = {source.call for source in flatten(network.outputs)}
    for call in reversed(network.calls):
        # A real layer counts even if nothing reads it, because the file holds its weights.
        if call in needed or not (is_operation(call.layer) or call.layer.class_name in _TRAINING_SINKS):
            needed.add(call)
            needed.update(call.reads)
    return [call for call in network.calls if call in needed]


def is_operation(layer: Layer) -> bool:
    """Whether it stands for a bare function, which has no dtype of its own."""
    return layer.is_operation or layer.class_name in _OPERATION_LAYERS


def why_refused(layer: Layer, saved: ModelFile, custom_objects: Mapping[str, Any]) -> str | None:
    if isinstance(layer, Network) or layer in saved.code.layers:
        return None
    if (function := replacement(layer, custom_objects)) is not None:
        is_function = callable(function) and not isinstance(function, type)
        if layer.inner:
            return "custom_objects cannot replace one of Keras's wrappers"
        return None if is_function else "its entry in custom_objects must be a class of layers or a function"
    if layer.is_custom:
        is_namesake = registry.look_up(layer.class_name) is not None
        return "it is a custom class" + ", under the name of one of Keras's" * is_namesake
    if layer.class_name == "InputLayer":
        return "ragged inputs are not implemented" if layer.config.get("ragged") else None
    entry = registry.find(layer)
    if entry is None:
        return registry.REFUSED.get(layer.class_name, "it is a custom class, or one that is not implemented")
    reasons = (check(layer, saved.writer, custom_objects) for check in registry.CHECKS)
    return next(filter(None, reasons), None) or entry.objection(layer)
