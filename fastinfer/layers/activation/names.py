"""The function that an activation's name stands for: the user's own, Keras's, or another of a library's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fastinfer.formats import FunctionName, Layer, Writer
from fastinfer.formats.keras.settings import ACTIVATION_KEYS
from fastinfer.formats.writer import KERAS_3, TENSORFLOW
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activation.functions import ACTIVATIONS, as_written_by
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import CHECKS
from fastinfer.lowering.replacements import activation_for

_ALONG_LAST_AXIS = ("glu", "log_softmax", "softmax", "sparsemax")
# The modules of `keras.activations`, with the Keras that each belongs to. None is the file's own.
_ACTIVATION_MODULES = {
    "keras.activations": None,
    "keras.src.activations": None,
    "keras.src.activations.activations": KERAS_3,
    "tensorflow.keras.activations": None,
    "tensorflow.python.keras.activations": TENSORFLOW,
    "tf_keras.activations": TENSORFLOW,
    "tf_keras.src.activations": TENSORFLOW,
}


def activation(
    call: LayerCall, key: str = "activation", default: str = "linear"
) -> Callable[[Tensor], Tensor]:
    """The activation that a setting names."""
    name: Any = call.setting(key, default) or "linear"
    if isinstance(name, Layer):
        return lambda x: call.apply(name, x).value
    function = _find(name, call.writer, call.walker.custom_objects)
    assert function, "the check below has refused it"
    return lambda x: function(call, x)


def is_elementwise(call: LayerCall, key: str = "activation") -> bool:
    """Whether that activation is sure to treat each element by itself."""
    name = call.setting(key, None) or "linear"
    return (
        isinstance(name, str)
        and name not in _ALONG_LAST_AXIS
        and not activation_for(name, call.walker.custom_objects)
    )


@CHECKS.append
def _unknown_activation(layer: Layer, writer: Writer, custom_objects: Mapping[str, Any]) -> str | None:
    for name in map(layer.config.get, ACTIVATION_KEYS):
        if isinstance(name, str | FunctionName) and not _find(name, writer, custom_objects):
            return f"the activation {str(name)!r} is not one of Keras's own"
    return None


def _find(
    name: str | FunctionName, writer: Writer, custom_objects: Mapping[str, Any]
) -> Callable[[LayerCall, Tensor], Tensor] | None:
    if (function := activation_for(name, custom_objects)) is not None:
        from fastinfer.layers.code import custom  # both need the table of operations, which is large

        return lambda call, x: custom.activation(call, str(name), function, x)
    if isinstance(name, FunctionName):
        if name.module not in _ACTIVATION_MODULES:
            from fastinfer.layers.code.library import find_function

            return find_function(name.module, name.name) if name.module else None
        owner, name = _ACTIVATION_MODULES[name.module], name.name
        writer = owner if owner and owner.generation != writer.generation else writer
    return (lambda call, x: as_written_by(writer, name)(x)) if name in ACTIVATIONS else None
