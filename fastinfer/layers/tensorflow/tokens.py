"""Texts that are split into tokens, and padded to a tensor again, as TextVectorization does it.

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
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.sizes import as_integers, known_values
from fastinfer.layers.tensorflow.kernels import kernel
from fastinfer.layers.tensorflow.values import Refusal, Table
from fastinfer.lowering.budget import require_table
from fastinfer.lowering.feeds import Text

if TYPE_CHECKING:
    from fastinfer.layers.tensorflow.scope import Scope

_ON_EACH_TOKEN = (
    "Add", "AddV2", "Cast", "Equal", "LogicalAnd", "LogicalNot", "LogicalOr", "LookupTableFindV2", "NotEqual",
    "SelectV2", "StaticRegexReplace", "StringLower", "StringToHashBucketFast", "StringToHashBucketStrong",
)  # fmt: skip
_WHOLE_PARTITIONS = (["FIRST_DIM_SIZE", "VALUE_ROWIDS"], ["ROW_SPLITS"])
_REFUSAL = "the tokens of a split text can only be looked up or hashed, and then padded to a tensor"


@dataclass(frozen=True, eq=False)
class _Split:
    text: Text
    tokenize: Callable[[bytes], list[bytes]]


@dataclass(frozen=True, eq=False)
class _Tokens:
    """A value for each token, as a function of the padded tokens."""

    split: _Split
    compute: Callable[[Text], Any]
    depth: int = 0


@dataclass(frozen=True)
class _Partition:
    """Which tokens belong to which row, in one of TensorFlow's ways to say so."""

    split: _Split
    kind: str


def is_ragged(x: Any) -> bool:
    return isinstance(x, _Tokens | _Partition)


@kernel("StringSplitV2")
def split_text(scope: Scope, node: Node, text: Any, separator: Any) -> list[Any]:
    if not isinstance(text, Text) or len(text.shape) != 1 or not isinstance(separator, np.ndarray):
        raise Refusal("it is implemented only for a vector of texts from an input, and a constant separator")
    if node.attributes.get("maxsplit", -1) > 0:
        raise Refusal("maxsplit is not implemented")
    between = separator.item() or None
    split = _Split(text, lambda string: string.split(between))
    return [_Partition(split, "indices"), _Tokens(split, lambda padded: padded), _Partition(split, "shape")]


@kernel("RaggedTensorToTensor")
def pad_other(scope: Scope, node: Node, *operands: Any) -> None:
    """The tokens of a split text go to `on_ragged`."""
    raise Refusal("ragged tensors are implemented only for the tokens of a split text")


def on_ragged(scope: Scope, node: Node, operands: list[Any]) -> list[Any]:
    """The results of a node of which some operands are tokens or partitions."""
    splits = {x.split for x in operands if is_ragged(x)}
    split = splits.pop()
    if not splits and node.op == "RaggedTensorToTensor":
        return [_padded(scope, node, *operands)]
    if not splits and not any(isinstance(x, _Tokens) for x in operands):
        return [_Partition(split, _kind_of(node, operands))]
    is_alike = all(isinstance(x, _Tokens | Table) or getattr(x, "shape", None) == () for x in operands)
    if splits or node.op not in _ON_EACH_TOKEN or not is_alike:
        raise Refusal(_REFUSAL)

    @cache
    def compute(padded: Text) -> Any:
        return scope.apply(node, [x.compute(padded) if isinstance(x, _Tokens) else x for x in operands])[0]

    depth = 1 + max(x.depth for x in operands if isinstance(x, _Tokens))
    limits.enforce("MAX_NESTING", depth, "The number of steps on the tokens of a text")
    return [_Tokens(split, compute, depth)]


def _kind_of(node: Node, operands: list[Any]) -> str:
    """What a node makes of partitions. From the rows' numbers, TensorFlow counts its way to their ends."""
    given = [x.kind if isinstance(x, _Partition) else known_values(x) for x in operands]
    is_on = [key for key, value in node.attributes.items() if value is True]
    masks = [node.attributes.get(f"{name}_mask", 0) for name in ("begin", "end", "shrink_axis")]
    match [node.op, *given]:
        case ["Cast", str(kind)] if node.attributes["DstT"] in ("int32", "int64"):
            return kind
        case ["StridedSlice", "indices", [0, 0], _, [1, 1]] if masks == [1, 1, 2]:
            return "VALUE_ROWIDS"
        case ["Reshape", "VALUE_ROWIDS", [-1]]:
            return "VALUE_ROWIDS"
        case ["StridedSlice", "shape", [0], _, [1]] if masks == [0, 0, 1]:
            return "FIRST_DIM_SIZE"
        case ["Maximum", "FIRST_DIM_SIZE", _]:
            return "at least the rows"
        case ["Minimum", "FIRST_DIM_SIZE", "at least the rows"]:
            return "FIRST_DIM_SIZE"
        case ["Bincount" | "DenseBincount", "VALUE_ROWIDS", "FIRST_DIM_SIZE", []] if not is_on:
            return "lengths"
        case ["Cumsum", "lengths", 0] if not is_on:
            return "ends"
        case ["ConcatV2", [0], "ends", 0]:
            return "ROW_SPLITS"
        case ["Add" | "AddV2" | "Cast" | "Greater" | "Max" | "Mul" | "Prod" | "Shape" | "Size", *_]:
            return "unknown"
    raise Refusal(_REFUSAL)


def _padded(scope: Scope, node: Node, shape: Tensor, tokens: Any, default: Any, *partitions: Any) -> Tensor:
    kinds = [x.kind if isinstance(x, _Partition) else None for x in partitions]
    sizes = as_integers(scope.call, shape)
    rows, length = [-1, -1] if sizes == -1 else sizes
    is_plain = kinds == node.attributes["row_partition_types"] and kinds in _WHOLE_PARTITIONS
    if not (is_plain and rows == -1 and isinstance(tokens, _Tokens) and isinstance(default, Tensor)):
        raise Refusal(_REFUSAL)
    require_table(length)
    text, tokenize, name = tokens.split.text, tokens.split.tokenize, str(scope.call.layer)

    def grid(given: Sequence[Any]) -> NDArray[np.object_]:
        """The tokens, and None where a row has ended."""
        lines = [tokenize(string) for string in text.read(given)]
        width = length if length >= 0 else max(map(len, lines), default=1)
        if length < 0 and not width:
            raise InputError(f"{name}: no text of the batch has a token, so the sequences would be empty")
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

    sizes = (text.shape[0], length if length >= 0 else None)
    is_token = scope.call.walker.feeds.computed(text.name, sizes, "bool", lambda x: are_tokens(grid(x)))
    return ops.where(is_token, tokens.compute(Text(text.name, is_token.shape, strings)), default)
