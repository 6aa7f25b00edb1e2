"""The three ways in which files spell an operation."""

from __future__ import annotations

import base64
from typing import Any

from fastinfer.formats import Layer
from fastinfer.layers.operations import spellings, table
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import KERAS_OPS, layer
from fastinfer.util.nest import flatten

_NOTE = "the operations listed below"
_LOSE_OPERANDS = ("__operators__.eq", "__operators__.ne", "einsum", "linalg.einsum", "meshgrid")
_KERNEL_DTYPES = {"DT_DOUBLE": "float64", "DT_FLOAT": "float32", "DT_HALF": "float16"}


def _spelling(node: Layer) -> tuple[str, str]:
    """The name that the file gives, and the table's."""
    match node.config:
        case _ if node.is_operation:
            return f"keras.ops {node.class_name}", node.class_name
        case {"function": str(function)}:
            return f"tf.{function}", spellings.function_name(function)
        case {"node_def": {"op": str(kernel)}}:
            return kernel, spellings.kernel_name(kernel)
    return "that it names", ""


def _objection(node: Layer) -> str | None:
    return spellings.objection(*_spelling(node))


def _operation(call: LayerCall) -> table.Operation:
    found = table.find(_spelling(call.layer)[1])
    assert found, "the objection has refused it"
    return found


@layer(KERAS_OPS, objection=_objection, note=_NOTE)
def keras_operation(call: LayerCall, *operands: Any, **keywords: Any) -> Any:
    settings = {key: call.setting(key) for key in call.layer.config}
    if "subscripts" in settings:  # an einsum, whose other spellings have the equation first
        operands = (settings.pop("subscripts"), *operands)
    # This node saves its method and then does not use it, although the function does.
    drops_method = call.layer.class_name == "Quantile" and settings.pop("method", "linear") != "linear"
    if drops_method and not call.writer.quantile_ignores_method:
        raise call.unsupported("up to Keras 3.16 it ignores its method, and what later ones do is not known")
    return _operation(call).apply_node(call, operands, settings, keywords)


@layer("TFOpLambda", "SlicingOpLambda", objection=_objection, note=_NOTE)
def tensorflow_function(call: LayerCall, *operands: Any, **keywords: Any) -> Any:
    if call.setting("function") in _LOSE_OPERANDS and "other" not in keywords:
        raise call.malformed(
            "Keras 2 leaves this function's operands out of the file, and cannot load it either"
        )
    return _operation(call).apply(call, operands, keywords)


@layer("TensorFlowOpLayer", objection=_objection, note=_NOTE)
def tensorflow_kernel(call: LayerCall, inputs: Any) -> Any:
    node, operands = call.setting("node_def"), flatten(inputs)
    constants = {int(position): value for position, value in (call.setting("constants", None) or {}).items()}
    for position in sorted(constants):
        operands.insert(position, constants[position])
    attributes = {key: _attribute(value) for key, value in node.get("attr", {}).items() if key[0] != "_"}
    return spellings.apply_kernel(call, node["op"], operands, attributes)


def _attribute(value: dict[str, Any]) -> Any:
    """An `AttrValue`, from the JSON form of its protocol buffer."""
    match value:
        case {"i": number}:
            return int(number)
        case {"s": text}:
            return base64.b64decode(text).decode()
        case {"type": name}:
            return _KERNEL_DTYPES.get(name, name.removeprefix("DT_").lower())
        case {"f": number}:  # JSON has the infinities and NaN as text
            return float(number)
        case {"shape": {"unknownRank": True}}:
            return None
        case {"shape": dict(shape)}:
            return [None if (size := int(each.get("size", 0))) < 0 else size for each in shape.get("dim", ())]
        case {"list": dict(lists)}:
            return [_attribute({kind: item}) for kind, items in lists.items() for item in items] or None
    [plain] = value.values()
    return plain
