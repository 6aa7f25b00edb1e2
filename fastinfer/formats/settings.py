"""The entries of a layer's config that each Keras generation spells in its own way."""

from typing import Any

from fastinfer.formats.json_values import expect, malformed

_KERAS_PACKAGES = ("keras.", "tf_keras.", "keras_core.", "tensorflow.keras.", "tensorflow.python.keras.")
# Some releases file every function under "builtins", whoever wrote it, and read it back by its name alone.
_FUNCTION_PACKAGES = (*_KERAS_PACKAGES, "tensorflow.", "builtins.")


def is_custom_class(entry: dict[str, Any]) -> bool:
    """Whether the file says that the class of a serialised object is not Keras's own."""
    class_name, module, registered = entry["class_name"], entry.get("module"), entry.get("registered_name")
    if class_name == "PruneLowMagnitude" and str(module).startswith("tensorflow_model_optimization."):
        return False
    if ">" in class_name or registered not in (None, class_name):
        return True
    if module is None:
        return registered is not None
    return not f"{module}.".startswith(_KERAS_PACKAGES)


def activation_name(activation: Any) -> str | None:
    """The name of an activation function, after "custom:" if it is the user's. None for a whole layer."""
    match activation:
        case None:
            return "linear"
        case str(name):
            is_custom = False
        case {"class_name": "function", "config": str(name)}:
            is_custom = not f"{activation.get('module', 'builtins')}.".startswith(_FUNCTION_PACKAGES)
        case {"class_name": "__lambda__"}:
            name, is_custom = "<lambda>", True
        case _:
            return None
    if is_custom or ">" in name:  # a registered name is "package>name"
        return f"custom:{name}"
    return "softmax" if name == "softmax_v2" else name  # the `__name__` of tf.nn.softmax


def dtype_policy(policy: Any) -> tuple[str | None, str | None]:
    """The name of a dtype policy, and its quantization mode if it has one."""
    match policy:
        case None:
            return None, None
        case str(name):
            mode, quantized, source = name.partition("_from_")  # as in "int8_from_float32"
            return (source, mode.partition("/")[0]) if quantized else (name, None)
        case {"config": {"mode": str(mode), "source_name": source}}:
            return dtype_policy(source)[0], mode
        case {"config": {"name": inner} | {"default_policy": inner}}:
            return dtype_policy(inner)
    raise malformed("a layer's dtype is neither a name nor a policy")


def batch_shape(shape: Any, what: str) -> tuple[int | None, ...] | None:
    if shape is None:
        return None
    sizes = shape if isinstance(shape, tuple) else tuple(expect(shape, list, what))
    # Sizes computed with `/` reached some files as floats.
    sizes = tuple(int(size) if isinstance(size, float) and size.is_integer() else size for size in sizes)
    if not all(size is None or (type(size) is int and size >= 0) for size in sizes):
        raise malformed(f"{what} holds something other than sizes")
    return sizes
