"""JSON text to Python values, including those that Keras writes as tagged dicts."""

import json
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fastinfer.errors import ModelFileError
from fastinfer.formats import limits

T = TypeVar("T")

# A dtype's name is looked up here and never handed to NumPy, which reads much more into a string.
_DTYPES: dict[str, type[np.generic]] = {
    np.dtype(scalar).name: scalar
    for scalar in (
        *(np.bool_, np.float16, np.float32, np.float64),
        *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    )
} | {"bfloat16": np.float32}

_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", int: "an integer"}


def malformed(problem: str) -> ModelFileError:
    return ModelFileError(f"The model's config is malformed: {problem}.")


def expect(value: Any, kind: type[T], what: str) -> T:
    """Gives `value` back if it has the JSON type that Keras writes for `what`."""
    if not isinstance(value, kind):
        raise malformed(f"{what} should be {_JSON_NAMES[kind]}, not {reprlib.repr(value)}")
    return value


def parse_json(text: str | bytes, what: str) -> Any:
    """Parses `text`. The result is shallow enough for the other readers to recurse through it."""
    limits.enforce("MAX_TEXT_BYTES", len(text), f"The size of {what}")
    try:
        document = json.loads(text)
    except RecursionError:
        raise ModelFileError(f"The nesting of {what} is far deeper than any model's.") from None
    except ValueError as error:
        raise ModelFileError(f"Cannot parse {what}: the JSON is cut off or damaged ({error}).") from None
    limits.enforce("MAX_JSON_DEPTH", _depth(document), f"The nesting of {what}")
    return document


def _depth(document: Any) -> int:
    depth = 0
    level = [document] if type(document) in (dict, list) else []
    while level:
        depth += 1
        level = [
            item
            for parent in level
            for item in (parent.values() if type(parent) is dict else parent)
            if type(item) in (dict, list)
        ]
    return depth


def decode(value: Any, tensor: Callable[[Any], Any] | None = None) -> Any:
    """Restores the tuples, slices, ellipses and arrays in `value`.

    `tensor` is offered each list and dict first. What it returns, unless None, takes that value's place.
    """
    if not isinstance(value, list | dict):
        return value
    if tensor is not None and (found := tensor(value)) is not None:
        return found
    if isinstance(value, list):
        return [decode(item, tensor) for item in value]

    match value:
        case {"class_name": "__tuple__" | "TensorShape", "items": list(items)} | {
            "class_name": "__tuple__",
            "config": list(items) | {"value": list(items)},
        }:
            return tuple(decode(item, tensor) for item in items)
        case {"class_name": "__ellipsis__"}:
            return Ellipsis
        case {"class_name": "__slice__", "config": dict(bounds)}:
            return slice(*(decode(bounds.get(key), tensor) for key in ("start", "stop", "step")))
        case {"class_name": "__bytes__", "config": {"value": str(text)}}:
            return text
        case {"class_name": "__bytes__", "value": str(text)}:  # HDF5's spelling, which Keras reads as bytes
            return text.encode(errors="replace")
        case {"class_name": "__numpy__" | "__tensor__", "config": {"value": items, "dtype": str(dtype)}}:
            return _array(decode(items), dtype)
        case {"type": "ndarray", "value": list(items)}:  # the spelling of early Keras 2
            return items
    return {key: decode(item, tensor) for key, item in value.items()}


def _array(items: Any, dtype: str) -> Any:
    """Numbers become an array. Anything else, such as a vocabulary, stays a list."""
    if dtype not in _DTYPES:
        return items
    try:
        with np.errstate(over="ignore"):
            return np.array(items, _DTYPES[dtype])
    except (ValueError, TypeError, OverflowError):
        raise malformed(f"{reprlib.repr(items)} is not an array of {dtype}") from None
