"""Texts that are split into tokens, and then padded to a tensor or counted, as TextVectorization does it.

TensorFlow holds the tokens of a batch in one flat vector, and says beside it which row each is from. Here
the steps on that vector are put off until the padding, and then run on the padded tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import InputError
from fastinfer.formats import limits
from fastinfer.formats.tensorflow.graph import Node
from fastinfer.graph import ops
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.sizes import as_integers, known_values
from fastinfer.layers.preprocessing.categories import encode
from fastinfer.layers.tensorflow.kernels import kernel
from fastinfer.layers.tensorflow.values import Refusal, Table
from fastinfer.lowering.budget import require_parts, require_table
from fastinfer.lowering.feeds import Text

if TYPE_CHECKING:
    from fastinfer.layers.tensorflow.scope import Scope

_ON_EACH_TOKEN = (
    "Add", "AddV2", "Cast", "Equal", "LogicalAnd", "LogicalNot", "LogicalOr", "LookupTableFindV2", "NotEqual",
    "SelectV2", "StaticRegexReplace", "StringLower", "StringToHashBucketFast", "StringToHashBucketStrong",
)  # fmt: skip
_WHOLE_PARTITIONS = (["FIRST_DIM_SIZE", "VALUE_ROWIDS"], ["ROW_SPLITS"])
_REFUSAL = "the tokens of a split text can only be looked up or hashed, and then padded or counted"
_ON_SIZES = (
    "Add", "AddV2", "Cast", "ConcatV2", "Greater", "Max", "Mul", "Pack", "Prod", "Shape", "Size",
    "StridedSlice",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class _Split:
    text: Text
    tokenize: Callable[[bytes], list[bytes]]
    has_ngrams: bool = False


@dataclass(frozen=True, eq=False)
class _Tokens:
    """A value for each token, as a function of the padded tokens."""

    split: _Split
    compute: Callable[[Text], Any]
    depth: int = 0


@dataclass(frozen=True)
class _Partition:
    """Which tokens belong to which row, in one of TensorFlow's ways to say so; or a step on the way there."""

    split: _Split
    kind: str


def is_ragged(x: Any) -> bool:
    return isinstance(x, _Tokens | _Partition)


@kernel("StringSplitV2")
def split_text(scope: Scope, node: Node, text: Any, separator: Any) -> list[Any]:
    if not isinstance(separator, np.ndarray) or node.attributes.get("maxsplit", -1) > 0:
        raise Refusal("it is implemented only for a constant separator, and without maxsplit")
    between = separator.item() or None
    split = _Split(_vector(text), lambda string: string.split(between))
    return [_Partition(split, "indices"), _as_split(split), _Partition(split, "shape")]


@kernel("UnicodeDecode")
def split_characters(scope: Scope, node: Node, text: Any) -> list[Any]:
    """The code points can only be encoded again, one by one."""
    _require_plain_utf8(node)
    split = _Split(_vector(text), lambda string: [x.encode() for x in string.decode(errors="replace")])
    return [_Partition(split, "ROW_SPLITS"), _Partition(split, "codes")]


@kernel("RaggedBincount", "RaggedTensorToTensor", "StringNGrams", "UnicodeEncode")
def on_other_ragged(scope: Scope, node: Node, *operands: Any) -> None:
    """The tokens of a split text go to `on_ragged`."""
    raise Refusal("ragged tensors are implemented only for the tokens of a split text")


def _vector(text: Any) -> Text:
    if not isinstance(text, Text) or len(text.shape) != 1:
        raise Refusal("it is implemented only for a vector of texts from an input")
    return text


def _as_split(split: _Split) -> _Tokens:
    return _Tokens(split, lambda padded: padded)


def _require_plain_utf8(node: Node) -> None:
    usual = {"errors": "replace", "replacement_char": 0xFFFD, "replace_control_characters": False}
    usual |= dict.fromkeys(("input_encoding", "output_encoding"), "UTF-8")
    if any(node.attributes.get(key, value) != value for key, value in usual.items()):
        raise Refusal("it is implemented only for UTF-8, with the usual handling of errors")


def on_ragged(scope: Scope, node: Node, operands: list[Any]) -> list[Any]:
    """The results of a node of which some operands are tokens or partitions."""
    split, *others = {x.split for x in operands if is_ragged(x)}
    if others:
        raise Refusal(_REFUSAL)
    match node.op, operands:
        case "RaggedTensorToTensor", _:
            return [_as_tensor(scope, node, *operands)]
        case "RaggedBincount", [_Partition(kind="ROW_SPLITS"), _Tokens() as ids, Tensor() as size, weights]:
            return [_counted(scope, node, ids, size, weights)]
        case "StringNGrams", [_Tokens(depth=0), _Partition(kind="ROW_SPLITS")]:
            return [_as_split(split := _ngrams(node, split)), _Partition(split, "ROW_SPLITS")]
        case "UnicodeEncode", [_Partition(kind="codes"), _Partition(kind="each code")]:
            _require_plain_utf8(node)
            return [_as_split(split)]
        case "Minimum", [bound, _Partition(kind=kind)] if kind == f"at least {_meaning(bound)}":
            return [bound]
        case "Max" | "Size", [_Tokens(), *_]:
            return [_Partition(split, "unknown")]
    if not any(isinstance(x, _Tokens) for x in operands):
        return [_Partition(split, _kind_of(node, operands))]
    is_alike = all(isinstance(x, _Tokens | Table) or getattr(x, "shape", None) == () for x in operands)
    if node.op not in _ON_EACH_TOKEN or not is_alike:
        raise Refusal(_REFUSAL)

    @cache
    def compute(padded: Text) -> Any:
        return scope.apply(node, [x.compute(padded) if isinstance(x, _Tokens) else x for x in operands])[0]

    depth = 1 + max(x.depth for x in operands if isinstance(x, _Tokens))
    limits.enforce("MAX_NESTING", depth, "The number of steps on the tokens of a text")
    return [_Tokens(split, compute, depth)]


