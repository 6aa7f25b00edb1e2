"""Layers that give each token a number. Integers are looked up in the graph, strings in Python before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastinfer.errors import InputError
from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.hashes.integers import integer_bucket
from fastinfer.layers.preprocessing.categories import encode
from fastinfer.layers.preprocessing.hashing import read_salt, string_bucket
from fastinfer.layers.preprocessing.vocabulary import (
    LOOKUP_IGNORES,
    Vocabulary,
    as_bytes,
    read_vocabulary,
    weigh,
)
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.feeds import Text
from fastinfer.lowering.registry import layer

_NO_BUCKET = "a token is not in its vocabulary, and it has num_oov_indices=0"


@layer("IntegerLookup", ignores=LOOKUP_IGNORES)
def integer_lookup(call: LayerCall, x: Tensor) -> Tensor:
    method, salt = call.choice("oov_method", ["floormod", "farmhash"], "floormod"), read_salt(call)
    vocabulary = _configured_vocabulary(call, int)
    token_dtype = call.choice("vocabulary_dtype", ["int64", "int32"], "int64")
    if call.setting("invert", False):
        return ops.cast(_tokens_of(ops.cast(x, "int64"), vocabulary, call.setting("oov_token")), token_dtype)
    x = ops.cast(ops.cast(x, token_dtype), "int64")
    position, is_known = find_integers(x, vocabulary.tokens)
    ids = position + vocabulary.first_token
    if vocabulary.mask is not None:
        is_mask = ops.equal(x, vocabulary.mask)
        ids, is_known = ops.where(is_mask, vocabulary.mask_id, ids), is_known | is_mask
    if not vocabulary.buckets:
        ids = ops.check(ids, ~is_known, _NO_BUCKET)
    elif vocabulary.buckets == 1:
        ids = ops.where(is_known, ids, vocabulary.first_bucket)
    else:
        if method == "floormod":
            bucket = ops.elementwise("remainder", x, vocabulary.buckets)
        else:
            bucket = integer_bucket(x, vocabulary.buckets, salt)
        ids = ops.where(is_known, ids, bucket + vocabulary.first_bucket)
    return weigh(call, vocabulary, encode(ids, vocabulary.mode, vocabulary.depth, vocabulary.dtype))


@layer(
    "StringLookup",
    ignores=(*LOOKUP_IGNORES, "oov_method"),  # strings are hashed, whatever it says
    takes_text=True,
    note="on a model input, in Python; not inverted",
)
def string_lookup(call: LayerCall, text: Any) -> Tensor:
    call.choice("invert", [False], False)
    vocabulary = _configured_vocabulary(call, as_bytes)
    ids = call.walker.feeds.numbered(require_text(call, text), string_ids(call, vocabulary))
    return weigh(call, vocabulary, encode(ids, vocabulary.mode, vocabulary.depth, vocabulary.dtype))


def require_text(call: LayerCall, text: Any) -> Text:
    if not isinstance(text, Text):
        raise call.unsupported("it must be called on a model input of dtype string")
    return text


def find_integers(x: Tensor, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Where each element of `x` is among `tokens`, and whether it is there at all."""
    if not tokens:
        return x, ops.full(x.shape, False, "bool")
    order = np.argsort(tokens)
    table = ops.constant(np.array(tokens)[order], "int64")
    place = ops.search(table, x) - 1
    return ops.gather(ops.constant(order, "int64"), place), ops.equal(ops.gather(table, place), x)


def string_ids(call: LayerCall, vocabulary: Vocabulary) -> Callable[[bytes], int]:
    known = {token: i for i, token in enumerate(vocabulary.tokens, vocabulary.first_token)}
    if vocabulary.mask is not None:
        known[vocabulary.mask] = vocabulary.mask_id
    name, first_bucket, buckets = str(call.layer), vocabulary.first_bucket, vocabulary.buckets
    salt = read_salt(call)

    def number(token: bytes) -> int:
        if (found := known.get(token)) is not None:
            return found
        if not buckets:
            raise InputError(f"{name}: {_NO_BUCKET}: {token.decode(errors='replace')!r}")
        return first_bucket + (string_bucket(token, buckets, salt) if buckets > 1 else 0)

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
