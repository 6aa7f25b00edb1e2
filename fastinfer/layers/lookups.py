"""Layers that give each token a number. Integers are looked up in the graph, strings in Python before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import InputError
from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.call import LayerCall
from fastinfer.layers.categories import declared_dtype, encode, output_mode
from fastinfer.layers.farmhash import fingerprint
from fastinfer.layers.feeds import Text
from fastinfer.layers.registry import layer
from fastinfer.layers.vocabulary import LOOKUP_IGNORES, Vocabulary, read_vocabulary, weigh

_NO_BUCKET = "a token is not in its vocabulary, and it has num_oov_indices=0"


@layer("IntegerLookup", ignores=LOOKUP_IGNORES, note="not sparse, nor with hashed buckets")
def integer_lookup(call: LayerCall, x: Tensor) -> Tensor:
    call.choice("oov_method", ["floormod"], "floormod")
    vocabulary, x = _configured_vocabulary(call, int), ops.cast(x, "int64")
    if call.setting("invert", False):
        return _tokens_of(x, vocabulary, call.setting("oov_token"))
    order = np.argsort(vocabulary.tokens)
    table = ops.constant(np.array(vocabulary.tokens)[order], "int64")
    position = ops.search(table, x) - 1
    is_known = ops.equal(ops.gather(table, position), x)
    ids = ops.gather(ops.constant(order + vocabulary.first_token, "int64"), position)
    if vocabulary.mask is not None:
        is_mask = ops.equal(x, vocabulary.mask)
        ids, is_known = ops.where(is_mask, vocabulary.mask_id, ids), is_known | is_mask
    if vocabulary.buckets:
        bucket = ops.elementwise("remainder", x, vocabulary.buckets) if vocabulary.buckets > 1 else 0
        ids = ops.where(is_known, ids, bucket + vocabulary.first_bucket)
    else:
        ids = ops.check(ids, ~is_known, _NO_BUCKET)
    return weigh(call, vocabulary, encode(ids, vocabulary.mode, vocabulary.depth, vocabulary.dtype))


@layer(
    "StringLookup",
    ignores=(*LOOKUP_IGNORES, "oov_method"),
    takes_text=True,
    note="on a model input, in Python; not inverted, salted or sparse",
)
def string_lookup(call: LayerCall, text: Any) -> Tensor:
    call.choice("invert", [False], False)
    vocabulary = _configured_vocabulary(call, str.encode)
    ids = _numbered(call, require_text(call, text), string_ids(call, vocabulary))
    return weigh(call, vocabulary, encode(ids, vocabulary.mode, vocabulary.depth, vocabulary.dtype))


@layer("Hashing", takes_text=True, note="on a model input, in Python; not salted or sparse")
def hashing(call: LayerCall, x: Any) -> Tensor:
    depth, mask = call.setting("num_bins"), call.setting("mask_value", None)
    first = int(mask is not None and depth > 1)
    padding = str(mask).encode() if first else None
    if depth < 1:
        raise call.malformed(f"it has {depth} bins")

    def number(token: bytes) -> int:
        return 0 if token == padding else first + fingerprint(token) % (depth - first)

    ids = _numbered(call, _spelled_out(call, x) if isinstance(x, Tensor) else x, number)
    return encode(ids, output_mode(call), depth, declared_dtype(call))


def require_text(call: LayerCall, text: Any) -> Text:
    if not isinstance(text, Text):
        raise call.unsupported("it must be called on a model input of dtype string")
    return text


def string_ids(call: LayerCall, vocabulary: Vocabulary) -> Callable[[bytes], int]:
    known = {token: i for i, token in enumerate(vocabulary.tokens, vocabulary.first_token)}
    if vocabulary.mask is not None:
        known[vocabulary.mask] = vocabulary.mask_id
    name, first_bucket, buckets = str(call.layer), vocabulary.first_bucket, vocabulary.buckets

    def number(token: bytes) -> int:
        if (found := known.get(token)) is not None:
            return found
        if not buckets:
            raise InputError(f"{name}: {_NO_BUCKET}: {token.decode(errors='replace')!r}")
        return first_bucket + (fingerprint(token) % buckets if buckets > 1 else 0)

    return number


def _configured_vocabulary(call: LayerCall, parse: Callable[[Any], Any]) -> Vocabulary:
    mask, unknown = call.setting("mask_token", None), call.setting("oov_token")
    return read_vocabulary(call, parse, mask, unknown, call.setting("num_oov_indices", 1))


def _tokens_of(ids: Tensor, vocabulary: Vocabulary, unknown: int) -> Tensor:
    table = [
        *[vocabulary.mask] * vocabulary.first_bucket,
        *[unknown] * vocabulary.buckets,
        *vocabulary.tokens,
    ]
    return ops.where((ids < 0) | (ids >= len(table)), unknown, ops.gather(ops.constant(table, "int64"), ids))


def _numbered(call: LayerCall, text: Text, number: Callable[[bytes], int]) -> Tensor:
    def read(given: Sequence[Any]) -> NDArray[np.int64]:
        tokens = text.read(given)
        return np.fromiter(map(number, tokens.flat), np.int64, tokens.size).reshape(tokens.shape)

    return call.walker.feeds.computed(text.name, text.shape, "int64", read)


def _spelled_out(call: LayerCall, x: Tensor) -> Text:
    """Integers are hashed by their decimal digits, and booleans by their names."""
    if not isinstance(x.op, p.Input):
        raise call.unsupported("it runs in Python before the network, so it must be called on a model input")
    numbers, name = call.walker.feeds.readers[x.op.index], x.layers[0]

    def read(given: Sequence[Any]) -> NDArray[np.object_]:
        values = np.asarray(numbers(given))
        if values.dtype.kind not in "biuf":
            raise InputError(f"input {name!r} must hold numbers, not {values.dtype}")
        if x.dtype == "bool":
            return np.where(values, b"true", b"false").astype(object)
        return values.astype(x.dtype).astype(np.int64).astype(np.bytes_).astype(object)

    return Text(name, x.shape, read)
