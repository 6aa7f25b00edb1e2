"""Operations on each element by itself."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.operands import (
    floating,
    promoted,
    promoted_to_floats,
    release,
    tensor,
    untouched,
    with_own_dtype,
)
from fastinfer.layers.operations.table import operation
from fastinfer.lowering.call import LayerCall, Masked


def _primitive(function: str) -> Callable[..., Tensor]:
    return partial(ops.elementwise, function)


@ops.slopes(lambda y, x: None)
def sign(x: Tensor) -> Tensor:
    return ops.where(x > 0, 1, ops.where(x < 0, -1, x))


def has_sign_bit(x: Tensor) -> Tensor:
    """True for -0.0 as well. The sign of a NaN is not looked at."""
    if x.dtype == "bool":
        return x & False
    return (x < 0) | (1 / x < 0) if x.is_float else x < 0


@ops.slopes(lambda z, x, y: x / ops.where(z > 0, z, 1), lambda z, x, y: y / ops.where(z > 0, z, 1))
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = ops.maximum(abs(x), abs(y)), ops.minimum(abs(x), abs(y))
    length = ops.where(ops.equal(large, 0), 0, large * ops.sqrt(1 + (ratio := small / large) * ratio))
    return ops.where(ops.equal(abs(x), math.inf) | ops.equal(abs(y), math.inf), math.inf, length)


def _truncated_remainder(x: Tensor, y: Tensor) -> Tensor:
    """C's `%`, which has the sign of x."""
    left_over = ops.elementwise("remainder", abs(x), abs(y))
    return ops.where(x < 0, -left_over, left_over)


def _truncated_quotient(x: Tensor, y: Tensor) -> Tensor:
    if x.is_float:
        return ops.where((quotient := x / y) < 0, ops.ceil(quotient), ops.floor(quotient))
    return _floor_divide(x - _truncated_remainder(x, y), y)


