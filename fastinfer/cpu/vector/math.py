"""The scalar functions of formulas, on vectors.

The common transcendental functions of float32 are polynomials here, and those of float64 in `doubles.py`.
Each is within 5e-7 of the true value, relatively, and keeps NaN and the limits at infinity. The rest call
the C library lane by lane.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from fastinfer.cpu.vector import bfloat16, doubles
from fastinfer.cpu.vector.builder import Builder
from fastinfer.cpu.vector.values import Value, join, polynomial
from fastinfer.graph.formula import Formula, Term

# Minimax fits, lowest power first.
_EXP = (0.499999982, 0.166665437, 0.0416671997, 0.0083665142, 0.00138825229)  # (exp(r) - 1 - r) / r²
_EXP2 = (1.0, 0.693151312, 0.24016445, 0.0557999139, 0.00901702925, 0.00186713057)  # 2ˣ, from 0 to 1
_EXP2_CENTRED = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647276)  # from -½ to ½
_ATANH = (0.333333882, 0.199887634, 0.149360786)  # (atanh(s) - s) / s³, in s²
_TANH = (  # tanh(x) / x up to 9, as a ratio of polynomials in x²
    (1.0, 0.133810184, 0.00349557956, 2.0608942e-05, 1.33544718e-08),
    (1.0, 0.46714334, 0.0258769496, 0.000328562081, 7.77647948e-07),
)
_ERF = (  # erf(x) / x up to 4, likewise
    (1.12837914, 0.193545227, 0.0531017554, 0.00388334716, 0.000284565399, 1.98677419e-06),
    (1.0, 0.504857547, 0.115350057, 0.0152072585, 0.0011855708, 3.74200627e-05),
)
_LN2_HIGH = 0.693359375  # has so few bits that multiples of it are exact
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which is left in the lowest bits


def _split_exp(x: Value) -> tuple[Value, Value]:
    """n + _ROUNDER and f, such that exp(x) = 2ⁿ (1 + f)."""
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.fma(_LN2_HIGH - math.log(2), n.fma(-_LN2_HIGH, x))
    return rounded, (r * r).fma(polynomial(r, _EXP), r)


def _scale(x: Value, rounded: Value) -> Value:
    """x 2ⁿ, for n + _ROUNDER. It may overflow or vanish."""
    if x.code.target.isa == "avx512" and x.lanes >= 4:
        lanes = min(x.lanes, 16)
        name = f"llvm.x86.avx512.mask.scalef.ps.{32 * lanes}"
        options = ["i16 -1", "i32 4"] if lanes == 16 else ["i8 -1"]  # all lanes; the current rounding
        pairs = zip(x.split(lanes), (rounded - _ROUNDER).split(lanes), strict=True)
        return join([x.code.external(name, [a, n, a, *options], x.dtype, lanes) for a, n in pairs])
    n = (rounded.view("int32") << 23 >> 23) + 254  # in two factors, since one exponent cannot hold all n
    return x * (n >> 1 << 23).view("float32") * (n - (n >> 1) << 23).view("float32")


def _exp(x: Value) -> Value:
    rounded, fraction = _split_exp(x.at_least(-104).at_most(89))
    return _scale(fraction + 1, rounded)


def _sigmoid(x: Value) -> Value:
    """The sigmoid in one division: exp(-x) = 2ⁿ / exp(r), and exp(r) is Padé's ratio of cubics."""
    x = x.at_least(-89).at_most(88)  # where 2ⁿ is infinite, and where it is 0
    rounded = x.fma(-1 / math.log(2), _ROUNDER + 127)
    n = rounded - (_ROUNDER + 127)
    if x.code.target.isa == "sse":  # it would round the product
        r = n.fma(math.log(2) - _LN2_HIGH, n.fma(_LN2_HIGH, x))
    else:
        r = n.fma(math.log(2), x)
    even, odd = (r * r).fma(1 / 10, 1), (r * r).fma(1 / 120, 1 / 2)
    above, below = r.fma(odd, even), (-r).fma(odd, even)
    return above / (rounded.view("int32") << 23).view("float32").fma(below, above)


def _expm1(x: Value) -> Value:
    rounded, fraction = _split_exp(x.at_least(-20).at_most(89))
    half = (rounded.view("int32") + 126 << 23).view("float32")  # 2ⁿ⁻¹, which is finite for every n here
    return half.fma(fraction, half - 0.5) * 2


def _log(x: Value) -> Value:
    bits = x.view("int32")
    exponent = bits - 0x3F3504F3 >> 23  # leaves a mantissa between √½ and √2
    mantissa = (bits - (exponent << 23)).view("float32")
    s = (mantissa - 1) / (mantissa + 1)
    atanh = (s * s * s).fma(polynomial(s * s, _ATANH), s)
    result = exponent.cast("float32").fma(math.log(2), atanh + atanh)
    return (x <= 0).select(x.equals(0).select(x - math.inf, math.nan), (x < math.inf).select(result, x))


def _log1p(x: Value) -> Value:
    rounded = x + 1
    lost = x - (rounded - 1)
    return apply("log", rounded) + (abs(lost) > 0).select(lost / rounded, 0)


