"""The three ways in which files spell an operation."""

from __future__ import annotations

import base64
import re
from typing import Any

from fastinfer.formats import Layer, flatten
from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.call import LayerCall
from fastinfer.layers.operations import table
from fastinfer.layers.operations.operands import tensor
from fastinfer.layers.registry import KERAS_OPS, layer

_NOTE = "the operations listed below"
_NAMESPACE = re.compile(r"^(compat\.v1\.)?((__operators__|bitwise|debugging|dtypes|linalg|math|nn)\.)?")

# Names that mean something else in one spelling than in the table: the right name, or "" if there is none.
_FUNCTION_NAMES = {"keras.backend.batch_flatten": "batch_flatten", "normalize": ""}
_KERNEL_NAMES = {"Concat": "", "IdentityN": "identity", "Mod": "", "Reverse": "", "Select": "where"}
_LOSE_OPERANDS = ("__operators__.eq", "__operators__.ne", "einsum", "linalg.einsum")
_KERNEL_DTYPES = {"DT_DOUBLE": "float64", "DT_FLOAT": "float32", "DT_HALF": "float16"}


def _spelling(node: Layer) -> tuple[str, table.Operation | None]:
    """The name that the file gives, and what it means."""
    match node.config:
        case _ if node.is_operation:
            return f"keras.ops {node.class_name}", table.find(node.class_name)
        case {"function": str(function)}:
            name = _NAMESPACE.sub("", function)
            return f"tf.{function}", table.find(_FUNCTION_NAMES.get(name, name))
        case {"node_def": {"op": str(kernel)}}:
            return kernel, table.find(_KERNEL_NAMES.get(kernel, kernel))
    return "that it names", None


def _objection(node: Layer) -> str | None:
    name, found = _spelling(node)
    return None if found else f"the operation {name} is not implemented"


def _apply(call: LayerCall, operands: Any, keywords: dict[str, Any]) -> Any:
    _, found = _spelling(call.layer)
    assert found, "the objection has refused it"
    return found.apply(call, operands, keywords)


@layer(KERAS_OPS, objection=_objection, note=_NOTE)
def keras_operation(call: LayerCall, *operands: Any, **keywords: Any) -> Any:
    settings = {key: call.setting(key) for key in call.layer.config}
    if "subscripts" in settings:  # an einsum, whose other spellings have the equation first
        operands = (settings.pop("subscripts"), *operands)
    return _apply(call, operands, settings | keywords)


@layer("TFOpLambda", "SlicingOpLambda", objection=_objection, note=_NOTE)
def tensorflow_function(call: LayerCall, *operands: Any, **keywords: Any) -> Any:
    if call.setting("function") in _LOSE_OPERANDS and "other" not in keywords:
        raise call.malformed(
            "Keras 2 leaves this function's operands out of the file, and cannot load it either"
        )
    if call.setting("function") == "compat.v1.where":
        operands = (_along_rows(*operands, **keywords), *operands[1:])
    return _apply(call, operands, keywords)


def _along_rows(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Tensor:
    """The condition of TensorFlow 1's `where`, in which a vector chooses whole rows."""
    chosen = tensor(condition)
    is_for_rows = chosen.rank == 1 and x is not None
    return ops.reshape(chosen, (*chosen.shape, *[1] * (tensor(x).rank - 1))) if is_for_rows else chosen


@layer("TensorFlowOpLayer", objection=_objection, note=_NOTE)
def tensorflow_kernel(call: LayerCall, inputs: Any) -> Any:
    node, operands = call.setting("node_def"), flatten(inputs)
    constants = {int(position): value for position, value in (call.setting("constants", None) or {}).items()}
    for position in sorted(constants):
        operands.insert(position, constants[position])
    # Attributes with a capital only repeat the operands' dtypes and number. Those with "_" are hints.
    keywords = {
        key: _attribute(value)
        for key, value in node.get("attr", {}).items()
        if key[0].islower() or key == "DstT"
    }
    match node["op"]:  # a few kernels take their operands in another order than their function does
        case "AddN" | "Pack":
            operands = [operands]
        case "ConcatV2":
            operands = [operands[:-1], operands[-1]]
        case "Einsum":
            operands = [keywords.pop("equation"), *operands]
        case "IdentityN":  # it carries a custom gradient
            return operands
        case "PadV2":
            keywords["constant_values"] = operands.pop()
        case "Select" if len({x.rank for x in operands if isinstance(x, Tensor)}) > 1:
            raise call.unsupported("a Select of whole rows is not implemented")
        case "Split":
            operands = [operands[1], keywords.pop("num_split"), operands[0]]
    return _apply(call, operands, keywords)


def _attribute(value: dict[str, Any]) -> Any:
    """An `AttrValue`, from the JSON form of its protocol buffer."""
    match value:
        case {"i": number}:
            return int(number)
        case {"s": text}:
            return base64.b64decode(text).decode()
        case {"type": name}:
            return _KERNEL_DTYPES.get(name, name.removeprefix("DT_").lower())
        case {"shape": {"dim": list(sizes)}}:
            return [None if (size := int(each.get("size", 0))) < 0 else size for each in sizes]
        case {"list": dict(lists)}:
            return [_attribute({kind: item}) for kind, items in lists.items() for item in items] or None
    [plain] = value.values()
    return plain