def _skipping_nan(extreme: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: ops.where(ops.not_equal(x, x), y, ops.where(ops.not_equal(y, y), x, extreme(x, y)))


@ops.slopes(lambda y, x: 1 / ops.elementwise("cosh", y))
def _asinh(x: Tensor) -> Tensor:
    size = abs(x)
    # sqrt(x * x + 1) - 1, in a form that neither cancels for small x nor overflows for large.
    excess = size / (1 / size + ops.sqrt(1 + 1 / (size * size)))
    return sign(x) * ops.where(size < 1e-10, size, ops.log1p(size + excess))


@ops.slopes(lambda z, x, y: ops.sigmoid(x - y), lambda z, x, y: ops.sigmoid(y - x))
def _log_add_exp(x: Tensor, y: Tensor) -> Tensor:
    return ops.maximum(x, y) + ops.log1p(ops.exp(ops.where(ops.equal(x, y), 0, -abs(x - y))))


@ops.slopes(lambda z, x, y: y, lambda z, x, y: x)
def _multiply_no_nan(x: Tensor, y: Tensor) -> Tensor:
    return ops.where(ops.equal(y, 0), 0, x * y)


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    return ops.floor(x / y) if x.is_float else ops.elementwise("floor_divide", x, y)


def _floor_of_exact_quotient(x: Tensor, y: Tensor) -> Tensor:
    """Python's `//`. 1 // 0.1 is 9, although the quotient rounds to 10."""
    left_over = ops.elementwise("remainder", abs(x), abs(y))
    whole = ops.rint((x - sign(x) * left_over) / y)
    was_cut_upwards = ops.not_equal(left_over, 0) & ((x < 0) ^ (y < 0))
    return ops.where(ops.equal(y, 0), x / y, ops.where(was_cut_upwards, whole - 1, whole))


def _or_on_booleans(on_numbers: Callable[..., Tensor], logical: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: ops.elementwise(logical, x, y) if x.dtype == "bool" else on_numbers(x, y)


_OF_ONE_FLOAT: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: _primitive(name) for name in ("cos", "cosh", "erf", "exp", "expm1", "log", "log1p")},
    **{name: _primitive(name) for name in ("ceil", "floor", "rint", "sin", "sinh", "sqrt", "tan")},
    **{f"arc{name} a{name}": _primitive(f"a{name}") for name in ("cos", "sin", "tan")},
    "arccosh acosh": lambda x: ops.log1p(x - 1 + ops.sqrt(x - 1) * ops.sqrt(x + 1)),
    "arcsinh asinh": _asinh,
    "arctanh atanh": lambda x: (ops.log1p(x) - ops.log1p(-x)) * 0.5,
    "cbrt": lambda x: sign(x) * ops.power(abs(x), 1 / 3),
    "deg2rad": lambda x: x * (math.pi / 180),
    "fabs": abs,
    "isneginf": lambda x: ops.equal(x, -math.inf),
    "isposinf": lambda x: ops.equal(x, math.inf),
    "rad2deg": lambda x: x * (180 / math.pi),
    "reciprocal_no_nan": lambda x: ops.where(ops.equal(x, 0), 0, 1 / x),
    "sinc": lambda x: ops.where(ops.equal(x, 0), 1, ops.sin(x * math.pi) / (x * math.pi)),
    "exp2": lambda x: ops.elementwise("power", 2, x),
    "isfinite": lambda x: abs(x) < math.inf,
    "isinf": lambda x: ops.equal(abs(x), math.inf),
    "isnan": lambda x: ops.not_equal(x, x),
    "log10": lambda x: ops.log(x) / math.log(10),
    "log2": lambda x: ops.log(x) / math.log(2),
    "reciprocal raw_ops.Inv": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
}
_OF_ONE: dict[str, Callable[[Tensor], Tensor]] = {
    "abs absolute": lambda x: x if x.dtype == "bool" else abs(x),
    "bitwise_not bitwise_invert invert": operator.invert,
    "identity copy raw_ops.Snapshot": lambda x: x,
    "logical_not": lambda x: ~ops.cast(x, "bool"),
    "negative neg": operator.neg,
    "sign": sign,
    "signbit": has_sign_bit,
    "square": lambda x: ops.cast(x, "int32") if x.dtype == "bool" else x * x,
    "stop_gradient": ops.stop_gradient,
    "trunc": lambda x: ops.where(x < 0, ops.ceil(x), ops.floor(x)) if x.is_float else x,
}
_OF_TWO_FLOATS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "arctan2 atan2": _primitive("atan2"),
    "divide true_divide truediv real_div": operator.truediv,
    "divide_no_nan div_no_nan": lambda x, y: ops.where(ops.equal(y, 0), 0, x / y),
    "copysign": lambda x, y: ops.where(has_sign_bit(y), -abs(x), abs(x)),
    "float_power": ops.power,
    "heaviside": lambda x, y: ops.where(ops.equal(x, 0), y, sign(ops.maximum(x, 0))),
    "hypot": _hypot,
    "logaddexp": _log_add_exp,
    "logaddexp2": lambda x, y: _log_add_exp(x * math.log(2), y * math.log(2)) / math.log(2),
    "multiply_no_nan mul_no_nan": _multiply_no_nan,
    "xdivy": lambda x, y: ops.where(ops.equal(x, 0), 0, x / y),
    "xlog1py": lambda x, y: ops.where(ops.equal(x, 0), 0, x * ops.log1p(y)),
    "xlogy": lambda x, y: ops.where(ops.equal(x, 0), 0, x * ops.log(y)),
}
_OF_TWO: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add add_v2": _or_on_booleans(operator.add, "or"),
    "bitwise_and and": operator.and_,
    "bitwise_or or": operator.or_,
    "bitwise_xor xor": operator.xor,
    "equal eq": ops.equal,
    "floordiv": _floor_divide,
    "fmax": _skipping_nan(_or_on_booleans(ops.maximum, "or")),
    "fmin": _skipping_nan(_or_on_booleans(ops.minimum, "and")),
    "fmod truncatemod raw_ops.Mod": _truncated_remainder,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
    "logical_and": lambda x, y: ops.cast(x, "bool") & ops.cast(y, "bool"),
    "logical_or": lambda x, y: ops.cast(x, "bool") | ops.cast(y, "bool"),
    "logical_xor": lambda x, y: ops.cast(x, "bool") ^ ops.cast(y, "bool"),
    "maximum": _or_on_booleans(ops.maximum, "or"),
    "minimum": _or_on_booleans(ops.minimum, "and"),
    "mod floormod": _primitive("remainder"),
    "multiply mul scalar_mul": _or_on_booleans(operator.mul, "and"),
    "not_equal ne": ops.not_equal,
    "squared_difference": lambda x, y: (difference := x - y) * difference,
    "subtract sub": operator.sub,
    "truncatediv": _truncated_quotient,
    # Both divide floats as usual. For integers the function rounds down, and the kernel towards zero.
    "tf.div": lambda x, y: x / y if x.is_float else _floor_divide(x, y),
    "raw_ops.Div": lambda x, y: x / y if x.is_float else _truncated_quotient(x, y),
}
# In these, Keras 3 lets a Python number take the dtype of the tensor beside it.
_ADAPT_NUMBERS = (
    "add",
    "divide",
    "divide_no_nan",
    "floordiv",
    "fmax",
    "fmin",
    "maximum",
    "minimum",
    "multiply",
    "subtract",
)


