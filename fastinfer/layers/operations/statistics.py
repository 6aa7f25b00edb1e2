"""Quantiles, counts, and reductions that skip NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fastinfer.graph import dims, ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations import reductions, running
from fastinfer.layers.operations.operands import (
    axes_of,
    floating,
    promoted,
    promoted_to_floats,
    result_dtype,
    tensor,
)
from fastinfer.layers.operations.reductions import REDUCTIONS, kept_or_dropped, register_reduction
from fastinfer.layers.operations.sizes import as_sizes
from fastinfer.layers.operations.table import operation
from fastinfer.layers.preprocessing.categories import one_hot
from fastinfer.lowering.call import LayerCall

_ROUNDINGS = {"lower": ops.floor, "higher": ops.ceil, "nearest": ops.rint}


def _without_nan(x: Tensor, value: float) -> Tensor:
    return ops.where(ops.equal(x, x), x, value) if x.is_float else x


def _count(x: Tensor, axes: list[int]) -> Tensor:
    """How many elements are not NaN."""
    return ops.reduce("sum", ops.equal(x, x), axes, keepdims=True)


def _nan_mean(call: LayerCall, x: Tensor, axes: list[int]) -> Tensor:
    x = floating(call, x)
    return ops.reduce("sum", _without_nan(x, 0), axes, keepdims=True) / ops.cast(_count(x, axes), x.dtype)


def _nan_variance(call: LayerCall, x: Tensor, axes: list[int]) -> Tensor:
    x = floating(call, x)
    centred = ops.where(ops.equal(x, x), x - _nan_mean(call, x, axes), 0)
    return ops.reduce("sum", centred * centred, axes, keepdims=True) / ops.cast(_count(x, axes), x.dtype)


def _nan_extreme(kind: Any, neutral: float) -> Callable[[LayerCall, Tensor, list[int]], Tensor]:
    def reduction(call: LayerCall, x: Tensor, axes: list[int]) -> Tensor:
        y = ops.reduce(kind, _without_nan(x, neutral), axes, keepdims=True)
        return ops.where(_count(x, axes) > 0, y, math.nan) if x.is_float else y

    return reduction


register_reduction("nanmax", _nan_extreme("max", -math.inf))
register_reduction("nanmean", _nan_mean)
register_reduction("nanmin", _nan_extreme("min", math.inf))
register_reduction("nanprod", lambda call, x, axes: REDUCTIONS["prod"](call, _without_nan(x, 1), axes))
register_reduction("nanstd", lambda call, x, axes: ops.sqrt(_nan_variance(call, x, axes)))
register_reduction("nansum", lambda call, x, axes: REDUCTIONS["sum"](call, _without_nan(x, 0), axes))
register_reduction("nanvar", _nan_variance)
register_reduction(
    "ptp", lambda _, x, axes: ops.reduce("max", x, axes, True) - ops.reduce("min", x, axes, True)
)


def _register_nan_position(name: str, position: Callable[..., Tensor], neutral: float) -> None:
    @operation(name)
    def implementation(call: LayerCall, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        has_numbers = ops.reduce("max", ops.equal(x, x), axes_of(call, x, axis), keepdims)
        return ops.where(has_numbers, position(call, _without_nan(x, neutral), axis, keepdims=keepdims), -1)


_register_nan_position("nanargmax", reductions.argmax, -math.inf)
_register_nan_position("nanargmin", reductions.argmin, math.inf)


@operation("nancumsum")
def nan_cumsum(call: LayerCall, x: Tensor, axis: Any = None, dtype: str | None = None) -> Tensor:
    return running.cumsum(call, _without_nan(x, 0), axis, dtype=dtype)


@operation("nancumprod")
def nan_cumprod(call: LayerCall, x: Tensor, axis: Any = None, dtype: str | None = None) -> Tensor:
    return running.cumprod(call, _without_nan(x, 1), axis, dtype=dtype)


def _quantile(call: LayerCall, x: Tensor, q: Tensor, axes: list[int], method: str, skips_nan: bool) -> Tensor:
    """[*q's shape, *x's shape with `axes` as 1]"""
    if method not in ("linear", "midpoint", *_ROUNDINGS):
        raise call.unsupported(f"method={method!r} is not implemented")
    axes = [ops.normal_axis(axis, x.rank) for axis in axes]
    kept = [axis for axis in range(x.rank) if axis not in axes]
    length = dims.size(x.shape[axis] for axis in axes)
    rows = ops.reshape(ops.transpose(x, kept + axes), (*(x.shape[axis] for axis in kept), length))
    count = _count(rows, [-1])
    ascending = reductions.sort(call, _without_nan(rows, math.inf))
    last = ops.cast(count - 1 if skips_nan else length - 1, "float64")
    exact = ops.reshape(ops.cast(q, "float64"), (*[1] * len(kept), -1)) * last

    def at(position: Tensor) -> Tensor:
        return ops.take_along(ascending, ops.cast(position, "int64"), -1)

    if method == "linear":
        upper = ops.minimum(ops.maximum(ops.ceil(exact), 1), last)
        share = ops.cast(upper - exact, x.dtype)
        y = at(upper) * (1 - share) + at(upper - 1) * share
    elif method == "midpoint":
        y = 0.5 * (at(ops.floor(exact)) + at(ops.ceil(exact)))
    else:
        y = at(_ROUNDINGS[method](exact))
    y = ops.move_axis(ops.where(count > 0 if skips_nan else count >= length, y, math.nan), -1, 0)
    return ops.reshape(y, (*q.shape, *(1 if axis in axes else size for axis, size in enumerate(x.shape))))


def _register_quantiles(prefix: str) -> None:
    @operation(f"{prefix}quantile")
    def quantile(
        call: LayerCall,
        x: Tensor,
        q: Tensor,
        axis: Any = None,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Tensor:
        axes = axes_of(call, x, axis)
        y = _quantile(call, floating(call, x), q, axes, method, skips_nan=bool(prefix))
        return kept_or_dropped(y, [ops.normal_axis(each, x.rank) + q.rank for each in axes], keepdims)

    @operation(f"{prefix}percentile")
    def percentile(
        call: LayerCall,
        x: Tensor,
        q: Tensor,
        axis: Any = None,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Tensor:
        return quantile(call, x, ops.cast(q, "float32") / 100, axis, method, keepdims)

    @operation(f"{prefix}median")
    def median(call: LayerCall, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return quantile(call, x, tensor(0.5), axis, keepdims=keepdims)


_register_quantiles("")
_register_quantiles("nan")


@operation("average")
def average(call: LayerCall, x: Tensor, axis: Any = None, weights: Tensor | None = None) -> Tensor:
    axes = axes_of(call, x, axis)
    if weights is None:
        return ops.mean(floating(call, x), axes)
    x, weights = promoted_to_floats(call, x, weights)
    if weights.rank != x.rank:
        [only] = axes
        weights = ops.reshape(
            weights, [-1 if i == ops.normal_axis(only, x.rank) else 1 for i in range(x.rank)]
        )
    return ops.reduce("sum", x * weights, axes) / ops.reduce("sum", weights, axes)


@operation("weighted_moments", keep_dims="keepdims")
def weighted_moments(
    call: LayerCall, x: Tensor, axes: Any, frequency_weights: Any, keepdims: bool = False
) -> list[Tensor]:
    axes, weights = axes_of(call, x, axes), tensor(frequency_weights, x.dtype)
    total = ops.reduce("sum", ops.broadcast_to(weights, x.shape), axes, keepdims=True)

    def mean_of(y: Tensor) -> Tensor:
        return ops.where(ops.equal(total, 0), 0, ops.reduce("sum", weights * y, axes, keepdims=True) / total)

    mean = mean_of(x)
    return [kept_or_dropped(y, axes, keepdims) for y in (mean, mean_of((x - mean) * (x - mean)))]


@operation("trapezoid")
def trapezoid(call: LayerCall, y: Tensor, x: Any = None, dx: Any = 1, axis: int = -1) -> Tensor:
    y = ops.move_axis(floating(call, y), axis, -1)
    widths = tensor(dx if x is None else x, y.dtype)
    if x is not None:
        widths = running.difference(call, ops.move_axis(widths, axis, -1) if widths.rank > 1 else widths)
    heights = 0.5 * (ops.slice_axis(y, -1, 1, None) + ops.slice_axis(y, -1, None, -1))
    return ops.reduce("sum", heights * widths, [-1])


def _covariances(x: Tensor) -> Tensor:
    rows = ops.reshape(x, (-1, x.shape[-1])) if x.rank == 1 else x
    centred = rows - ops.mean(rows, [-1], keepdims=True)
    return ops.matmul(centred, ops.move_axis(centred, -1, -2)) / (x.shape[-1] - 1)


@operation("cov")
def covariance(call: LayerCall, x: Tensor) -> Tensor:
    y = _covariances(floating(call, x))
    return ops.reshape(y, ()) if y.shape == (1, 1) else y


@operation("corrcoef")
def correlation(call: LayerCall, x: Tensor) -> Tensor:
    y = _covariances(floating(call, x))
    deviations = ops.sqrt(ops.diagonal(y))
    y = ops.clip(y / (ops.expand_dims(deviations, -1) * deviations), -1, 1)
    return ops.reshape(y, ()) if x.rank == 1 else y


@operation("zero_fraction")
def zero_fraction(call: LayerCall, x: Tensor) -> Tensor:
    return ops.mean(ops.cast(~ops.cast(x, "bool"), "float32"), range(x.rank))


@operation("in_top_k")
def in_top_k(call: LayerCall, targets: Tensor, predictions: Tensor, k: Any) -> Tensor:
    """Ties count as within. A row with a score that is not finite, or a target out of range, does not."""
    is_class = (targets >= 0) & (ops.cast(targets, "int64") < predictions.shape[-1])
    own = ops.take_along(predictions, ops.expand_dims(targets, -1), -1)
    better = ops.reduce("sum", predictions > own, [-1])
    return is_class & ops.reduce("min", abs(predictions) < math.inf, [-1]) & (better < tensor(k, "int32"))


@operation("raw_ops.InTopK raw_ops.InTopKV2 tf.compat.v1.math.in_top_k")
def in_top_k_by_predictions(call: LayerCall, predictions: Tensor, targets: Tensor, k: Any) -> Tensor:
    return in_top_k(call, targets, predictions, k)


@operation("multi_hot")
def multi_hot(
    call: LayerCall, ids: Tensor, num_classes: int, axis: int = -1, dtype: str = "float32"
) -> Tensor:
    hits = ops.move_axis(one_hot(ids, num_classes), -1, axis)
    return ops.cast(ops.reduce("max", hits, [min(ids.rank - 1, 1)]), result_dtype(call, dtype, dtype))


@operation("tf.bincount")
def bincount(
    call: LayerCall,
    ids: Tensor,
    weights: Tensor | None = None,
    minlength: Any = None,
    maxlength: Any = None,
    dtype: str = "int32",
    axis: int | None = None,
    binary_output: bool = False,
) -> Tensor:
    least, most = as_sizes(call, [minlength, maxlength])
    if least is None or most is None or not dims.surely_at_least(least, most):
        raise call.unsupported(
            "unless minlength and maxlength fix it, the shape of its result depends on values"
        )
    hits, axes = one_hot(ops.check(ids, ids < 0, "a number to count is negative"), most), [-2]
    shares = ops.cast(hits, dtype) if weights is None else ops.where(hits, ops.expand_dims(weights, -1), 0)
    return ops.reduce("max" if binary_output else "sum", shares, axes if axis == -1 else range(ids.rank))


@operation("isclose")
def is_close(
    call: LayerCall, x: Tensor, y: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    x, y = promoted(call, x, y)
    if not x.is_float:
        return ops.equal(x, y)
    close = ops.equal(x, y) | (abs(x) < math.inf) & (abs(y) < math.inf) & (abs(x - y) <= atol + rtol * abs(y))
    return close | ops.not_equal(x, x) & ops.not_equal(y, y) if equal_nan else close


@operation("allclose")
def all_close(call: LayerCall, x: Tensor, y: Tensor, *tolerances: Any, **settings: Any) -> Tensor:
    close = is_close(call, x, y, *tolerances, **settings)
    return ops.reduce("min", close, range(close.rank))
