"""Layers that give each token a number. Integers are looked up in the graph, strings before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
from fastinfer.layers.preprocessing.words import TokenNumberer
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.feeds import Text, encoded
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
    note="on a model input; not inverted",
)
def string_lookup(call: LayerCall, text: Any) -> Tensor:
    call.choice("invert", [False], False)
    vocabulary = _configured_vocabulary(call, as_bytes)
    text, known = require_text(call, text), string_ids(call, vocabulary)
    name, read = text.name, text.read_as_given or text.read

    def plain(tokens: NDArray[np.object_]) -> NDArray[np.int64]:
        found = map(known.__getitem__, encoded(name, tokens).ravel().tolist())
        return np.fromiter(found, np.int64, tokens.size).reshape(tokens.shape)

    number = TokenNumberer(
        plain, known, vocabulary.first_bucket if vocabulary.buckets == 1 else known.unknown
    )
    ids = call.walker.feeds.computed(name, text.shape, "int64", lambda given: number(read(given)))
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


class StringIds(dict[bytes, int]):
    """The id of each token. To look up one that it knows runs no Python."""

    unknown: Callable[[bytes], int]

    def __missing__(self, token: bytes) -> int:
        return self.unknown(token)


def string_ids(call: LayerCall, vocabulary: Vocabulary) -> StringIds:
    ids = StringIds((token, i) for i, token in enumerate(vocabulary.tokens, vocabulary.first_token))
    if vocabulary.mask is not None:
        ids[vocabulary.mask] = vocabulary.mask_id
    name, first_bucket, buckets = str(call.layer), vocabulary.first_bucket, vocabulary.buckets
    salt = read_salt(call)

    def unknown(token: bytes) -> int:
        if not buckets:
            raise InputError(f"{name}: {_NO_BUCKET}: {token.decode(errors='replace')!r}")
        return first_bucket + (string_bucket(token, buckets, salt) if buckets > 1 else 0)

    ids.unknown = unknown
    return ids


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
