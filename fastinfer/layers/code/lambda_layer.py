"""Lambda layers, whose function is one of TensorFlow's or Keras's own, or code that can be translated."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastinfer.errors import FastInferError, UnsupportedError
from fastinfer.formats import Layer, ModelFile, Writer
from fastinfer.formats.bytecode import Function, Unreadable, origin, read_function
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.code.applying import Untranslatable
from fastinfer.layers.code.functions import defined_as
from fastinfer.layers.code.library import call_function
from fastinfer.layers.code.translation import Names, Translation
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer
from fastinfer.lowering.replacements import replacement
from fastinfer.util.nest import flatten

_IGNORED_KEYS = (
    *("function", "function_type", "module", "output_shape", "output_shape_type", "output_shape_module"),
    *("mask_type", "mask_module"),
)
_USUAL_MODULES = {"K": ("backend", "ops"), "np": ("numpy",), "tf": ("tensorflow", "v2")}  # by their last name


def function_of(config: Mapping[str, Any], writer: Writer | None = None) -> Function | str:
    """The layer's code, or the full name of a listed function. With no `writer`, any reading will do."""
    if (found := origin(config)) and (dotted := defined_as(*found)):
        return dotted
    return read_function(config, writer)


def refuse_other_globals(saved: ModelFile, custom_objects: Mapping[str, Any]) -> None:
    """Keras would take a function's global names from `custom_objects`. Here they mean the usual modules."""
    for node in saved.network.walk():
        if node.class_name != "Lambda" or node in saved.code.layers or replacement(node, custom_objects):
            continue
        try:
            function = function_of(node.config)
        except Unreadable:
            continue
        nodes = () if isinstance(function, str) else (x for line in function.body for x in ast.walk(line))
        for name in {x.id for x in nodes if isinstance(x, ast.Name)} & custom_objects.keys():
            module = custom_objects[name].__name__ if inspect.ismodule(custom_objects[name]) else ""
            if module.rpartition(".")[2] not in _USUAL_MODULES.get(name, (name,)):
                raise UnsupportedError(
                    f"{node}: its function ({function}) uses {name}, to which custom_objects gives a meaning "
                    f"of its own. Give the whole function instead: custom_objects={{{node.name!r}: function}}"
                )


def _objection(node: Layer) -> str | None:
    if node.config.get("mask") is not None:
        return "it computes a mask of its own"
    try:
        function = function_of(node.config)
    except Unreadable as objection:
        return str(objection)
    if isinstance(function, str):
        return None
    # The config does not show the generation of Keras, which the lowering will know.
    reasons = [_unknown_name(function, generation) for generation in (2, 3)]
    return reasons[0] if all(reasons) else None


def _unknown_name(function: Function, generation: int) -> str | None:
    name = next(Names(function, generation).unknown(), None)
    if name is None:
        return None
    if name.startswith("K."):
        reason = "may be of the backend module or of keras.ops in Keras 3, and they differ"
    elif name == "preprocess_input":
        reason = "each of keras.applications has its own of, and the file does not say whose it is"
    elif name.startswith("ops."):
        reason = "is in doubt, since Keras 2 has no keras.ops"
    else:
        reason = "is not in the table"
    return f"its function ({function}) uses {name}, which {reason}"


@layer("Lambda", ignores=_IGNORED_KEYS, objection=_objection, note="[simple ones](lambda-layers.md)")
def lambda_layer(call: LayerCall, inputs: Any) -> Any:
    way_out = f"Replace it with custom_objects={{{call.layer.name!r}: function}}"
    try:
        function = function_of(call.layer.config, call.writer)
    except Unreadable as objection:
        raise call.unsupported(f"{objection}. {way_out}") from objection
    if isinstance(function, Function) and (reason := _unknown_name(function, call.writer.generation)):
        raise call.unsupported(f"{reason}. {way_out}")
    try:
        results = _results(call, function, inputs)
    except FastInferError:
        raise
    except Untranslatable as error:
        raise call.unsupported(f"its function ({function}) is refused: {error}. {way_out}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # Nothing here shows that Keras would fail too.
        raise call.unsupported(
            f"fastinfer could not translate its function ({function}) for these inputs ({error}). {way_out}"
        ) from error
    if not all(isinstance(y, Tensor) for y in flatten(results)):
        raise call.unsupported("its function returns something that is no tensor of real numbers")
    masked = [x for x, mask in zip(flatten(inputs), flatten(call.mask), strict=False) if mask is not None]
    if any(y in masked for y in flatten(results)):
        raise call.unsupported("it returns a masked input as it is, and whether the mask stays is in doubt")
    return results


def _results(call: LayerCall, function: Function | str, inputs: Any) -> Any:
    arguments = {key: _decoded(x) for key, x in (call.setting("arguments", None) or {}).items()}
    if isinstance(function, str):
        return call_function(call, function, [inputs], arguments)
    first, *others = function.parameters
    values = {**{key: _decoded(x) for key, x in function.bound.items()}, **arguments, first: inputs}
    used = {x.id for statement in function.body for x in ast.walk(statement) if isinstance(x, ast.Name)}
    given_by_keras = {"mask", "training"} & set(others)
    if used & given_by_keras or not set(arguments) <= set(others) <= {*values, *given_by_keras}:
        raise Untranslatable(f"it takes {others}, and the file gives it {list(arguments)}")
    return Translation(call, function, values).run()


def _decoded(value: Any) -> Any:
    """Multi-backend Keras writes an array as a dict."""
    is_array = isinstance(value, dict) and value.keys() == {"type", "value"} and value["type"] == "ndarray"
    return np.array(value["value"]) if is_array else value