def _register_unary(names: str, function: Callable[[Tensor], Tensor], needs_floats: bool) -> None:
    @operation(names)
    def implementation(call: LayerCall, x: Any) -> Tensor:
        return function(floating(call, x) if needs_floats else tensor(x))


def _register_binary(names: str, function: Callable[[Tensor, Tensor], Tensor], needs_floats: bool) -> None:
    @operation(names, other="y", x="y")  # `scalar_mul` calls its second operand x
    def implementation(call: LayerCall, first: Any, y: Any, incompatible_shape_error: bool = True) -> Tensor:
        if names.split()[0] not in _ADAPT_NUMBERS:
            first, y = with_own_dtype(call, first), with_own_dtype(call, y)
        return function(*(promoted_to_floats if needs_floats else promoted)(call, first, y))


for _names, _unary in (_OF_ONE_FLOAT | _OF_ONE).items():
    _register_unary(_names, _unary, _names in _OF_ONE_FLOAT)
for _names, _binary in (_OF_TWO_FLOATS | _OF_TWO).items():
    _register_binary(_names, _binary, _names in _OF_TWO_FLOATS)


@operation("floor_divide")
def floor_divide(call: LayerCall, x: Any, y: Any) -> Tensor:
    x, y = promoted(call, x, y)
    is_exact = x.is_float and release(call).floor_divide_is_exact
    return _floor_of_exact_quotient(x, y) if is_exact else _floor_divide(x, y)


@operation("power pow")
def power(call: LayerCall, x: Any, y: Any) -> Tensor:
    base, exponent = promoted(call, x, y)
    count = exponent.op.array.item() if isinstance(exponent.op, p.Constant) and not exponent.rank else 0
    if count in range(1, 5 if base.is_float else 64):
        return reduce(operator.mul, [base] * int(count))
    return ops.power(base, exponent) if base.is_float else _whole_power(base, exponent)


def _whole_power(base: Tensor, exponent: Tensor) -> Tensor:
    """By repeated squaring. Beyond 63, every power but those of 0, 1 and -1 would overflow."""
    is_wrong = (exponent < 0) | (exponent > 63) & ((base > 1) | (base + 1 < 0))
    exponent = ops.check(exponent, is_wrong, "a power of an integer is negative or too high")
    y = ops.where(ops.equal(base, 0) & (exponent > 0), 0, ops.constant(1, base.dtype))
    for bit in range(6):
        y, base = ops.where(exponent & (1 << bit), y * base, y), base * base
    return y