def _meaning(x: Any) -> Any:
    return x.kind if isinstance(x, _Partition) else known_values(x)


def _kind_of(node: Node, operands: list[Any]) -> str:
    """What a node makes of partitions. From the rows' numbers, TensorFlow counts its way to their ends."""
    is_on = [key for key, value in node.attributes.items() if value is True]
    masks = [node.attributes.get(f"{name}_mask", 0) for name in ("begin", "end", "shrink_axis")]
    match [node.op, *map(_meaning, operands)]:
        case ["Cast", str(kind)] if node.attributes["DstT"] in ("int32", "int64"):
            return kind
        case ["StridedSlice", "indices", [0, 0], _, [1, 1]] if masks == [1, 1, 2]:
            return "VALUE_ROWIDS"
        case ["Reshape", "VALUE_ROWIDS", [-1]]:
            return "VALUE_ROWIDS"
        case ["StridedSlice", "shape", [0], _, [1]] if masks == [0, 0, 1]:
            return "FIRST_DIM_SIZE"
        case ["Maximum", "FIRST_DIM_SIZE" | int() as bound, _]:
            return f"at least {bound}"
        case ["Bincount" | "DenseBincount", "VALUE_ROWIDS", "FIRST_DIM_SIZE", []] if not is_on:
            return "lengths"
        case ["Cumsum", "lengths", 0] if not is_on:
            return "ends"
        case ["ConcatV2", [0], "ends", 0]:
            return "ROW_SPLITS"
        case ["ExpandDims", "codes", 1] | ["Reshape", "codes in a column", _]:
            return "codes" if node.op == "Reshape" else "codes in a column"
        case ["Shape", "codes in a column"]:
            return "shape of the column"
        case ["StridedSlice", "shape of the column", [0], _, [1]] if masks == [0, 0, 1]:
            return "count of codes"
        case ["AddV2", "count of codes", 1]:
            return "count of codes + 1"
        case ["Range", 0, "count of codes + 1", 1] | ["Mul", "each code", 1]:
            return "each code"
        case [op, *_] if op in _ON_SIZES:
            return "unknown"
    raise Refusal(_REFUSAL)


def _ngrams(node: Node, words: _Split) -> _Split:
    widths, between = list(node.attributes["ngram_widths"]), node.attributes["separator"].encode()
    if node.attributes["pad_width"] or node.attributes["preserve_short_sequences"] or min(widths) < 1:
        raise Refusal("n-grams are implemented only without padding, and without those that are too short")
    if words.has_ngrams:
        raise Refusal("n-grams of n-grams are not implemented")
    require_parts(len(widths))

    def tokenize(string: bytes) -> list[bytes]:
        found = words.tokenize(string)
        return [between.join(found[i : i + n]) for n in widths for i in range(len(found) - n + 1)]

    return _Split(words.text, tokenize, has_ngrams=True)


def _counted(scope: Scope, node: Node, tokens: _Tokens, size: Tensor, weights: Any) -> Tensor:
    if not isinstance(weights, Tensor) or 0 not in weights.shape:
        raise Refusal("weights for the tokens are not implemented")
    is_token, ids = _padded(scope, tokens, scope.call.walker.feeds.open_size())
    mode = "multi_hot" if node.attributes.get("binary_output", False) else "count"
    counts = encode(ops.where(is_token, ids, -1), mode, as_integers(scope.call, size), "uint32")
    return ops.cast(counts, weights.dtype)


def _as_tensor(
    scope: Scope, node: Node, shape: Tensor, tokens: Any, default: Any, *partitions: Any
) -> Tensor:
    kinds = [x.kind if isinstance(x, _Partition) else None for x in partitions]
    sizes = as_integers(scope.call, shape)
    rows, length = [-1, -1] if sizes == -1 else sizes
    is_plain = kinds == node.attributes["row_partition_types"] and kinds in _WHOLE_PARTITIONS
    if not (is_plain and rows == -1 and isinstance(tokens, _Tokens) and isinstance(default, Tensor)):
        raise Refusal(_REFUSAL)
    require_table(length)
    return ops.where(*_padded(scope, tokens, length if length >= 0 else None), default)


def _padded(scope: Scope, tokens: _Tokens, length: Dim | None) -> tuple[Tensor, Tensor]:
    """Where the rows have tokens, and their values. Unless `length` is a number, the longest row decides."""
    text, tokenize, name = tokens.split.text, tokens.split.tokenize, str(scope.call.layer)

    def grid(given: Sequence[Any]) -> NDArray[np.object_]:
        """The tokens, and None where a row has ended."""
        lines = [tokenize(string) for string in text.read(given)]
        if length is None and lines and not any(lines):
            raise InputError(f"{name}: no text of the batch has a token, so the sequences would be empty")
        width = length if isinstance(length, int) else max([1, *map(len, lines)])
        result = np.full((len(lines), width), None, object)
        for out, line in zip(result, lines, strict=True):
            out[: len(line)] = line[:width]
        return result

    def strings(given: Sequence[Any]) -> NDArray[np.object_]:
        found = grid(given)
        found[~are_tokens(found)] = b""
        return found

    def are_tokens(found: NDArray[np.object_]) -> NDArray[np.bool_]:
        return np.array([x is not None for x in found.flat], bool).reshape(found.shape)

    sizes = (text.shape[0], length)
    is_token = scope.call.walker.feeds.computed(text.name, sizes, "bool", lambda x: are_tokens(grid(x)))
    return is_token, tokens.compute(Text(text.name, is_token.shape, strings))
