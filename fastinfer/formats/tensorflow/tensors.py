"""TensorFlow's dtypes, shapes and constants as NumPy's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import UnsupportedError
from fastinfer.formats import limits
from fastinfer.formats.tensorflow.messages import DATA_TYPES, damaged

Shape = tuple[int | None, ...] | None  # None if even the rank is unknown

_MAX_RANK = 32
_REFERENCE = 100  # TensorFlow 1 adds it to the dtype of a tensor that can be assigned to
_STORABLE = {name for _, name in DATA_TYPES.values()} - {"invalid", "resource", "variant"}
# The list that holds a constant of each dtype, and what its items are. Any other dtype is in `int_val`.
_LISTS = {
    "float32": ("float_val", "float32"),
    "float64": ("double_val", "float64"),
    "complex64": ("scomplex_val", "float32"),
    "complex128": ("dcomplex_val", "float64"),
    "float16": ("half_val", "uint16"),
    "bfloat16": ("half_val", "uint16"),
    "int64": ("int64_val", "int64"),
    "uint32": ("uint32_val", "uint32"),
    "uint64": ("uint64_val", "uint64"),
    "bool": ("bool_val", "bool"),
}


def dtype_name(number: int) -> str:
    known = DATA_TYPES.get(number - _REFERENCE if number > _REFERENCE else number)
    return known[1] if known else f"TensorFlow's type {number}"


def stored_dtype(name: str, label: str) -> np.dtype[Any]:
    """How NumPy holds a dtype as it is stored: bfloat16 as two opaque bytes, and strings as objects."""
    if name not in _STORABLE:
        raise UnsupportedError(f"{label} holds a tensor of the dtype {name!r}, which is not implemented.")
    return np.dtype({"bfloat16": "V2", "string": "O"}.get(name, name))


def widened(array: NDArray[Any]) -> NDArray[Any]:
    """`array`, as float32 if it holds bfloat16."""
    if array.dtype != np.dtype("V2"):
        return array
    return np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def read_shape(message: Any) -> Shape:
    return None if message.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in message.dim)


def checked_shape(sizes: list[Any], label: str) -> tuple[int, ...]:
    """The shape of a stored tensor, if NumPy can make an array of it."""
    if len(sizes) > _MAX_RANK or not all(type(size) is int and size >= 0 for size in sizes):
        raise damaged(label, f"a tensor has the shape {sizes[:_MAX_RANK]}")
    limits.enforce("MAX_WEIGHT_BYTES", math.prod(filter(None, sizes)), f"The size of a tensor in {label}")
    return tuple(sizes)


def fits(shape: Shape, sizes: tuple[int, ...]) -> bool:
    if shape is None:
        return True
    return len(shape) == len(sizes) and all(x in (None, size) for x, size in zip(shape, sizes, strict=True))


class Constants:
    """Reads the constants of one file, and counts what they grow to."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._inflated_bytes = 0

    def read(self, tensor: Any) -> NDArray[Any]:
        name = dtype_name(tensor.dtype)
        dtype = stored_dtype(name, self._label)
        shape = checked_shape([dim.size for dim in tensor.tensor_shape.dim], self._label)
        count = math.prod(shape)
        if content := tensor.tensor_content:
            if name == "string" or len(content) != count * dtype.itemsize:
                raise damaged(self._label, f"a constant of {name} {shape} has {len(content)} bytes")
            return widened(np.frombuffer(content, dtype)).reshape(shape)

        values = self._listed(tensor, name, dtype)[:count]
        if len(values) < count:  # the last value repeats
            self._inflated_bytes += count * dtype.itemsize
            what = f"The inflated size of the constants in {self._label}"
            limits.enforce("MAX_INFLATED_BYTES", self._inflated_bytes, what)
            filled = np.full(count, b"", dtype) if name == "string" else np.zeros(count, dtype)
            if len(values):
                filled[: len(values)], filled[len(values) :] = values, values[-1:]
            values = filled
        return widened(values).reshape(shape)

    def _listed(self, tensor: Any, name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
        if name == "string":
            return np.array(list(tensor.string_val), object)
        field, item = _LISTS.get(name, ("int_val", name))
        values = np.array(list(getattr(tensor, field)), item if field == "uint64_val" else None).astype(item)
        if values.nbytes % dtype.itemsize:
            raise damaged(self._label, "a complex constant lacks its last half")
        return values.view(dtype)
