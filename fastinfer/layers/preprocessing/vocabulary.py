"""How a lookup layer numbers its tokens: a mask, then buckets for unknown tokens, then the known ones."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.preprocessing.categories import output_mode, result_dtype
from fastinfer.lowering.budget import require_table
from fastinfer.lowering.call import LayerCall

# These serve `adapt` and `get_vocabulary`. A layer that Keras has loaded compares UTF-8 in every `encoding`.
LOOKUP_IGNORES = ("encoding", "has_input_vocabulary", "max_tokens", "vocabulary_dtype")


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[Any]  # without the special ones
    mask: Any  # the token that stands for padding, or None
    buckets: int
    mode: str
    padded_size: int | None
    dtype: str  # of the encoded result

    @property
    def mask_id(self) -> int:
        """Where ids are counted rather than returned, padding gets one that counts nowhere."""
        return 0 if self.mode == "int" else -1

    @property
    def first_bucket(self) -> int:
        return int(self.mask is not None and self.mode == "int")

    @property
    def first_token(self) -> int:
        return self.first_bucket + self.buckets

    @property
    def depth(self) -> int:
        return self.padded_size or self.first_token + len(self.tokens)


def as_bytes(token: str | bytes) -> bytes:
    """A string of the config, as TensorFlow holds it."""
    return token if isinstance(token, bytes) else token.encode()


def read_vocabulary(
    call: LayerCall, parse: Callable[[Any], Any], mask: Any, unknown: Any, buckets: int
) -> Vocabulary:
    """`parse` turns an item of the config, or a line of the vocabulary file, into a token."""
    mode, listed = output_mode(call), call.setting("vocabulary", None)
    require_table(buckets)
    special = ([mask] if mask is not None and mode == "int" else []) + [unknown] * buckets
    is_listed = listed is not None and not isinstance(listed, str)  # a path is never opened
    items = _listed(call, list(listed), special) if is_listed else _stored(call, len(special))
    tokens = [parse(item) for item in items]
    if len(set(tokens)) < len(tokens):
        raise call.unsupported("a token occurs twice in its saved vocabulary, which Keras refuses too")
    is_padded = call.setting("pad_to_max_tokens", False) and mode != "int"
    counted = "int64" if call.writer.lookups_count_in_int64 else result_dtype(call)
    dtype = call.dtype if mode == "tf_idf" else counted
    padded_size = call.setting("max_tokens") if is_padded else None
    return Vocabulary(tokens, None if mask is None else parse(mask), buckets, mode, padded_size, dtype)


def _listed(call: LayerCall, items: list[Any], special: list[Any]) -> list[Any]:
    """The tokens that the layer was constructed with. The special ones may stand in front of them."""
    size = call.setting("vocabulary_size", None)
    # To Keras, b"[UNK]" is an ordinary token. A .keras file shows that by the size alone.
    if items[: len(special)] == special and size != len(special) + len(items):
        items = items[len(special) :]
    if size not in (None, len(special) + len(items)):
        raise call.unsupported(
            f"it had {size} tokens when it was saved, but Keras would read {len(special) + len(items)} back. "
            "Give its constructor the final vocabulary, as a list without the special tokens"
        )
    # Keras passes them through a NumPy array, whose strings cannot end in NUL.
    return [
        x.rstrip("\0") if isinstance(x, str) else x.rstrip(b"\0") if isinstance(x, bytes) else x
        for x in items
    ]


def _stored(call: LayerCall, special_count: int) -> list[str]:
    """The tokens that the layer learnt, from a file that has a line for each, after the special ones."""
    size, data = call.setting("vocabulary_size", None), call.walker.saved.read_vocabulary(call.layer)
    remedy = "Give the vocabulary to the layer's constructor as a list"
    if data is None:
        raise call.unsupported(
            f"the file does not hold its vocabulary. {remedy}, or adapt it and save as .keras"
        )
    try:
        lines = io.StringIO(data.decode(), newline=None).read().split("\n")
    except UnicodeDecodeError:
        raise call.unsupported(
            "its vocabulary is not in UTF-8, but in the code page of the system that saved it, which the "
            f"file does not name. {remedy}, or save with PYTHONUTF8=1"
        ) from None
    if size not in (None, len(lines)):
        raise call.unsupported(
            f"its {size} tokens were saved as {len(lines)} lines, as happens when one holds a line break "
            f"or a carriage return. {remedy}"
        )
    return lines[special_count:]


def weigh(call: LayerCall, vocabulary: Vocabulary, encoded: Tensor) -> Tensor:
    """`encoded`, times the inverse document frequencies if the layer's mode is "tf_idf"."""
    if vocabulary.mode != "tf_idf":
        return encoded
    return ops.cast(encoded, call.dtype) * _inverse_frequencies(call, vocabulary)


def _inverse_frequencies(call: LayerCall, vocabulary: Vocabulary) -> Tensor:
    given = call.setting("idf_weights", None)
    is_keras_3_hdf5 = call.writer.hdf5_lacks_idf_weights and call.writer.backend is not None
    if given is None or not is_keras_3_hdf5 or call.walker.saved.stored_weights(call.layer):
        return call.weight("idf_weights", [vocabulary.depth], trainable=False)
    # Only the config has them. Special tokens that it leaves out get their average.
    front = [np.mean(given)] * (vocabulary.first_token + len(vocabulary.tokens) - len(given))
    weights = ops.constant([*front, *given], call.dtype)
    return ops.pad(weights, [(0, vocabulary.depth - weights.shape[0])])
