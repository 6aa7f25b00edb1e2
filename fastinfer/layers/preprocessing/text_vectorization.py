"""Sentences to numbers, before the native call."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import InputError
from fastinfer.formats import Layer
from fastinfer.graph import ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.preprocessing.categories import encode
from fastinfer.layers.preprocessing.lookups import require_text, string_ids
from fastinfer.layers.preprocessing.vocabulary import (
    LOOKUP_IGNORES,
    Vocabulary,
    as_bytes,
    read_vocabulary,
    weigh,
)
from fastinfer.layers.preprocessing.words import WordNumberer
from fastinfer.lowering.budget import require_parts
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer

Ids: TypeAlias = NDArray[np.int64]
Ragged: TypeAlias = tuple[Ids, Ids]  # the ids of all rows in a line, and how many each row has

_WIDEST_COUNTED = 512  # of a larger vocabulary, the graph gets only the ids that occur
_PUNCTUATION = string.punctuation.encode()

# TensorFlow's case, punctuation and white space are ASCII's, and so are those of `bytes`.
_STANDARDIZE: dict[str | None, Callable[[bytes], bytes]] = {
    None: lambda text: text,
    "lower": bytes.lower,
    "strip_punctuation": lambda text: text.translate(None, _PUNCTUATION),
    "lower_and_strip_punctuation": lambda text: text.lower().translate(None, _PUNCTUATION),
}
_SPLIT: dict[str | None, Callable[[bytes], list[bytes]]] = {
    None: lambda text: [text],
    "whitespace": bytes.split,
    "character": lambda text: [letter.encode() for letter in text.decode(errors="replace")],
}


def _objection(vectorization: Layer) -> str | None:
    for key, known in (("standardize", _STANDARDIZE), ("split", _SPLIT)):
        if vectorization.config.get(key) not in list(known):
            return f"its {key} is a Python function, which the file does not hold"
    return None


@layer(
    "TextVectorization",
    ignores=LOOKUP_IGNORES,
    takes_text=True,
    objection=_objection,
    note="on a model input; not with custom functions, nor ragged. Without an "
    "`output_sequence_length`, a batch without any token is an InputError",
)
def text_vectorization(call: LayerCall, inputs: Any) -> Tensor:
    text, feeds = require_text(call, inputs), call.walker.feeds
    call.choice("ragged", [False], False)
    vocabulary = read_vocabulary(call, as_bytes, mask="", unknown="[UNK]", buckets=1)
    tokenize, known = _tokenizer(call), string_ids(call, vocabulary)
    length, name = call.setting("output_sequence_length", None), str(call.layer)
    if not (call.setting("split") or call.setting("ngrams", None) or length):  # each string is one token
        ids = feeds.numbered(text, lambda token: known[tokenize([token])[0]])
        return weigh(call, vocabulary, encode(ids, vocabulary.mode, vocabulary.depth, vocabulary.dtype))
    if vocabulary.mode == "one_hot" or len(text.shape) not in ((1, 2) if call.setting("split") else (2,)):
        raise call.unsupported("only a batch of texts or of token lists is implemented, and not one_hot")

    def plain(samples: list[list[bytes]]) -> Ragged:
        rows = [tokenize(sample)[:length] for sample in samples]
        ids = [known[token] for row in rows for token in row]
        return np.array(ids, np.int64), np.array([*map(len, rows)], np.int64)

    number: Callable[[list[list[bytes]]], Ragged] = plain
    if call.setting("split") == "whitespace" and call.setting("ngrams", None) in (None, 1):
        standardize = _STANDARDIZE[call.setting("standardize")]
        number = WordNumberer(plain, known, vocabulary.first_bucket, standardize, length)

    def feed(shape: Sequence[Dim | None], dtype: str, pack: Callable[[Ids, Ids], Any]) -> Tensor:
        def read(given: Sequence[Any]) -> Any:
            texts = text.read(given)
            return pack(*number((texts[:, None] if texts.ndim == 1 else texts).tolist()))

        return feeds.computed(text.name, (text.shape[0], *shape), dtype, read)

    if vocabulary.mode == "int":
        return feed([length], "int64", partial(_padded, length=length, name=name))
    if vocabulary.depth <= _WIDEST_COUNTED:
        return weigh(
            call,
            vocabulary,
            feed([vocabulary.depth], vocabulary.dtype, partial(_counted, vocabulary=vocabulary)),
        )
    tally = feed([2, feeds.open_size()], "int64", _tallied)
    ids, counts = (ops.index(tally, [slice(None), i]) for i in range(2))
    encoded = encode(
        ids, "count", vocabulary.depth, "uint32", None if vocabulary.mode == "multi_hot" else counts
    )
    return weigh(call, vocabulary, ops.cast(encoded, vocabulary.dtype))


def _tokenizer(call: LayerCall) -> Callable[[list[bytes]], list[bytes]]:
    standardize, split = _STANDARDIZE[call.setting("standardize")], _SPLIT[call.setting("split")]
    ngrams = call.setting("ngrams", None) or 1
    require_parts(ngrams if isinstance(ngrams, int) else len(ngrams))
    widths = range(1, ngrams + 1) if isinstance(ngrams, int) else [int(width) for width in ngrams]

    def tokenize(sample: list[bytes]) -> list[bytes]:
        words = [word for text in sample for word in split(standardize(text))]
        if ngrams == 1:
            return words
        return [b" ".join(words[i : i + width]) for width in widths for i in range(len(words) - width + 1)]

    return tokenize


def _padded(ids: Ids, counts: Ids, length: int | None, name: str) -> Ids:
    if length is None and len(counts) and not len(ids):
        raise InputError(
            f"{name}: no text of the batch has a token, so Keras would make sequences of length 0. "
            "Leave these texts out, or give the layer an output_sequence_length"
        )
    return _in_rows(ids, counts, length, 0)


def _in_rows(values: Ids, counts: Ids, length: int | None, filling: int) -> Ids:
    result = np.full((len(counts), length or counts.max(initial=1)), filling, np.int64)
    result[np.arange(result.shape[1]) < counts[:, None]] = values
    return result


def _counted(ids: Ids, counts: Ids, vocabulary: Vocabulary) -> NDArray[Any]:
    places = (np.repeat(np.arange(len(counts)), counts) * vocabulary.depth + ids)[ids != vocabulary.mask_id]
    found = np.bincount(places, minlength=len(counts) * vocabulary.depth).reshape(-1, vocabulary.depth)
    return (found > 0 if vocabulary.mode == "multi_hot" else found).astype(vocabulary.dtype)


def _tallied(ids: Ids, counts: Ids) -> Ids:
    """[row, 0] has a row's distinct ids and [row, 1] how often each occurs. The rest is -1."""
    span = ids.max(initial=0) + 2  # an id may be -1
    pairs, tallies = np.unique(np.repeat(np.arange(len(counts)), counts) * span + ids + 1, return_counts=True)
    distinct = np.bincount(pairs // span, minlength=len(counts))
    return np.stack([_in_rows(x, distinct, None, -1) for x in (pairs % span - 1, tallies)], 1)
