"""Operations along whole axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.budget import require_parts
from fastinfer.layers.call import LayerCall
from fastinfer.layers.operations.operands import along, axes_of, floating, result_dtype, tensor
from fastinfer.layers.operations.sizes import as_sizes
from fastinfer.layers.operations.table import operation
from fastinfer.layers.spatial import cut

_Axes = list[int]


def _total_dtype(call: LayerCall, x: Tensor) -> str:
    """Keras 3 sums narrow integers in 32 bits."""
    if call.writer.generation < 3 or x.dtype not in ("bool", "int8", "int16", "uint8", "uint16"):
        return x.dtype
    return "uint32" if x.dtype.startswith("u") else "int32"


def _mean(call: LayerCall, x: Tensor, axes: _Axes) -> Tensor:
    if x.is_float or call.writer.generation >= 3:
        return ops.mean(floating(call, x), axes, keepdims=True)
    return _whole_mean(x, axes)


def _whole_mean(x: Tensor, axes: _Axes) -> Tensor:
    total = ops.reduce("sum", ops.cast(x, "int64"), axes, keepdims=True)
    whole = ops.elementwise("floor_divide", abs(total), dims.size(x.shape[axis] for axis in axes))
    return ops.cast(ops.where(total < 0, -whole, whole), x.dtype)  # TensorFlow rounds towards zero


def variance(call: LayerCall, x: Tensor, axes: _Axes) -> Tensor:
    centred = floating(call, x) - ops.mean(floating(call, x), axes, keepdims=True)
    return ops.mean(centred * centred, axes, keepdims=True)


def _log_sum_exp(call: LayerCall, x: Tensor, axes: _Axes) -> Tensor:
    x = floating(call, x)
    top = ops.reduce("max", x, axes, keepdims=True)
    top = ops.where(abs(top) < math.inf, top, 0)
    return ops.log(ops.reduce("sum", ops.exp(x - top), axes, keepdims=True)) + top


# Each keeps the reduced axes, with size 1.
_REDUCTIONS: dict[str, Callable[[LayerCall, Tensor, _Axes], Tensor]] = {
    "all": lambda _, x, axes: ops.reduce("min", ops.cast(x, "bool"), axes, True),
    "any": lambda _, x, axes: ops.reduce("max", ops.cast(x, "bool"), axes, True),
    "logsumexp": _log_sum_exp,
    "max amax": lambda _, x, axes: ops.reduce("max", x, axes, True),
    "mean": _mean,
    "min amin": lambda _, x, axes: ops.reduce("min", x, axes, True),
    "prod": lambda call, x, axes: ops.reduce("prod", ops.cast(x, _total_dtype(call, x)), axes, True),
    "std": lambda call, x, axes: ops.sqrt(variance(call, x, axes)),
    "sum": lambda call, x, axes: ops.reduce("sum", ops.cast(x, _total_dtype(call, x)), axes, True),
    "variance var": variance,
}


def _register(names: str, function: Callable[[LayerCall, Tensor, _Axes], Tensor]) -> None:
    @operation(f"{names} reduce_{names.split()[0]}", keep_dims="keepdims", reduction_indices="axis")
    def implementation(call: LayerCall, x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
        x = tensor(x)
        axes = axes_of(call, x, axis)
        return _kept_or_dropped(function(call, x, axes), axes, keepdims)


for _names, _function in _REDUCTIONS.items():
    _register(_names, _function)


@operation("count_nonzero")
def count_nonzero(
    call: LayerCall, x: Tensor, axis: Any = None, keepdims: bool = False, dtype: str | None = None
) -> Tensor:
    counts = ops.reduce("sum", ops.cast(x, "bool"), axes_of(call, x, axis), keepdims)
    return ops.cast(counts, _position_dtype(call, dtype))


@operation("moments", keep_dims="keepdims")
def moments(call: LayerCall, x: Tensor, axes: Any, keepdims: bool = False) -> list[Tensor]:
    axes = axes_of(call, x, axes)
    if x.is_float:
        mean, spread = _mean(call, x, axes), variance(call, x, axes)
    else:
        mean = _whole_mean(x, axes)
        spread = _whole_mean((x - mean) * (x - mean), axes)
    return [_kept_or_dropped(each, axes, keepdims) for each in (mean, spread)]


@operation("norm", ord="order", keep_dims="keepdims")
def norm(call: LayerCall, x: Tensor, order: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    x, axes = floating(call, x), axes_of(call, x, axis)
    is_vector = len(axes) == 1 or (axis is None and call.writer.generation < 3)
    if order in (None, "euclidean", "fro") or (is_vector and order == 2):
        return ops.sqrt(ops.reduce("sum", x * x, axes, keepdims))
    if not is_vector or order not in (1, math.inf):
        raise call.unsupported(f"the norm of order {order!r} over {len(axes)} axes is not implemented")
    return ops.reduce("sum" if order == 1 else "max", abs(x), axes, keepdims)


@operation("argmax", dimension="axis")
def argmax(
    call: LayerCall, x: Any, axis: Any = None, output_type: str | None = None, keepdims: bool = False
) -> Tensor:
    return _position(call, "argmax", x, axis, output_type, keepdims)


@operation("argmin", dimension="axis")
def argmin(
    call: LayerCall, x: Any, axis: Any = None, output_type: str | None = None, keepdims: bool = False
) -> Tensor:
    return _position(call, "argmin", x, axis, output_type, keepdims)


@operation("cumsum")
def cumsum(
    call: LayerCall,
    x: Any,
    axis: Any = None,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: str | None = None,
) -> Tensor:
    x, axis = along(call, x, axis, tensorflow_default=0)
    x = ops.cast(x, result_dtype(call, dtype, x.dtype))
    x = ops.flip(x, axis) if reverse else x
    if exclusive:
        x = ops.slice_axis(ops.pad(x, [(int(i == axis), 0) for i in range(x.rank)]), axis, None, -1)
    return ops.flip(ops.cumsum(x, axis), axis) if reverse else ops.cumsum(x, axis)


@operation("diff")
def difference(call: LayerCall, x: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    require_parts(n)
    for _ in range(n):
        later = ops.slice_axis(x, axis, 1, None)
        earlier = cut(x, ops.normal_axis(axis, x.rank), 0, later.shape[axis])
        x = ops.not_equal(later, earlier) if x.dtype == "bool" else later - earlier
    return x


@operation("top_k top_k_v2")
def top_k(
    call: LayerCall,
    x: Tensor,
    k: Any = 1,
    sorted: bool = True,
    is_stable: bool = True,
    index_type: str = "int32",
) -> list[Tensor]:
    """Always sorted and stable, which is also right where the order is left open."""
    count = as_sizes(call, k)
    x = ops.require(x, x.shape[-1], ">=", count, "the last axis is shorter than k")
    order = ops.reshape(ops.slice_axis(ops.rank(x), -1, None, count), (*x.shape[:-1], count))
    return [ops.take_along(x, order, -1), ops.cast(order, index_type)]


@operation("argsort")
def argsort(
    call: LayerCall, x: Any, axis: Any = -1, direction: str = "ASCENDING", stable: bool = True
) -> Tensor:
    x, axis = along(call, x, axis)
    if direction == "ASCENDING":
        x = -x if x.is_float else ~x
    return ops.cast(ops.rank(x, axis), "int32")


@operation("sort")
def sort(call: LayerCall, x: Any, axis: Any = -1, direction: str = "ASCENDING") -> Tensor:
    x, axis = along(call, x, axis)
    descending = ops.take_along(x, ops.rank(x, axis), axis)
    return ops.flip(descending, axis) if direction == "ASCENDING" else descending


def _position(
    call: LayerCall, kind: Any, operand: Any, axis: Any, dtype: str | None, keepdims: bool
) -> Tensor:
    x, only = along(call, operand, axis, tensorflow_default=0)
    found = ops.cast(ops.reduce(kind, x, [only], keepdims), _position_dtype(call, dtype))
    return ops.reshape(found, [1] * tensor(operand).rank) if keepdims and axis is None else found


def _position_dtype(call: LayerCall, given: str | None) -> str:
    return result_dtype(call, given, "int32" if call.writer.generation >= 3 else "int64")


def _kept_or_dropped(x: Tensor, axes: _Axes, keepdims: bool) -> Tensor:
    dropped = set() if keepdims else {ops.normal_axis(axis, x.rank) for axis in axes}
    return ops.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])
