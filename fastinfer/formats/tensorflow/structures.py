"""The arguments and results of a traced function, as Python values with a `TensorSpec` for each tensor."""

from __future__ import annotations

from typing import Any

from fastinfer.errors import UnsupportedError
from fastinfer.formats.tensorflow.program import TensorSpec
from fastinfer.formats.tensorflow.tensors import dtype_name, read_shape


def read_structure(message: Any) -> Any:
    """A named tuple becomes a plain one."""
    match kind := message.WhichOneof("kind"):
        case "none":
            return None
        case "float64" | "int64" | "string" | "bool":
            return getattr(message, kind)
        case "shape":
            return read_shape(message.shape)
        case "dtype":
            return dtype_name(message.dtype)
        case "tensor_spec":
            spec = message.tensor_spec
            return TensorSpec(spec.name, dtype_name(spec.dtype), read_shape(spec.shape))
        case "list":
            return [read_structure(item) for item in message.list.values]
        case "tuple":
            return tuple(read_structure(item) for item in message.tuple.values)
        case "named_tuple":
            return tuple(read_structure(pair.value) for pair in message.named_tuple.values)
        case "dict":
            return {key: read_structure(item) for key, item in sorted(message.dict.fields.items())}
    raise UnsupportedError(
        "A saved function takes or gives a ragged or sparse tensor, or another object that is not a plain "
        "tensor. That is not implemented."
    )


def argument_names(function_spec: Any) -> list[str]:
    """The names of a function's positional parameters, without `self`."""
    for pair in function_spec.fullargspec.named_tuple.values:
        if pair.key == "args":
            return [item.string for item in pair.value.list.values][int(function_spec.is_method) :]
    return []
