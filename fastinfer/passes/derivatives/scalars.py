"""The derivative of each scalar function. At a kink or a tie it is TensorFlow's."""

from __future__ import annotations

import math

from fastinfer.graph import ops
from fastinfer.graph.ops.annotations import Partial
from fastinfer.graph.tensor import Tensor


def sign(x: Tensor) -> Tensor:
    return ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


def _flat(*_: Tensor) -> None:
    return None


# For each function with float results, one entry for each operand, of the result y and the operands.
PARTIALS: dict[str, tuple[Partial, ...]] = {
    "cast": (lambda y, x: 1,),
    "add": (lambda y, a, b: 1, lambda y, a, b: 1),
    "subtract": (lambda y, a, b: 1, lambda y, a, b: -1),
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "remainder": (lambda y, a, b: 1, lambda y, a, b: -ops.floor(a / b)),
    "power": (
        lambda y, a, b: b * ops.power(a, b - 1),
        lambda y, a, b: y * ops.log(ops.where(a > 0, a, 1)),
    ),
    "maximum": (lambda y, a, b: a >= b, lambda y, a, b: ~(a >= b)),
    "minimum": (lambda y, a, b: a <= b, lambda y, a, b: ~(a <= b)),
    "where": (_flat, lambda y, c, a, b: c, lambda y, c, a, b: ~c),
    "negative": (lambda y, x: -1,),
    "abs": (lambda y, x: sign(x),),
    "floor": (_flat,),
    "ceil": (_flat,),
    "rint": (_flat,),
    "sqrt": (lambda y, x: 0.5 / y,),
    "exp": (lambda y, x: y,),
    "expm1": (lambda y, x: ops.exp(x),),
    "log": (lambda y, x: 1 / x,),
    "log1p": (lambda y, x: 1 / (1 + x),),
    "sigmoid": (lambda y, x: y * (1 - y),),
    "tanh": (lambda y, x: 1 - y * y,),
    "erf": (lambda y, x: ops.exp(-(x * x)) * (2 / math.sqrt(math.pi)),),
    "sin": (lambda y, x: ops.cos(x),),
    "cos": (lambda y, x: -ops.sin(x),),
    "tan": (lambda y, x: 1 + y * y,),
    "asin": (lambda y, x: 1 / ops.sqrt(1 - x * x),),
    "acos": (lambda y, x: -1 / ops.sqrt(1 - x * x),),
    "atan": (lambda y, x: 1 / (1 + x * x),),
    "atan2": (lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)),
    "sinh": (lambda y, x: ops.elementwise("cosh", x),),
    "cosh": (lambda y, x: ops.elementwise("sinh", x),),
}
FLAT = frozenset(name for name, partials in PARTIALS.items() if partials == (_flat,))
# These have a pole or overflow, often on the side of a `where` that is not taken.
UNBOUNDED = frozenset({"divide", "power", "sqrt", "exp", "expm1", "log", "log1p", "asin", "acos", "atan2"})


def times(change: Tensor, slope: Tensor | float | None, is_unbounded: bool = False) -> Tensor:
    """A tangent or cotangent times a partial derivative."""
    if slope is None:
        return ops.full(change.shape, 0, change.dtype)
    if not isinstance(slope, Tensor):
        return change if slope == 1 else -change if slope == -1 else change * slope
    if slope.dtype == "bool":
        return ops.where(slope, change, 0)
    if is_unbounded and not slope.is_static:  # no change stays none, even on an infinite slope
        slope = ops.where(ops.not_equal(change, 0) | (abs(slope) < math.inf), slope, 0)
    return change * slope
