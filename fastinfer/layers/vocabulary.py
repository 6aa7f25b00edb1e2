"""How a lookup layer numbers its tokens: a mask, then buckets for unknown tokens, then the known ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.call import LayerCall
from fastinfer.layers.categories import declared_dtype, output_mode

# What `adapt` needs, and what the vocabulary and the weights repeat.
LOOKUP_IGNORES = ("encoding", "has_input_vocabulary", "idf_weights", "max_tokens", "vocabulary_dtype")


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


def read_vocabulary(
    call: LayerCall, parse: Callable[[Any], Any], mask: Any, unknown: Any, buckets: int
) -> Vocabulary:
    """`parse` turns an item of the config, or a line of the vocabulary file, into a token."""
    mode, listed = output_mode(call), call.setting("vocabulary", None)
    if listed is None or isinstance(listed, str):  # a string is a path, which is never opened
        text = call.walker.saved.read_vocabulary(call.layer)
        if text is None:
            raise call.unsupported("the file does not hold its vocabulary; save the model as .keras")
        listed = text.decode().replace("\r\n", "\n").split("\n")
    special = ([mask] if mask is not None and mode == "int" else []) + [unknown] * buckets
    # Both forms occur: with the special tokens in front, and without.
    has_special = [str(item) for item in listed[: len(special)]] == [str(item) for item in special]
    tokens = [parse(item) for item in listed[len(special) if has_special else 0 :]]
    if call.setting("vocabulary_size", None) not in (None, len(special) + len(tokens)):
        raise call.malformed("its vocabulary has the wrong size, as when a token holds a line break")
    is_padded = call.setting("pad_to_max_tokens", False) and mode != "int"
    if mode == "tf_idf":
        dtype = call.dtype
    elif call.writer.generation >= 3 or (mode == "int" and call.policy == "string"):
        dtype = "int64"
    else:
        dtype = declared_dtype(call)
    padded_size = call.setting("max_tokens") if is_padded else None
    return Vocabulary(tokens, None if mask is None else parse(mask), buckets, mode, padded_size, dtype)


def weigh(call: LayerCall, vocabulary: Vocabulary, encoded: Tensor) -> Tensor:
    """`encoded`, times the inverse document frequencies if the layer's mode is "tf_idf"."""
    if vocabulary.mode != "tf_idf":
        return encoded
    return ops.cast(encoded, call.dtype) * call.weight("idf_weights", [vocabulary.depth], trainable=False)
