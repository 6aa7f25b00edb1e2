"""Special functions. Those that would lose digits in float32 are computed in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.operands import floating, release
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall

# A Chebyshev fit of log(erfc(x) / t) + x * x in t = 2 / (2 + x), highest power first. Its error is 1.2e-7.
_ERFC_FIT = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418, 0.37409196,
    1.00002368, -1.26551223,
)  # fmt: skip
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)  # B2, B4, ...
_STIRLING_FROM = 8  # from here on, the series with those numbers is good to 1e-13


def polynomial(coefficients: Sequence[float | Tensor], x: Tensor) -> Tensor:
    """Horner's rule, with the highest power first."""
    return reduce(
        lambda total, each: total * x + each, coefficients[2:], x * coefficients[0] + coefficients[1]
    )


def _erfc_tail(x: Tensor, is_double: bool) -> Tensor:
    """For x >= 0, with a small relative error even where 1 - erf(x) is 0."""
    if not is_double:
        t = 2 / (2 + x)
        return t * ops.exp(polynomial(_ERFC_FIT, t) - x * x)
    fraction = reduce(lambda below, k: x + k / 2 / below, range(32, 0, -1), x)  # Laplace's continued fraction
    return ops.where(x < 2.5, 1 - ops.erf(x), ops.exp(-x * x) / (math.sqrt(math.pi) * fraction))


@operation("erfc")
def erfc(call: LayerCall, x: Tensor) -> Tensor:
    x = floating(call, x)
    tail = _erfc_tail(abs(x), x.dtype == "float64")
    return ops.with_slope(ops.where(x < 0, 2 - tail, tail), x, lambda y, x: -_erf_slope(x))


def _erf_slope(x: Tensor) -> Tensor:
    return ops.exp(-x * x) * (2 / math.sqrt(math.pi))


def _inverse_erf(x: Tensor, tail: Tensor, is_double: bool) -> Tensor:
    """`tail` is 1 - |x|, which the caller may know better. Newton's steps refine Winitzki's estimate."""
    size, a = abs(x), 0.147
    is_central = size < 0.5
    logarithm = ops.where(is_central, ops.log1p(-size * size), ops.log(tail * (1 + size)))
    b = 2 / (math.pi * a) + logarithm / 2
    y = ops.sqrt(ops.sqrt(b * b - logarithm / a) - b)
    for _ in range(3 if is_double else 2):
        beyond = _erfc_tail(y, is_double)
        excess = ops.where(is_central, size - ops.erf(y), beyond * ops.log(beyond / tail))
        y = y + excess * (math.sqrt(math.pi) / 2) * ops.exp(y * y)
    y = ops.where(ops.equal(tail, 0), math.inf, ops.where(size < 1e-8, size * (math.sqrt(math.pi) / 2), y))
    return ops.where(x < 0, -y, y)


@operation("erfinv")
def erfinv(call: LayerCall, x: Tensor) -> Tensor:
    x = floating(call, x)
    if release(call).erfinv_clips and x.dtype == "float32":
        x = ops.where(abs(x) < 1, ops.clip(x, -1 + 1e-7, 1 - 1e-7), x)
    wide = ops.cast(x, "float64")
    y = ops.cast(_inverse_erf(wide, 1 - abs(wide), x.dtype == "float64"), x.dtype)
    return ops.with_slope(y, x, lambda y, x: 1 / _erf_slope(y))


@operation("erfcinv")
def erfcinv(call: LayerCall, x: Tensor) -> Tensor:
    wide = ops.cast(x, "float64")
    y = ops.cast(_inverse_erf(1 - wide, ops.minimum(wide, 2 - wide), x.dtype == "float64"), x.dtype)
    return ops.with_slope(y, x, lambda y, x: -1 / _erf_slope(y))


@operation("ndtri")
def normal_quantile(call: LayerCall, x: Tensor) -> Tensor:
    return erfcinv(call, 2 * x) * -math.sqrt(2)


def _raised(x: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
    """From x > 0: an argument for Stirling's series, the ones below it, and where those count."""
    is_small = x < _STIRLING_FROM
    return ops.where(is_small, x + _STIRLING_FROM, x), [x + k for k in range(_STIRLING_FROM)], is_small


def _log_gamma(x: Tensor) -> Tensor:
    z, below, is_small = _raised(ops.where(x < 0, 1 - x, x))
    series = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    y = (z - 0.5) * ops.log(z) - z + math.log(2 * math.pi) / 2 + polynomial(series[::-1], 1 / (z * z)) / z
    y = ops.where(is_small, y - ops.log(reduce(Tensor.__mul__, below)), y)
    y = ops.where(x < 0, ops.log(math.pi / abs(ops.sin(math.pi * (x - ops.rint(x))))) - y, y)
    return ops.where(ops.equal(abs(x), math.inf), math.inf, y)


def _digamma(x: Tensor) -> Tensor:
    z, below, is_small = _raised(ops.where(x < 0, 1 - x, x))
    series = [number / (2 * k) for k, number in enumerate(_BERNOULLI, 1)]
    y = ops.log(z) - 0.5 / z - polynomial(series[::-1], 1 / (z * z)) / (z * z)
    y = ops.where(is_small, y - reduce(Tensor.__add__, [1 / each for each in below]), y)
    fraction = x - ops.rint(x)
    y = ops.where(x < 0, y - math.pi / ops.elementwise("tan", math.pi * fraction), y)
    return ops.where((x <= 0) & ops.equal(fraction, 0), math.nan, y)


def _bessel_i0(x: Tensor) -> Tensor:
    """The mean of exp(x cos t) over a half turn. This many points are exact up to where float64 overflows."""
    points = 128
    cosines = ops.cos((ops.cast(ops.arange(points), x.dtype) + 0.5) * (math.pi / points))
    return ops.mean(ops.exp(ops.expand_dims(x, -1) * cosines), [-1])


def _log_beta(x: Tensor) -> Tensor:
    return ops.reduce("sum", _log_gamma(x), [-1]) - _log_gamma(ops.reduce("sum", x, [-1]))


def _register(names: str, function: Callable[[Tensor], Tensor]) -> None:
    @operation(names)
    def implementation(call: LayerCall, x: Tensor) -> Tensor:
        return ops.cast(function(ops.cast(x, "float64")), floating(call, x).dtype)


_register("lgamma", _log_gamma)
_register("digamma", _digamma)
_register("i0 bessel_i0", _bessel_i0)
_register("lbeta", _log_beta)
