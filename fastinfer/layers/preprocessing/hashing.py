"""Layers that hash their inputs into buckets: integers in the graph, and strings in Python before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.hashes.farmhash import fingerprint
from fastinfer.layers.hashes.integers import crossed, integer_bucket, signed
from fastinfer.layers.hashes.siphash import siphash
from fastinfer.layers.preprocessing.categories import declared_dtype, encode, output_mode, result_dtype
from fastinfer.layers.preprocessing.vocabulary import as_bytes
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.feeds import Text
from fastinfer.lowering.registry import layer


@layer("Hashing", takes_text=True, note="strings in Python")
def hashing(call: LayerCall, x: Any) -> Tensor:
    depth, mask, salt = _bins(call), call.setting("mask_value", None), read_salt(call)
    first = int(mask is not None and depth > 1)  # bucket 0 is then the mask's alone

    def bucket(token: bytes) -> int:
        return first + string_bucket(token, depth - first, salt)

    if isinstance(x, Text):
        padding = as_bytes(mask) if first else None
        ids = call.walker.feeds.numbered(x, lambda token: 0 if token == padding else bucket(token))
    elif isinstance(x, Tensor):
        if x.dtype == "bool":
            ids = ops.where(x, ops.constant(bucket(b"true"), "int64"), bucket(b"false"))
        else:
            ids = integer_bucket(x, depth - first, salt) + first
        ids = ops.where(ops.equal(x, mask), 0, ids) if first else ids
    else:
        raise call.unsupported("crossing a list of inputs, as it could up to Keras 2.5, is not implemented")
    mode = output_mode(call)
    if mode == "one_hot" and call.writer.one_hot_drops_unit_axis_twice and ids.shape[1:][-2:] == (1, 1):
        ids = ops.squeeze(ids, -1)  # Keras drops such an axis twice
    return encode(ids, mode, depth, result_dtype(call))


@layer("HashedCrossing", takes_text=True, note="strings in Python")
def hashed_crossing(call: LayerCall, inputs: Sequence[Any]) -> Tensor:
    features = [crossable(call, x) for x in inputs]
    if any(x.shape != features[0].shape or x.shape[1:] not in ((), (1,)) for x in features):
        raise call.malformed("each of its inputs must have one value in a row")
    dtype = declared_dtype(call) if call.writer.encodings_use_declared_dtype else result_dtype(call)
    return encode(crossed(features, _bins(call)), output_mode(call), _bins(call), dtype)


def crossable(call: LayerCall, x: Tensor | Text) -> Tensor:
    """A feature as `crossed` takes it."""
    if isinstance(x, Text):
        return call.walker.feeds.numbered(x, lambda token: signed(fingerprint(token)))
    return ops.cast(x, "int64")


def string_bucket(token: bytes, buckets: int, salt: Sequence[int] | None = None) -> int:
    return (fingerprint(token) if salt is None else siphash(token, salt)) % buckets


def read_salt(call: LayerCall) -> tuple[int, int] | None:
    salt = call.setting("salt", None)
    if salt is None:
        return None
    first, second = (salt, salt) if isinstance(salt, int) else salt
    return int(first), int(second)


def _bins(call: LayerCall) -> int:
    count = call.setting("num_bins")
    if not isinstance(count, int) or not 0 < count < 1 << 63:
        raise call.malformed(f"it has {count!r} bins")
    return count
