"""The common transcendental functions of float64, on vectors. Each is within 1e-15, relatively."""

from __future__ import annotations

import math
from collections.abc import Callable

from fastinfer.cpu.vector.values import Value, polynomial

_EXP = [1 / math.factorial(n) for n in range(2, 14)]  # (exp(r) - 1 - r) / r²
_ATANH = [1 / n for n in range(3, 23, 2)]  # (atanh(s) - s) / s³, in s²
# fmt: off
_SMALL_ERF = (  # Chebyshev's fit of erf(x) / x up to 1, in x²
    1.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
    0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05,
    1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10,
)
_LARGE_ERF = (  # and of erfc(x) exp(x²) from 1 to 6, in (x - 2.5) / (x + 2.5)
    0.2108063640611436, -0.37173673394897294, 0.2517131932174488, -0.12503305237891782,
    0.03992253907546523, -0.003993701160123029, -0.0026423659518134547, 0.0008759152875774328,
    0.0002283799633257643, -0.00012887483134837842, -3.4175718896856294e-05, 1.8596747731144528e-05,
    7.499735050763299e-06, -2.2328516517555215e-06, -1.587633893127344e-06,
)
# fmt: on
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # multiples of the first are exact
_ROUNDER = 1.5 * 2**52  # adding it rounds to an integer, which is left in the lowest bits


def _split_exp(x: Value) -> tuple[Value, Value]:
    """n and f, such that exp(x) = 2ⁿ (1 + f)."""
    n = x.fma(1 / math.log(2), _ROUNDER) - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return n, (r * r).fma(polynomial(r, _EXP), r)


def _power_of_two(n: Value) -> Value:
    """For n from -1022 to 1023."""
    return ((n + (_ROUNDER + 1023)).view("int64") << 52).view("float64")


def _exp(x: Value) -> Value:
    n, fraction = _split_exp(x.at_least(-746).at_most(710))
    half = n.fma(0.5, _ROUNDER) - _ROUNDER  # one exponent cannot hold all n
    return (fraction + 1) * _power_of_two(half) * _power_of_two(n - half)


def _expm1(x: Value) -> Value:
    n, fraction = _split_exp(x.at_least(-40).at_most(710))
    half = _power_of_two(n - 1)
    return half.fma(fraction, half - 0.5) * 2


def _tanh(x: Value) -> Value:
    grown = _expm1((x + x).at_most(40))
    return grown / (grown + 2)


def _log(x: Value) -> Value:
    bits = x.view("int64")
    exponent = bits - 0x3FE6A09E667F3BCD >> 52  # leaves a mantissa between √½ and √2
    mantissa, n = (bits - (exponent << 52)).view("float64"), exponent.cast("int32").cast("float64")
    s = (mantissa - 1) / (mantissa + 1)
    atanh = (s * s * s).fma(polynomial(s * s, _ATANH), s)
    result = n.fma(_LN2_HIGH, n.fma(_LN2_LOW, atanh + atanh))
    return (x <= 0).select(x.equals(0).select(x - math.inf, math.nan), (x < math.inf).select(result, x))


def _erf(x: Value) -> Value:
    size = abs(x).at_most(6)
    n, fraction = _split_exp(-size * size)
    large = 1 - (fraction + 1) * _power_of_two(n) * polynomial((size - 2.5) / (size + 2.5), _LARGE_ERF)
    return (size < 1).select(x * polynomial(x * x, _SMALL_ERF), large.intrinsic("copysign", x))


FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "sigmoid": lambda x: 1 / (_exp(-x) + 1),
    "log": _log,
    "tanh": _tanh,
    "erf": _erf,
}
