"""Sentences to numbers, in Python before the native call."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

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
from fastinfer.lowering.budget import require_parts
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.registry import layer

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
    note="on a model input, in Python; not with custom functions, nor ragged. Without an "
    "`output_sequence_length`, a batch without any token is an InputError",
)
def text_vectorization(call: LayerCall, inputs: Any) -> Tensor:
    text, feeds = require_text(call, inputs), call.walker.feeds
    call.choice("ragged", [False], False)
    vocabulary = read_vocabulary(call, as_bytes, mask="", unknown="[UNK]", buckets=1)
    tokenize, number = _tokenizer(call), string_ids(call, vocabulary)
    length, name = call.setting("output_sequence_length", None), str(call.layer)
    if not (call.setting("split") or call.setting("ngrams", None) or length):  # each string is one token
        ids = feeds.numbered(text, lambda token: number(*tokenize([token])))
        return weigh(call, vocabulary, encode(ids, vocabulary.mode, vocabulary.depth, vocabulary.dtype))
    if vocabulary.mode == "one_hot" or len(text.shape) not in ((1, 2) if call.setting("split") else (2,)):
        raise call.unsupported("only a batch of texts or of token lists is implemented, and not one_hot")

    def rows(given: Sequence[Any]) -> list[list[int]]:
        texts = text.read(given)
        samples = (texts[:, None] if texts.ndim == 1 else texts).tolist()
        return [[number(token) for token in tokenize(sample)[:length]] for sample in samples]

    def feed(shape: Sequence[Dim | None], dtype: str, pack: Callable[[list[list[int]]], Any]) -> Tensor:
        return feeds.computed(text.name, (text.shape[0], *shape), dtype, lambda given: pack(rows(given)))

    if vocabulary.mode == "int":
        return feed([length], "int64", lambda rows: _padded(rows, length, name))
    if vocabulary.depth <= _WIDEST_COUNTED:
        return weigh(
            call, vocabulary, feed([vocabulary.depth], vocabulary.dtype, lambda x: _counted(x, vocabulary))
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


def _padded(rows: list[list[int]], length: int | None, name: str) -> NDArray[np.int64]:
    if length is None and rows and not any(rows):
        raise InputError(
            f"{name}: no text of the batch has a token, so Keras would make sequences of length 0. "
            "Leave these texts out, or give the layer an output_sequence_length"
        )
    result = np.zeros((len(rows), length or max(map(len, rows), default=1)), np.int64)
    for out, ids in zip(result, rows, strict=True):
        out[: len(ids)] = ids
    return result


def _counted(rows: list[list[int]], vocabulary: Vocabulary) -> NDArray[Any]:
    counts = np.zeros((len(rows), vocabulary.depth), vocabulary.dtype)
    for out, ids in zip(counts, rows, strict=True):
        np.add.at(out, [i for i in ids if i != vocabulary.mask_id], 1)
    return np.minimum(counts, 1) if vocabulary.mode == "multi_hot" else counts


def _tallied(rows: list[list[int]]) -> NDArray[np.int64]:
    """[row, 0] has a row's distinct ids and [row, 1] how often each occurs. The rest is -1."""
    tallies = [Counter(ids) for ids in rows]
    result = np.full((len(rows), 2, max([1, *map(len, tallies)])), -1, np.int64)
    for out, tally in zip(result, tallies, strict=True):
        out[:, : len(tally)] = list(tally), list(tally.values())
    return result
