"""Lookup tables, hashing and the cleaning of text. Strings are worked on in Python, before the graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import InputError
from fastinfer.formats.tensorflow.graph import Node
from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.hashes.integers import crossed, integer_bucket
from fastinfer.layers.operations.sizes import known_values
from fastinfer.layers.preprocessing.hashing import crossable, string_bucket
from fastinfer.layers.preprocessing.lookups import find_integers
from fastinfer.layers.preprocessing.vocabulary import as_bytes
from fastinfer.layers.tensorflow.kernels import kernel
from fastinfer.layers.tensorflow.scope import Scope
from fastinfer.layers.tensorflow.values import Refusal, Table
from fastinfer.lowering.dtypes import HALVES
from fastinfer.lowering.feeds import Text

# The patterns that mean the same to Python as to RE2, and cannot make Python backtrack: a row of characters
# and classes, or one of them repeated.
_ESCAPED = r"\\[^0-9A-Za-z]|\\[dwnt]"
_ATOM = rf"(?:[^\\.^$*+?(){{}}\[\]|]|{_ESCAPED}|\[\^?+(?:[^\\\[\]]|{_ESCAPED})++\])"
_SIMPLE_PATTERN = re.compile(rf"{_ATOM}\+|{_ATOM}++")
_PLAIN_FORMAT = {"fill": "", "precision": -1, "scientific": False, "shortest": False, "width": -1}


@dataclass(frozen=True, eq=False)
class Digits:
    """Integers as strings, which can only be hashed."""

    numbers: Tensor


@dataclass(frozen=True, eq=False)
class _Crossing:
    """Each part of a sparse tensor with one bucket in each row. It can only be made dense."""

    buckets: Tensor


def is_text(x: Any) -> bool:
    return isinstance(x, Text | np.ndarray)


def _mapped(text: Any, change: Callable[[bytes], bytes]) -> Text | NDArray[Any]:
    def on_each(strings: NDArray[Any]) -> NDArray[Any]:
        return np.array(list(map(change, strings.flat)), object).reshape(strings.shape)

    if isinstance(text, Text):
        return Text(text.name, text.shape, lambda given: on_each(text.read(given)))
    return on_each(_constant(text))


def _numbered(scope: Scope, text: Any, number: Callable[[bytes], int]) -> Tensor:
    if isinstance(text, Text):
        return scope.call.walker.feeds.numbered(text, number)
    return ops.constant(np.reshape(list(map(number, _constant(text).flat)), text.shape), "int64")


def _constant(text: Any) -> NDArray[Any]:
    if not isinstance(text, np.ndarray):
        raise Refusal("it is implemented only for strings that are constants or come from an input")
    return text


def compare_text(scope: Scope, node: Node, x: Any, y: Any) -> Tensor:
    text, other = (x, y) if isinstance(y, np.ndarray) and not y.ndim else (y, x)
    if node.op not in ("Equal", "NotEqual") or not isinstance(other, np.ndarray) or other.ndim:
        raise Refusal("strings can only be tested for being equal to one constant")
    is_equal = ops.cast(_numbered(scope, text, other.item().__eq__), "bool")
    return is_equal if node.op == "Equal" else ~is_equal


@kernel("LookupTableFind", "LookupTableFindV2")
def look_up(scope: Scope, node: Node, table: Table, keys: Any, default: Any) -> Tensor:
    if table.values.dtype.kind in "OSU":
        raise Refusal("a table is implemented only with numbers for its values")
    if isinstance(keys, Tensor):
        positions, is_known = find_integers(ops.cast(keys, "int64"), table.keys.tolist())
    else:
        known = {as_bytes(key): i for i, key in enumerate(table.keys.tolist())}
        positions = _numbered(scope, keys, lambda key: known.get(key, -1))
        is_known = positions >= 0
    if not len(table.values):
        return ops.broadcast_to(default, (*positions.shape, *table.values.shape[1:]))
    is_known = ops.reshape(is_known, (*is_known.shape, *[1] * (table.values.ndim - 1)))
    dtype = "float32" if table.values.dtype.name in HALVES else table.values.dtype.name
    return ops.where(is_known, ops.gather(ops.constant(table.values, dtype), positions), default)


@kernel("LookupTableSize", "LookupTableSizeV2")
def table_size(scope: Scope, node: Node, table: Table) -> Tensor:
    return ops.constant(len(table.keys), "int64")


@kernel("AsString")
def as_string(scope: Scope, node: Node, x: Any) -> Any:
    if is_text(x) and node.attributes.get("width", -1) == -1:
        return x
    is_plain = all(node.attributes.get(key, value) == value for key, value in _PLAIN_FORMAT.items())
    if not is_plain or not isinstance(x, Tensor) or "int" not in x.dtype:
        raise Refusal("it is implemented only for integers without padding, which are then hashed")
    return Digits(x)


@kernel("StringToHashBucketFast", "StringToHashBucketStrong")
def hash_bucket(scope: Scope, node: Node, x: Any) -> Tensor:
    buckets, salt = int(node.attributes["num_buckets"]), None
    if node.op.endswith("Strong"):
        first, second = node.attributes["key"]
        salt = int(first) % 2**64, int(second) % 2**64
    if buckets < 1:
        raise ValueError(f"it has {buckets} buckets")
    if isinstance(x, Digits):
        return integer_bucket(x.numbers, buckets, salt)
    return _numbered(scope, x, lambda token: string_bucket(token, buckets, salt))


@kernel("SparseCross")
def cross(scope: Scope, node: Node, *features: Any) -> list[_Crossing]:
    settings = node.attributes
    are_columns = all(isinstance(x, Tensor | Text) and x.shape[1:] == (1,) for x in features)
    if settings["sparse_types"] or not (
        are_columns and settings["hashed_output"] and settings["num_buckets"]
    ):
        raise Refusal("it is implemented only for dense features with one value in a row, and with buckets")
    numbers = [crossable(scope.call, x) for x in features]
    return [_Crossing(crossed(numbers, int(settings["num_buckets"]), settings["hash_key"] % 2**64))] * 3


@kernel("SparseToDense")
def to_dense(scope: Scope, node: Node, indices: Any, shape: Any, values: Any, default: Any) -> Tensor:
    if not (isinstance(values, _Crossing) and indices is shape is values):
        raise Refusal("sparse tensors are implemented only for a crossing of dense features")
    return values.buckets


@kernel("StringLower", "StringUpper", "StringStrip")
def clean(scope: Scope, node: Node, text: Any) -> Any:
    """TensorFlow's case and white space are ASCII's, and so are those of `bytes`."""
    if node.attributes.get("encoding"):
        raise Refusal("changing the case of letters outside ASCII is not implemented")
    return _mapped(text, getattr(bytes, node.op.removeprefix("String").lower()))


@kernel("StringLength")
def length(scope: Scope, node: Node, text: Any) -> Tensor:
    _require_bytes(node)
    return ops.cast(_numbered(scope, text, len), "int32")


@kernel("Substr")
def substring(scope: Scope, node: Node, text: Any, position: Tensor, count: Tensor) -> Any:
    _require_bytes(node)
    start, most, name = known_values(position), known_values(count), node.name
    if not (isinstance(start, int) and isinstance(most, int)):
        raise Refusal("it is implemented only for one constant position and length")

    def cut(string: bytes) -> bytes:
        if abs(start) > len(string):
            raise InputError(f"{string!r} has no position {start}, at which {name!r} cuts it")
        return string[start:] if most < 0 else string[start:][:most]

    return _mapped(text, cut)


def _require_bytes(node: Node) -> None:
    if node.attributes.get("unit", "BYTE") != "BYTE":
        raise Refusal("it is implemented only for counts of bytes")


@kernel("StringJoin")
def join(scope: Scope, node: Node, *parts: Any) -> Text:
    texts = [x for x in parts if isinstance(x, Text)]
    fixed = [None if isinstance(x, Text) else _constant(x) for x in parts]
    if (
        not texts
        or any(x.shape != texts[0].shape for x in texts)
        or any(x is not None and x.ndim for x in fixed)
    ):
        raise Refusal("it is implemented only for inputs of one shape, and single constants")
    separator = node.attributes.get("separator", "").encode(errors="surrogateescape")
    readers = [x.read if isinstance(x, Text) else None for x in parts]

    def read(given: Sequence[Any]) -> NDArray[Any]:
        arrays = [reader(given) if reader else x for reader, x in zip(readers, fixed, strict=True)]
        return np.array(np.frompyfunc(lambda *each: separator.join(each), len(arrays), 1)(*arrays), object)

    return Text(texts[0].name, texts[0].shape, read)


@kernel("StaticRegexReplace")
def replace_pattern(scope: Scope, node: Node, text: Any) -> Any:
    pattern, rewrite = node.attributes["pattern"], node.attributes["rewrite"]
    if not _SIMPLE_PATTERN.fullmatch(pattern) or "\\" in rewrite:
        raise Refusal(f"only plain characters and classes of them are implemented, not {pattern!r}")
    try:
        compiled = re.compile(pattern, re.ASCII)
    except re.error as error:
        raise Refusal(f"the pattern {pattern!r} is not implemented: {error}") from None
    count = 0 if node.attributes.get("replace_global", True) else 1

    def change(string: bytes) -> bytes:
        changed: str = compiled.sub(rewrite, string.decode(errors="surrogateescape"), count)
        return changed.encode(errors="surrogateescape")

    return _mapped(text, change)
