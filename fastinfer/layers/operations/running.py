"""Running totals, and differences between neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.spatial import cut
from fastinfer.layers.operations.operands import along, result_dtype
from fastinfer.layers.operations.reductions import log_sum_exp
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.budget import require_parts, require_table
from fastinfer.lowering.call import LayerCall


def _running(
    names: str, accumulate: Callable[[LayerCall, Tensor], Tensor], neutral: float
) -> Callable[..., Tensor]:
    """Registers a running total, given as a function of the last axis."""

    @operation(names)
    def implementation(
        call: LayerCall,
        x: Any,
        axis: Any = None,
        exclusive: bool = False,
        reverse: bool = False,
        dtype: str | None = None,
    ) -> Tensor:
        x, axis = along(call, x, axis, tensorflow_default=0)
        dtype = result_dtype(call, dtype, x.dtype)
        x = ops.move_axis(ops.cast(ops.cast(x, dtype), "int32" if dtype == "bool" else dtype), axis, -1)
        x = ops.flip(x, -1) if reverse else x
        first = max(neutral, float(np.finfo(x.dtype).min)) if x.is_float else neutral
        y = accumulate(call, _delayed(x, 1, first) if exclusive else x)
        return ops.move_axis(ops.flip(y, -1) if reverse else y, -1, axis)

    return implementation


def _delayed(x: Tensor, steps: int, fill: float) -> Tensor:
    return cut(ops.pad(x, [*[(0, 0)] * (x.rank - 1), (steps, 0)], fill), x.rank - 1, 0, x.shape[-1])


def _prefixes(x: Tensor, fill: float) -> Tensor:
    """[..., n, n], where row i has the elements up to number i."""
    require_table(x.shape[-1] * x.shape[-1])
    positions = ops.arange(x.shape[-1])
    return ops.where(positions <= ops.expand_dims(positions, 1), ops.expand_dims(x, -2), fill)


def _running_product(call: LayerCall, x: Tensor) -> Tensor:
    """A fixed length takes as many passes as it has bits. An open one takes a product for each element."""
    if not isinstance(length := x.shape[-1], int):
        return ops.reduce("prod", _prefixes(x, 1), [-1])
    y = (
        ops.cast(x, "float64") if x.is_float else x
    )  # a part of a product may overflow where the whole does not
    for bit in range(max(length - 1, 0).bit_length()):
        y = y * _delayed(y, 1 << bit, 1)
    return ops.cast(y, x.dtype)


cumsum = _running("cumsum", lambda _, x: ops.cumsum(x, -1), 0)
cumprod = _running("cumprod", _running_product, 1)
_running(
    "cumulative_logsumexp",
    lambda call, x: ops.squeeze(log_sum_exp(call, _prefixes(x, -math.inf), [-1]), -1),
    -math.inf,
)


@operation("diff")
def difference(call: LayerCall, x: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    require_parts(n)
    for _ in range(n):
        later = ops.slice_axis(x, axis, 1, None)
        earlier = cut(x, ops.normal_axis(axis, x.rank), 0, later.shape[axis])
        x = ops.not_equal(later, earlier) if x.dtype == "bool" else later - earlier
    return x
