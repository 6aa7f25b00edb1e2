"""Names for the common elementwise functions. The rare ones are reached through `elementwise`."""

from __future__ import annotations

from functools import partial

from fastinfer.graph import dims
from fastinfer.graph.ops.indexing import arange
from fastinfer.graph.ops.layout import reshape
from fastinfer.graph.tensor import Operand, Tensor, cast, elementwise

ceil = partial(elementwise, "ceil")
cos = partial(elementwise, "cos")
equal = partial(elementwise, "equal")
erf = partial(elementwise, "erf")
exp = partial(elementwise, "exp")
expm1 = partial(elementwise, "expm1")
floor = partial(elementwise, "floor")
log = partial(elementwise, "log")
log1p = partial(elementwise, "log1p")
maximum = partial(elementwise, "maximum")
minimum = partial(elementwise, "minimum")
not_equal = partial(elementwise, "not_equal")
power = partial(elementwise, "power")
rint = partial(elementwise, "rint")
sigmoid = partial(elementwise, "sigmoid")
sin = partial(elementwise, "sin")
sqrt = partial(elementwise, "sqrt")
tanh = partial(elementwise, "tanh")
where = partial(elementwise, "where")


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def uniform(shape: dims.Shape, stream: int) -> Tensor:
    """float32 noise in [0, 1), new at each call, and independent from one `stream` to another.

    It is SplitMix64's hash of the call's draw and the element's position, so every back end agrees on it.
    """

    def shifted(x: Tensor, bits: int) -> Tensor:
        return elementwise("shift_right", x, bits) & ((1 << 64 - bits) - 1)

    def signed(number: int) -> int:
        return number - (1 << 64)

    position = reshape(arange(dims.size(shape)), shape) + (stream << 44)
    bits = position * signed(0x9E3779B97F4A7C15) + dims.DRAW
    bits = (bits ^ shifted(bits, 30)) * signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ shifted(bits, 27)) * signed(0x94D049BB133111EB)
    return cast(shifted(bits, 40), "float32") * 2.0**-24
