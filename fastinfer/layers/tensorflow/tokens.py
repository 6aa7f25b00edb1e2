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
from fastinfer.layers.budget import require_table
from fastinfer.layers.feeds import Text
from fastinfer.layers.operations.sizes import as_integers, known_values
from fastinfer.layers.tensorflow.kernels import kernel
from fastinfer.layers.tensorflow.values import Refusal, Table

if TYPE_CHECKING:
    from fastinfer.layers.tensorflow.scope import Scope

_ON_EACH_TOKEN = (
    "Add", "AddV2", "Cast", "Equal", "LogicalAnd", "LogicalNot", "LogicalOr", "LookupTableFindV2", "NotEqual",
    "SelectV2", "StaticRegexReplace", "StringLower", "StringToHashBucketFast", "StringToHashBucketStrong",
)  # fmt: skip
# The slices that take the sparse result of a split apart: of what, (starts, masks), and what they give.
_SLICES = {
    ("indices", (0, 0), (1, 1, 2)): "VALUE_ROWIDS",
    ("shape", (0,), (0, 0, 1)): "FIRST_DIM_SIZE",
}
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
    split, first = splits.pop(), operands[0]
    if not splits and node.op == "RaggedTensorToTensor":
        return [_padded(scope, node, *operands)]
    if isinstance(first, _Partition) and node.op == "Cast" and node.attributes["DstT"] in ("int32", "int64"):
        return [first]
    if isinstance(first, _Partition) and node.op == "StridedSlice":
        masks = tuple(node.attributes.get(f"{name}_mask", 0) for name in ("begin", "end", "shrink_axis"))
        kind = _SLICES.get((first.kind, tuple(known_values(operands[1])), masks))
        if kind and set(known_values(operands[3])) == {1}:
            return [_Partition(split, kind)]
    is_alike = all(isinstance(x, _Tokens | Table) or getattr(x, "shape", None) == () for x in operands)
    if splits or node.op not in _ON_EACH_TOKEN or not is_alike:
        raise Refusal(_REFUSAL)

    @cache
    def compute(padded: Text) -> Any:
        return scope.apply(node, [x.compute(padded) if isinstance(x, _Tokens) else x for x in operands])[0]

    depth = 1 + max(x.depth for x in operands if isinstance(x, _Tokens))
    limits.enforce("MAX_NESTING", depth, "The number of steps on the tokens of a text")
    return [_Tokens(split, compute, depth)]


def _padded(scope: Scope, node: Node, shape: Tensor, tokens: Any, default: Any, *partitions: Any) -> Tensor:
    kinds = [x.kind if isinstance(x, _Partition) else None for x in partitions]
    sizes = as_integers(scope.call, shape)
    rows, length = [-1, -1] if sizes == -1 else sizes
    is_plain = kinds == node.attributes["row_partition_types"] == ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]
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