def _odd_ratio(x: Value, limit: float, fit: Sequence[Sequence[float]]) -> Value:
    """A function that is exactly ±1 from `limit` on."""
    square = x * x
    ratio = x * polynomial(square.at_most(limit**2), fit[0]) / polynomial(square.at_most(limit**2), fit[1])
    return ratio.at_least(-1).at_most(1)


_FLOAT32: dict[str, Callable[[Value], Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "sigmoid": _sigmoid,
    "log": _log,
    "tanh": lambda x: _odd_ratio(x, 9, _TANH),
    "erf": lambda x: _odd_ratio(x, 4, _ERF),
}


def maximum(a: Value, b: Value) -> Value:
    return b.differs(b).select(b, a.at_least(b))


def minimum(a: Value, b: Value) -> Value:
    return b.differs(b).select(b, a.at_most(b))


def exp_of_negative(x: Value) -> Value:
    """A cheaper `exp`, for x that is not above zero."""
    if x.dtype != "float32":
        return apply("exp", x)
    rounded, fraction = _split_exp(x.at_least(-88))
    power = (rounded.view("int32") + 127 << 23).view("float32")  # 0 below -87.7
    return power.fma(fraction, power)


def attention_weight(x: Value) -> Value:
    """A cheaper `exp_of_negative` yet. Its error is within 3e-7 of the largest result, 1, and not of each."""
    if x.dtype != "float32":
        return exp_of_negative(x)
    if x.code.target.isa != "avx512" or x.lanes % 16:
        x = x.at_least(-88)
        rounded = x.fma(1 / math.log(2), _ROUNDER + 127)
        fraction = x.fma(1 / math.log(2), _ROUNDER + 127 - rounded)
        return polynomial(fraction, _EXP2_CENTRED) * (rounded.view("int32") << 23).view("float32")

    def power_of_two(t: Value) -> Value:
        whole = [t, "i16 -1", "i32 4"]  # all lanes; the current rounding
        # t less its floor, which is 0 for an infinity.
        fraction = t.code.external("llvm.x86.avx512.mask.reduce.ps.512", [t, "i32 9", *whole], t.dtype, 16)
        scaled = [polynomial(fraction, _EXP2), t, *whole]  # by 2 to the floor of t
        return t.code.external("llvm.x86.avx512.mask.scalef.ps.512", scaled, t.dtype, 16)

    return join([power_of_two(t) for t in (x * (1 / math.log(2))).split(16)])


def _floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    # An integer divisor of 0 or -1 can trap, so it is replaced.
    is_minus_one = b.equals(-1) & b.is_signed
    safe = b if b.is_float else (b.equals(0) | is_minus_one).select(1, b)
    quotient, remainder = a.truncated_quotient(safe), a.truncated_remainder(safe)
    overshot = remainder.differs(0) & (remainder < 0).differs(safe < 0)
    quotient = is_minus_one.select(-a, overshot.select(quotient - 1, quotient))
    return b.equals(0).select(0, quotient), overshot.select(remainder + safe, remainder)


_ANY_DTYPE: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": lambda a, b: _floor_divmod(a, b)[0],
    "remainder": lambda a, b: _floor_divmod(a, b)[1],
    "maximum": maximum,
    "minimum": minimum,
    "negative": operator.neg,
    "abs": abs,
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "rint": lambda x: x.intrinsic("rint"),
    "log1p": _log1p,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_right": operator.rshift,
    "where": Value.select,
    "to_bfloat16": bfloat16.narrowed,  # only packing asks for it, so no other backend knows it
}
_CHEAP = frozenset({"operand", "constant", "add", "subtract", "multiply", "maximum", "minimum"})


def apply(function: str, *operands: Value) -> Value:
    first = operands[0]
    if function in _FLOAT32 and first.dtype == "float32":
        return _FLOAT32[function](first)
    if function in doubles.FUNCTIONS:
        return doubles.FUNCTIONS[function](first)
    if function in _ANY_DTYPE:
        return _ANY_DTYPE[function](*operands)
    name = {"power": "pow"}.get(function, function) + "f" * (first.dtype == "float32")
    result = first
    for lane in range(first.lanes):
        result = result.with_lane(
            lane, first.code.external(name, [x.lane(lane) for x in operands], first.dtype)
        )
    return result


def evaluate(code: Builder, formula: Formula, operands: Sequence[Value], lanes: int) -> Value:
    def compute(term: Term, arguments: list[Value]) -> Value:
        if term.function == "constant":
            return code.constant(term.value, term.dtype, lanes)
        return arguments[0].cast(term.dtype) if term.function == "cast" else apply(term.function, *arguments)

    return formula.evaluate(operands, compute)


def is_cheap(formula: Formula) -> bool:
    """Whether it is a few instructions, which may be repeated for every register of a tile."""
    return len(formula.terms) <= 8 and all(term.function in _CHEAP for term in formula.terms)


def interleave_factor(code: Builder, formula: Formula) -> int:
    """How many vectors to evaluate together. A polynomial alone would mostly wait for its own last step."""
    functions = {term.function for term in formula.terms}
    is_inline = functions <= {*_CHEAP, *_ANY_DTYPE, *_FLOAT32}
    is_of_floats = len({term.dtype for term in formula.terms} - {"bool"}) == 1
    has_polynomial = not functions.isdisjoint([*_FLOAT32, "log1p"])
    return (
        1 if not (is_inline and is_of_floats and has_polynomial) else 4 if code.target.registers > 16 else 2
    )