@operation("round")
def round_to_even(call: LayerCall, x: Tensor, decimals: int = 0) -> Tensor:
    if not x.is_float and decimals >= 0:
        return x
    factor = 10.0**decimals
    return ops.cast(ops.rint(floating(call, x) * factor) / factor, x.dtype) if decimals else ops.rint(x)


@operation("add_n accumulate_n")
def add_n(call: LayerCall, operands: list[Any]) -> Tensor | Masked:
    parts = promoted(call, *operands)
    return untouched(call, parts[0]) if len(parts) == 1 else reduce(operator.add, parts)


@operation("clip clip_by_value", x_min="low", x_max="high", clip_value_min="low", clip_value_max="high")
def clip(call: LayerCall, x: Any, low: Any = None, high: Any = None) -> Tensor:
    x = tensor(x)
    x = ops.cast(x, "int32") if x.dtype == "bool" else x
    x = x if high is None else ops.minimum(x, tensor(high, x.dtype))
    return x if low is None else ops.maximum(x, tensor(low, x.dtype))


@operation("where select_v2", x1="x", x2="y")
def where(call: LayerCall, condition: Any, x: Any = None, y: Any = None) -> Tensor:
    if x is None or y is None:
        raise call.unsupported("with one operand, the shape of its result depends on values")
    if not any(isinstance(each, Tensor) for each in (x, y)):
        call.half = None  # the condition's dtype does not count
    return ops.where(tensor(condition), *promoted(call, x, y))


@operation("tf.compat.v1.where raw_ops.Select", t="x", e="y")
def where_by_rows(call: LayerCall, condition: Tensor, x: Any = None, y: Any = None) -> Tensor:
    """TensorFlow 1's `where`, in which a vector chooses whole rows."""
    if condition.rank == 1 and x is not None:
        condition = ops.reshape(condition, (*condition.shape, *[1] * (tensor(x).rank - 1)))
    return where(call, condition, x, y)


@operation("select")
def select(call: LayerCall, condlist: list[Any], choicelist: list[Any], default: Any = 0) -> Tensor:
    """The choice of the first condition that holds."""
    *choices, y = promoted(call, *choicelist, default)
    for condition, choice in zip(condlist[::-1], choices[::-1], strict=True):
        y = ops.where(tensor(condition), choice, y)
    return y


@operation("ldexp")
def ldexp(call: LayerCall, x: Tensor, exponent: Tensor) -> Tensor:
    x = floating(call, x)
    is_kept = ops.equal(x, 0) | ops.equal(abs(x), math.inf)
    return ops.where(is_kept, x, x * ops.power(2, ops.cast(exponent, x.dtype)))


@operation("polyval")
def polynomial_value(call: LayerCall, coeffs: list[Any], x: Tensor) -> Tensor:
    first, *others = (tensor(each, x.dtype) for each in coeffs)
    return reduce(lambda total, each: total * x + each, others, first)


@operation("check_numerics check_numerics_v2")
def check_numerics(call: LayerCall, x: Tensor, message: str = "") -> Tensor:
    return ops.check(x, ~(abs(x) < math.inf), "a value is NaN or infinite")


@operation("identity_n")
def identity_n(call: LayerCall, operands: list[Any]) -> list[Tensor]:
    return [tensor(x) for x in operands]


@operation("nan_to_num")
def nan_to_num(
    call: LayerCall, x: Tensor, nan: float = 0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not x.is_float:
        return x
    largest = float(np.finfo("float16" if call.half == "float16" else x.dtype).max)
    y = ops.where(ops.equal(x, math.inf), largest if posinf is None else posinf, x)
    y = ops.where(ops.equal(x, -math.inf), -largest if neginf is None else neginf, y)
    return ops.where(ops.not_equal(x, x), nan, y)
