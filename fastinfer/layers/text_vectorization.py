"""Sentences to numbers, in Python before the native call."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.formats import Layer
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.budget import require_parts
from fastinfer.layers.call import LayerCall
from fastinfer.layers.lookups import require_text, string_ids
from fastinfer.layers.registry import layer
from fastinfer.layers.vocabulary import LOOKUP_IGNORES, Vocabulary, as_bytes, read_vocabulary, weigh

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
    note="on a model input, in Python; not with custom functions, nor ragged or sparse. Without an "
    "`output_sequence_length`, a batch of empty texts gets one padding token, where Keras gives it none",
)
def text_vectorization(call: LayerCall, inputs: Any) -> Tensor:
    text = require_text(call, inputs)
    call.choice("ragged", [False], False)
    vocabulary = read_vocabulary(call, as_bytes, mask="", unknown="[UNK]", buckets=1)
    if vocabulary.mode == "one_hot" or len(text.shape) not in ((1, 2) if call.setting("split") else (2,)):
        raise call.unsupported("only a batch of texts or of token lists is implemented, and not one_hot")
    tokenize, number = _tokenizer(call), string_ids(call, vocabulary)
    length = call.setting("output_sequence_length", None)

    def read(given: Sequence[Any]) -> NDArray[Any]:
        texts = text.read(given)
        samples = (texts[:, None] if texts.ndim == 1 else texts).tolist()
        rows = [[number(token) for token in tokenize(sample)[:length]] for sample in samples]
        return _padded(rows, length) if vocabulary.mode == "int" else _counted(rows, vocabulary)

    shape = (text.shape[0], length if vocabulary.mode == "int" else vocabulary.depth)
    return weigh(call, vocabulary, call.walker.feeds.computed(text.name, shape, vocabulary.dtype, read))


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


def _padded(rows: list[list[int]], length: int | None) -> NDArray[np.int64]:
    result = np.zeros((len(rows), length or max([1, *map(len, rows)])), np.int64)
    for out, ids in zip(result, rows, strict=True):
        out[: len(ids)] = ids
    return result


def _counted(rows: list[list[int]], vocabulary: Vocabulary) -> NDArray[Any]:
    counts = np.zeros((len(rows), vocabulary.depth), vocabulary.dtype)
    for out, ids in zip(counts, rows, strict=True):
        np.add.at(out, [i for i in ids if i != vocabulary.mask_id], 1)
    return np.minimum(counts, 1) if vocabulary.mode == "multi_hot" else counts
