"""Functions that build graphs: each checks its operands and works out the shape of its result.

Operands that can never fit raise `ShapeError`. What depends on run-time sizes becomes a `Require`.
"""

from fastinfer.graph.ops.annotations import (
    slopes,
    stop_gradient,
    with_derivative_of,
    with_slope,
    without_derivative,
)
from fastinfer.graph.ops.indexing import arange, check, diagonal, gather, index, search, take_along
from fastinfer.graph.ops.layout import (
    broadcast_to,
    concat,
    expand_dims,
    flip,
    full,
    mirror_pad,
    move_axis,
    normal_axis,
    pad,
    reshape,
    slice_axis,
    squeeze,
    stack,
    transpose,
)
from fastinfer.graph.ops.linear import byte_matmul, einsum, matmul
from fastinfer.graph.ops.loops import final, scan
from fastinfer.graph.ops.reductions import argsort_descending, cumsum, mean, reduce, softmax, standardize
from fastinfer.graph.ops.scalar import (
    ceil,
    clip,
    cos,
    equal,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    not_equal,
    power,
    rint,
    sigmoid,
    sin,
    sqrt,
    tanh,
    uniform,
    where,
)
from fastinfer.graph.ops.windows import conv, frames, patches, pool
from fastinfer.graph.tensor import cast, constant, elementwise, require

__all__ = [
    "arange", "argsort_descending",
    "broadcast_to", "byte_matmul", "cast", "ceil", "check", "clip", "concat", "constant", "conv",
    "cos", "cumsum", "diagonal", "einsum", "elementwise", "equal", "erf", "exp", "expand_dims", "expm1",
    "final", "flip", "floor", "frames", "full", "gather", "index", "log", "log1p", "matmul", "maximum",
    "mean", "minimum", "mirror_pad", "move_axis", "normal_axis", "not_equal", "pad", "patches", "pool",
    "power", "reduce", "require", "reshape", "rint", "scan", "search", "sigmoid", "sin", "slice_axis",
    "slopes", "softmax", "sqrt", "squeeze", "stack", "standardize", "stop_gradient", "take_along", "tanh",
    "transpose", "uniform", "where", "with_derivative_of", "with_slope", "without_derivative",
]  # fmt: skip
