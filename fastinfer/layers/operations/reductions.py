"""Operations along whole axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.arithmetic import has_sign_bit
from fastinfer.layers.operations.operands import along, axes_of, floating, release, result_dtype, tensor
from fastinfer.layers.operations.sizes import as_sizes
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall

_Axes = list[int]


def _total_dtype(call: LayerCall, x: Tensor) -> str:
    """Keras 3 sums narrow integers in 32 bits."""
    if not call.writer.has_keras_ops or x.dtype not in ("bool", "int8", "int16", "uint8", "uint16"):
        return x.dtype
    return "uint32" if x.dtype.startswith("u") else "int32"


def _mean(call: LayerCall, x: Tensor, axes: _Axes) -> Tensor:
    if x.is_float or call.writer.has_keras_ops:
        return ops.mean(floating(call, x), axes, keepdims=True)
    return _whole_mean(x, axes)


def _whole_mean(x: Tensor, axes: _Axes) -> Tensor:
    total = ops.reduce("sum", ops.cast(x, "int64"), axes, keepdims=True)
    whole = ops.elementwise("floor_divide", abs(total), dims.size(x.shape[axis] for axis in axes))
    return ops.cast(ops.where(total < 0, -whole, whole), x.dtype)  # TensorFlow rounds towards zero


def variance(call: LayerCall, x: Tensor, axes: _Axes) -> Tensor:
    centred = floating(call, x) - ops.mean(floating(call, x), axes, keepdims=True)
    return ops.mean(centred * centred, axes, keepdims=True)


def log_sum_exp(call: LayerCall, x: Tensor, axes: _Axes) -> Tensor:
    x = floating(call, x)
    top = ops.reduce("max", x, axes, keepdims=True)
    top = ops.stop_gradient(ops.where(abs(top) < math.inf, top, 0))
    return ops.log(ops.reduce("sum", ops.exp(x - top), axes, keepdims=True)) + top


# Each keeps the reduced axes, with size 1.
REDUCTIONS: dict[str, Callable[[LayerCall, Tensor, _Axes], Tensor]] = {
    "all": lambda _, x, axes: ops.reduce("min", ops.cast(x, "bool"), axes, True),
    "any": lambda _, x, axes: ops.reduce("max", ops.cast(x, "bool"), axes, True),
    "euclidean_norm": lambda _, x, axes: ops.sqrt(ops.reduce("sum", x * x, axes, True)),
    "logsumexp": log_sum_exp,
    "max amax": lambda _, x, axes: ops.reduce("max", x, axes, True),
    "mean": _mean,
    "min amin": lambda _, x, axes: ops.reduce("min", x, axes, True),
    "prod": lambda call, x, axes: ops.reduce("prod", ops.cast(x, _total_dtype(call, x)), axes, True),
    "std": lambda call, x, axes: ops.sqrt(variance(call, x, axes)),
    "sum": lambda call, x, axes: ops.reduce("sum", ops.cast(x, _total_dtype(call, x)), axes, True),
    "variance var": variance,
}


def register_reduction(names: str, function: Callable[[LayerCall, Tensor, _Axes], Tensor]) -> None:
    first = names.split()[0]

    @operation(f"{names} reduce_{first}", keep_dims="keepdims", reduction_indices="axis")
    def implementation(
        call: LayerCall, x: Tensor, axis: Any = None, keepdims: bool = False, initial: Any = None
    ) -> Tensor:
        axes = axes_of(call, x, axis)
        y = kept_or_dropped(function(call, x, axes), axes, keepdims)
        return (
            y
            if initial is None
            else {"max": ops.maximum, "min": ops.minimum}[first](y, tensor(initial, y.dtype))
        )


for _names, _function in REDUCTIONS.items():
    register_reduction(_names, _function)


@operation("count_nonzero", keep_dims="keepdims", reduction_indices="axis")
def count_nonzero(
    call: LayerCall, x: Tensor, axis: Any = None, keepdims: bool = False, dtype: str | None = None
) -> Tensor:
    counts = ops.reduce("sum", ops.cast(x, "bool"), axes_of(call, x, axis), keepdims)
    return ops.cast(counts, _position_dtype(call, dtype))


@operation("moments", keep_dims="keepdims")
def moments(call: LayerCall, x: Tensor, axes: Any | None, keepdims: bool = False) -> list[Tensor]:
    axes = axes_of(call, x, axes)
    if x.is_float:
        mean, spread = _mean(call, x, axes), variance(call, x, axes)
    else:
        mean = _whole_mean(x, axes)
        spread = _whole_mean((x - mean) * (x - mean), axes)
    return [kept_or_dropped(each, axes, keepdims) for each in (mean, spread)]


@operation("norm", ord="order", keep_dims="keepdims")
def norm(call: LayerCall, x: Tensor, order: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    x, axes = floating(call, x), axes_of(call, x, axis)
    is_vector = len(axes) == 1 or (axis is None and not call.writer.has_keras_ops)
    if order in (None, "euclidean", "fro") or (is_vector and order == 2):
        return ops.sqrt(ops.reduce("sum", x * x, axes, keepdims))
    sizes = abs(x)
    if not is_vector:
        if len(axes) != 2 or order not in (1, -1, math.inf, -math.inf):
            raise call.unsupported(f"the norm of order {order!r} over {len(axes)} axes is not implemented")
        sizes = ops.reduce("sum", sizes, [axes[0 if abs(order) == 1 else 1]], keepdims=True)
    if not is_vector or abs(order) == math.inf:
        return ops.reduce("max" if order > 0 else "min", sizes, axes, keepdims)
    if order in (0, 1):
        return ops.reduce("sum", sizes if order else ops.cast(ops.not_equal(x, 0), x.dtype), axes, keepdims)
    return ops.power(ops.reduce("sum", ops.power(sizes, order), axes, keepdims), 1 / order)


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
    order = ops.reshape(ops.slice_axis(ops.argsort_descending(x), -1, None, count), (*x.shape[:-1], count))
    return [ops.take_along(x, order, -1), ops.cast(order, index_type)]


@operation("argsort")
def argsort(
    call: LayerCall, x: Any, axis: Any = -1, direction: str = "ASCENDING", stable: bool = True
) -> Tensor:
    x, axis = along(call, x, axis)
    if direction == "ASCENDING":
        x = -x if x.is_float else ~x
    return ops.cast(ops.argsort_descending(x, axis), "int32")


@operation("sort")
def sort(call: LayerCall, x: Any, axis: Any = -1, direction: str = "ASCENDING") -> Tensor:
    x, axis = along(call, x, axis)
    descending = ops.take_along(x, ops.argsort_descending(x, axis), axis)
    return ops.flip(descending, axis) if direction == "ASCENDING" else descending


def _position(
    call: LayerCall, kind: Any, operand: Any, axis: Any, dtype: str | None, keepdims: bool
) -> Tensor:
    x, only = along(call, operand, axis, tensorflow_default=0)
    if x.is_float and release(call).argmax_orders_signed_zeros:  # which counts -0.0 as less than 0.0
        x = ops.where(ops.equal(x, 0) & has_sign_bit(x), -float(np.finfo(x.dtype).tiny), x)
    found = ops.cast(ops.reduce(kind, x, [only], keepdims), _position_dtype(call, dtype))
    return ops.reshape(found, [1] * tensor(operand).rank) if keepdims and axis is None else found


def _position_dtype(call: LayerCall, given: str | None) -> str:
    return result_dtype(call, given, "int32" if call.writer.has_keras_ops else "int64")


def kept_or_dropped(x: Tensor, axes: _Axes, keepdims: bool) -> Tensor:
    dropped = set() if keepdims else {ops.normal_axis(axis, x.rank) for axis in axes}
    return ops.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])
