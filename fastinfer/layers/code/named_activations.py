"""The function that an activation's name stands for: the user's own, Keras's, or another of a library's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fastinfer.formats import FunctionName, Writer, flatten
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.activations import ACTIVATIONS, as_written_by
from fastinfer.layers.call import LayerCall
from fastinfer.layers.code import custom
from fastinfer.layers.code.applying import KERAS_3, TENSORFLOW
from fastinfer.layers.code.library import find_function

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


def find_activation(
    name: str | FunctionName, writer: Writer, custom_objects: Mapping[str, Any]
) -> Callable[[LayerCall, Tensor], Tensor] | None:
    if (function := custom.activation_for(name, custom_objects)) is not None:
        return lambda call, x: flatten(custom.trace(call, function, [x], {}))[0].value
    if isinstance(name, FunctionName):
        if name.module not in _ACTIVATION_MODULES:
            return find_function(name.module, name.name) if name.module else None
        owner, name = _ACTIVATION_MODULES[name.module], name.name
        writer = owner if owner and owner.generation != writer.generation else writer
    return (lambda call, x: as_written_by(writer, name)(x)) if name in ACTIVATIONS else None
