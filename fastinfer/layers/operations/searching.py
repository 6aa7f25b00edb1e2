"""Operations that look for values among others."""

from __future__ import annotations

from typing import Any

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.operands import floating, promoted, tensor
from fastinfer.layers.operations.ranges import linspace
from fastinfer.layers.operations.table import operation
from fastinfer.layers.preprocessing.categories import one_hot
from fastinfer.lowering.call import LayerCall


@operation("searchsorted")
def search_sorted(
    call: LayerCall, sorted_sequence: Any, values: Any, side: str = "left", out_type: str | None = None
) -> Tensor:
    """With more than one axis, each row of `values` is looked up in its own row of the sequence."""
    table, x = promoted(call, sorted_sequence, values)
    if table.rank > 1 or not table.is_static:
        table, x = ops.expand_dims(table, -2), ops.expand_dims(x, -1)
        y = ops.reduce("sum", table < x if side == "left" else ~(x < table), [-1])
        y = ops.reshape(y, x.shape[:-1])
    elif side == "left":  # all but the entries that are not below x, which a search of the opposites counts
        opposite = [-each if each.is_float else ~each for each in (ops.flip(table, 0), x)]
        y = ops.where(ops.equal(x, x), table.shape[0] - ops.search(*opposite), 0)
    else:
        y = ops.search(table, x)
    is_open = call.writer.has_keras_ops and not isinstance(table.shape[-1], int)
    return ops.cast(y, out_type or ("int64" if is_open else "int32"))


@operation("raw_ops.LowerBound")
def lower_bound(call: LayerCall, table: Any, values: Any, out_type: str = "int32") -> Tensor:
    return search_sorted(call, table, values, "left", out_type)


@operation("raw_ops.UpperBound")
def upper_bound(call: LayerCall, table: Any, values: Any, out_type: str = "int32") -> Tensor:
    return search_sorted(call, table, values, "right", out_type)


@operation("digitize bucketize", boundaries="bins")
def digitize(call: LayerCall, x: Tensor, bins: Any) -> Tensor:
    """TensorFlow holds the bins in float32, and compares integers as those."""
    x = x if x.is_float else ops.cast(x, "float32")
    return search_sorted(call, ops.cast(tensor(bins, "float32"), x.dtype), x, "right", "int32")


@operation("histogram", range="limits")
def histogram(call: LayerCall, x: Tensor, bins: int = 10, limits: Any = None) -> tuple[Tensor, Tensor]:
    """The counts and the edges. The last bin has both of its edges."""
    x = ops.reshape(floating(call, x), [-1])
    low, high = (
        tensor(each, x.dtype) for each in limits or (ops.reduce("min", x, [0]), ops.reduce("max", x, [0]))
    )
    margin = ops.cast(ops.equal(low, high), x.dtype) / 2
    edges = linspace(call, low - margin, high + margin, bins + 1)
    places = ops.where(ops.equal(x, high + margin), bins, search_sorted(call, edges, x, "right"))
    return ops.cast(ops.reduce("sum", one_hot(places - 1, bins), [0]), x.dtype), edges


@operation("isin")
def is_in(call: LayerCall, x: Tensor, candidates: Tensor, invert: bool = False) -> Tensor:
    x, candidates = promoted(call, x, candidates)
    found = ops.reduce("max", ops.equal(ops.expand_dims(x, -1), ops.reshape(candidates, [-1])), [-1])
    return ~found if invert else found


@operation("invert_permutation")
def invert_permutation(call: LayerCall, x: Tensor) -> Tensor:
    return ops.cast(ops.argsort_descending(~x), x.dtype)
