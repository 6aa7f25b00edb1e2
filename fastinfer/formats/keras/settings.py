"""The entries of a layer's config that each Keras generation spells in its own way."""

from collections.abc import Mapping
from typing import Any

from fastinfer.formats.architecture import FunctionName
from fastinfer.formats.json_values import expect, malformed
from fastinfer.formats.keras.namesakes import is_keras_module
from fastinfer.formats.writer import Writer

TRAINING_ONLY_SUFFIXES = ("_initializer", "_regularizer", "_constraint")
ACTIVATION_KEYS = ("activation", "recurrent_activation")

# What Keras 2 finds by name. Any other name in one of its files stood for a function of the user's.
_KERAS_2_ACTIVATIONS = {
    "elu", "exponential", "gelu", "hard_sigmoid", "leaky_relu", "linear", "log_softmax", "mish", "relu",
    "relu6", "selu", "sigmoid", "silu", "softmax", "softplus", "softsign", "swish", "tanh",
}  # fmt: skip


def is_library_module(module: object) -> bool:
    """Whether it is part of Keras or TensorFlow."""
    return is_keras_module(module) or f"{module}.".startswith("tensorflow.")


def activation_name(activation: Any, writer: Writer) -> str | FunctionName | None:
    """A bare name for one of the writer's own activations. None for a whole layer."""
    match activation:
        case None:
            return "linear"
        case "softmax_v2" | {"module": "builtins" | "tensorflow.python.ops.nn_ops", "config": "softmax_v2"}:
            return "softmax"  # that is the `__name__` of tf.nn.softmax
        case str(name):
            is_known = writer.saves_modules_of_functions or name in _KERAS_2_ACTIVATIONS
            is_known |= writer.takes_usual_reading
            return name if is_known and ">" not in name else FunctionName(None, name)
        case {"class_name": "function", "config": str(name)}:
            module = activation.get("module")
            # Keras 2 files TensorFlow's functions there too.
            if module == "builtins" and (not writer.saves_modules_of_functions or writer.takes_usual_reading):
                return activation_name(name, writer)
            return FunctionName(module if is_library_module(module) and ">" not in name else None, name)
        case {"class_name": "__lambda__"}:
            return FunctionName(None, "<lambda>")
    return None


def function_name(config: Mapping[str, Any]) -> str | None:
    """The name of a Lambda layer's function, if that is all that its config holds."""
    match config:
        case {"function_type": "function", "function": str(name)} | {
            "function": {"class_name": "function", "config": str(name)}
        }:
            return name
    return None


def batch_shape(shape: Any, what: str) -> tuple[int | None, ...] | None:
    if shape is None:
        return None
    sizes = shape if isinstance(shape, tuple) else tuple(expect(shape, list, what))
    # Sizes computed with `/` reached some files as floats.
    sizes = tuple(int(size) if isinstance(size, float) and size.is_integer() else size for size in sizes)
    if not all(size is None or (type(size) is int and size >= 0) for size in sizes):
        raise malformed(f"{what} holds something other than sizes")
    return sizes
