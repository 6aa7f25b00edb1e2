"""Operations that put elements at given positions, or combine those that share a position."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastinfer.graph import dims, ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.indexing import flat_positions
from fastinfer.layers.operations.operands import promoted, tensor
from fastinfer.layers.operations.sizes import as_sizes
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.budget import require_table
from fastinfer.lowering.call import LayerCall

_COMBINATIONS = {"add": "sum", "max": "max", "min": "min", "mul": "prod"}
_ELEMENTWISE = {"sum": "add", "max": "maximum", "min": "minimum", "prod": "multiply"}


def _hits(slots: Tensor, count: Dim) -> Tensor:
    """[count, items]: which items go to each slot."""
    require_table(count * dims.size(slots.shape) if slots.is_static else count)
    return ops.equal(ops.expand_dims(ops.arange(count), 1), ops.reshape(ops.cast(slots, "int64"), [-1]))


def _combined(kind: Any, hits: Tensor, items: Tensor, empty: float) -> Tensor:
    """[slots, features] from items[items, features]. A slot that gets nothing holds `empty`."""
    if kind != "sum" or not items.is_float:
        return ops.reduce(kind, ops.where(ops.expand_dims(hits, 2), items, empty), [1])
    # A product is far faster, but would carry an infinity or NaN into every slot, so those are counted apart.
    finite = ops.where(abs(items) < math.inf, items, 0)
    total, rising, falling = (
        ops.matmul(ops.cast(hits, items.dtype), ops.cast(each, items.dtype))
        for each in (finite, ~(items < math.inf), ~(items > -math.inf))
    )
    total = ops.where(rising > 0, math.inf, total)
    return ops.where(falling > 0, total - math.inf, total)


def _neutral(kind: str, dtype: str) -> Any:
    """What TensorFlow starts from: for the extremes, the end of the finite numbers."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    limits = np.finfo(dtype) if dtype.startswith("float") else np.iinfo(dtype)
    return limits.min if kind == "max" else limits.max


def _register_segments(kind: str) -> None:
    def segments(call: LayerCall, data: Tensor, ids: Tensor, count: Any, is_sorted: bool) -> Tensor:
        if count is None and not isinstance(ids.op, p.Constant):
            raise call.unsupported("without num_segments, the shape of its result depends on values")
        count = int(ids.op.array.max()) + 1 if isinstance(ids.op, p.Constant) and count is None else count
        count, rest = as_sizes(call, count), data.shape[ids.rank :]
        ids = ops.cast(ids, "int64")
        hits = _hits(ops.check(ids, ids >= count, "a segment id is out of range"), count)
        items = ops.reshape(data, (hits.shape[1], dims.size(rest)))
        reduction = "sum" if kind in ("mean", "sqrt_n") else kind
        y = _combined(reduction, hits, items, _neutral(reduction, data.dtype))
        members = ops.reduce("sum", hits, [1], keepdims=True)
        if kind != reduction:
            divisor = ops.cast(ops.maximum(members, 1), y.dtype)
            y = y / (divisor if kind == "mean" else ops.sqrt(divisor))
        elif is_sorted and kind != "prod":
            y = ops.where(members > 0, y, 0)
        return ops.reshape(y, (count, *rest))

    @operation(
        f"segment_{kind} unsorted_segment_{kind}" if kind in _ELEMENTWISE else f"unsorted_segment_{kind}"
    )
    def unsorted(
        call: LayerCall, data: Tensor, segment_ids: Tensor, num_segments: Any = None, sorted: bool = False
    ) -> Tensor:
        """Items with a negative id are dropped."""
        return segments(call, data, segment_ids, num_segments, sorted)

    @operation(f"tf.segment_{kind}")
    def in_order(call: LayerCall, data: Tensor, segment_ids: Tensor) -> Tensor:
        return segments(call, data, segment_ids, None, True)


for _kind in (*_ELEMENTWISE, "mean", "sqrt_n"):
    _register_segments(_kind)


@operation("scatter_update tf.tensor_scatter_nd_update raw_ops.TensorScatterUpdate")
def scatter_update(
    call: LayerCall, x: Any, indices: Tensor, updates: Any, reduction: str | None = None
) -> Tensor:
    """Without a reduction, the last update of a position counts."""
    x, updates = promoted(call, x, updates)
    depth = dims.fixed(indices.shape[-1])
    count, features = dims.size(x.shape[:depth]), dims.size(x.shape[depth:])
    hits = _hits(flat_positions(indices, x.shape[:depth]), count)
    items, slots = ops.reshape(updates, (hits.shape[1], features)), ops.reshape(x, (count, features))
    last = ops.reduce("max", ops.where(hits, ops.arange(hits.shape[1]), -1), [1], keepdims=True)
    if reduction is None:
        changed = ops.take_along(items, last, 0)
    else:
        kind = _COMBINATIONS[reduction]
        empty = {"max": -math.inf, "min": math.inf}.get(kind) if x.is_float else None
        combined = _combined(kind, hits, items, empty or _neutral(kind, x.dtype))
        changed = ops.elementwise(_ELEMENTWISE[kind], slots, combined)
    return ops.reshape(ops.where(last >= 0, changed, slots), x.shape)


def _register_scatter(name: str) -> None:
    @operation(f"tf.tensor_scatter_nd_{name} raw_ops.TensorScatter{name.title()}")
    def implementation(call: LayerCall, x: Any, indices: Tensor, updates: Any) -> Tensor:
        x, updates = promoted(call, x, updates)
        return scatter_update(call, x, indices, *((-updates, "add") if name == "sub" else (updates, name)))


for _name in ("add", "max", "min", "sub"):
    _register_scatter(_name)


@operation("scatter scatter_nd", updates="values")
def scatter(call: LayerCall, indices: Tensor, values: Tensor, shape: Any) -> Tensor:
    return scatter_update(call, ops.full(as_sizes(call, shape), 0, values.dtype), indices, values, "add")


@operation("slice_update")
def slice_update(call: LayerCall, x: Any, start_indices: Any, updates: Any) -> Tensor:
    """A block that would stick out is moved until it fits."""
    (x, updates), starts = promoted(call, x, updates), tensor(start_indices, "int64")
    inside = tensor(True)
    for axis, (length, size) in enumerate(zip(x.shape, updates.shape, strict=True)):
        if size != length:
            x = ops.require(x, length, ">=", size, "the update is larger than the tensor")
            positions = ops.arange(length) - ops.clip(ops.index(starts, [axis]), 0, length - size)
            updates = ops.gather(updates, positions, axis)
            inside = inside & ops.reshape(
                (positions >= 0) & (positions < size), (length, *[1] * (x.rank - axis - 1))
            )
    return ops.where(inside, updates, x)
