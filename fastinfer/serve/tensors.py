"""Tensors as the protocols carry them: in JSON, and as raw bytes."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.serve.documents import LongList
from fastinfer.serve.nested import to_array
from fastinfer.serve.status import Code, Refusal

_DIRECT = {name: np.dtype(name) for name in ("float32", "float64", "int64", "bool")}
_MOST_AXES = 32
_PIECE_VALUES = 1 << 16


def to_json(reply: object) -> bytes:
    text = orjson.dumps(reply, None, orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:  # orjson writes NaN and the infinities so
        return json.dumps(reply, separators=(",", ":"), default=lambda array: array.tolist()).encode()
    return text


def from_json(value: object, port: Port) -> Array:
    if type(value) is LongList:
        return joined([from_json(piece, port) for piece in value.pieces()], port)
    if type(value) is list and len(value) == 1 and type(value[0]) is LongList:
        return from_json(value[0], port)[None]
    if (dtype := _DIRECT.get(port.dtype)) is not None:
        return to_array(value, dtype, port.name)
    if port.dtype == "string":
        items = to_array(value, np.dtype(object), port.name)
        return strings([_text(item, port) for item in items.flat], items.shape)
    if port.dtype == "float16":
        return to_array(value, _DIRECT["float32"], port.name)
    return narrowed(to_array(value, _DIRECT["int64"], port.name), port)


def joined(parts: Sequence[Array], port: Port) -> Array:
    if len({part.shape[1:] for part in parts}) > 1:
        raise InputError(f"input {port.name!r} is ragged: its lists must have equal lengths and depths")
    if parts[0].ndim > _MOST_AXES:
        raise InputError(f"input {port.name!r} is nested more than {_MOST_AXES} deep")
    return np.concatenate(parts)


def _text(item: object, port: Port) -> bytes:
    try:
        if isinstance(item, str):
            return item.encode()
        if is_base64(item):
            digits = "".join(item["b64"].split()).rstrip("=.")  # type: ignore[index]
            return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise InputError(f"input {port.name!r} holds a string that cannot be decoded: {error}") from None
    raise InputError(f'input {port.name!r} must hold strings or {{"b64": ...}}')


def is_base64(item: object) -> bool:
    return isinstance(item, dict) and len(item) == 1 and isinstance(item.get("b64"), str)


def strings(items: Sequence[bytes], shape: Sequence[int]) -> Array:
    return np.array(items, object).reshape(shape)


def narrowed(integers: Array, port: Port) -> Array:
    result = integers.astype(port.dtype)
    if (result != integers).any():
        raise InputError(f"input {port.name!r} holds a number that is out of range for {port.dtype}")
    return result


def from_list(listed: Sequence[Any], port: Port) -> Array:
    """Reads a repeated field of a protocol buffer, making only so many of Python's objects at a time."""
    if len(listed) > _PIECE_VALUES:
        starts = range(0, len(listed), _PIECE_VALUES)
        return np.concatenate([from_list(listed[i : i + _PIECE_VALUES], port) for i in starts])
    if port.dtype == "string":
        return strings(listed[:], [len(listed)])
    if port.dtype == "float16":  # which lists their bits
        return np.array(listed[:], "int32").astype("uint16").view("float16")
    if "int" in port.dtype:
        return narrowed(np.array(listed[:], "int64"), port)
    return np.array(listed[:], port.dtype)


def checked_size(shape: Sequence[object], port: Port, most_bytes: int) -> int:
    """Validates a shape that a client states, and returns its number of elements."""
    sizes = [size for size in shape if type(size) is int and size >= 0]
    if len(sizes) < len(shape) or len(sizes) > _MOST_AXES:
        raise InputError(f"input {port.name!r}: a shape is at most {_MOST_AXES} whole numbers, none negative")
    itemsize = np.dtype(object if port.dtype == "string" else port.dtype).itemsize
    if math.prod(filter(None, sizes)) * itemsize > most_bytes:
        raise Refusal(Code.TOO_LARGE, f"input {port.name!r}: the shape {sizes} exceeds {most_bytes} bytes")
    return math.prod(sizes)


def from_bytes(data: bytes | memoryview, port: Port, shape: Sequence[int]) -> Array:
    """Reads an array of numbers from little-endian, row-major bytes."""
    needed = math.prod(shape) * np.dtype(port.dtype).itemsize
    if len(data) != needed:
        raise InputError(
            f"input {port.name!r}: the shape {list(shape)} needs {needed} bytes, not {len(data)}"
        )
    array = (
        np.frombuffer(data, "uint8").astype(bool) if port.dtype == "bool" else np.frombuffer(data, port.dtype)
    )
    return (array if array.flags.aligned else array.copy()).reshape(shape)
