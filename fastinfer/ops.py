"""What a function in `custom_objects` computes with, beside Python's operators.

Each has the meaning of its namesake in NumPy or `keras.ops`. Numbers, open sizes and NumPy arrays may
stand for tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastinfer.layers.code import traced as _traced
from fastinfer.layers.code.traced import Traced as Tensor
from fastinfer.layers.code.traced import run as _run

__all__ = [
    "Tensor", "abs", "argmax", "cast", "clip", "concatenate", "cos", "cumsum", "einsum", "erf", "exp",
    "expand_dims", "floor", "kernel", "log", "log1p", "matmul", "max", "maximum", "mean", "min", "minimum",
    "pad", "relu", "reshape", "sigmoid", "sin", "softmax", "softplus", "sqrt", "squeeze", "stack", "sum",
    "take", "tanh", "transpose", "where", "with_mask",
]  # fmt: skip

_Axes = int | Sequence[int] | None


def _plain(name: str) -> Callable[..., Tensor]:
    def function(*operands: Any) -> Tensor:
        return _one(name, *operands)

    function.__name__ = function.__qualname__ = name
    return function


def _reduction(name: str) -> Callable[..., Tensor]:
    def function(x: Tensor, axis: _Axes = None, keepdims: bool = False) -> Tensor:
        return _one(name, x, axis=axis, keepdims=keepdims)

    function.__name__ = function.__qualname__ = name
    return function


def _one(name: str, *operands: Any, **settings: Any) -> Tensor:
    result: Tensor = _run(name, *operands, **settings)
    return result


abs, cos, erf, exp, floor, log, log1p = map(_plain, ("abs", "cos", "erf", "exp", "floor", "log", "log1p"))
relu, sigmoid, sin, softplus, sqrt, tanh = map(_plain, ("relu", "sigmoid", "sin", "softplus", "sqrt", "tanh"))
einsum, matmul, maximum, minimum, where = map(_plain, ("einsum", "matmul", "maximum", "minimum", "where"))
argmax, max, mean, min, sum = map(_reduction, ("argmax", "max", "mean", "min", "sum"))


def _dtype_name(dtype: DTypeLike) -> str:
    return dtype if isinstance(dtype, str) else np.dtype(dtype).name


def cast(x: Any, dtype: DTypeLike) -> Tensor:
    return _one("cast", x, dtype=_dtype_name(dtype))


def clip(x: Tensor, x_min: Any = None, x_max: Any = None) -> Tensor:
    if isinstance(x, Tensor) and x.dtype.startswith("float"):
        return _one("clip", x, x_min, x_max)
    # These promote, so that a bound of 0.5 is not cut to an integer.
    x = x if x_max is None else minimum(x, x_max)
    return x if x_min is None else maximum(x, x_min)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return _one("softmax", x, axis=axis)


def cumsum(x: Tensor, axis: int) -> Tensor:
    return _one("cumsum", x, axis=axis)


def reshape(x: Tensor, shape: int | Sequence[Any]) -> Tensor:
    return _one("reshape", x, [shape] if isinstance(shape, int) else list(shape))


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return _one("transpose", x, axes=axes)


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return _one("expand_dims", x, axis)


def squeeze(x: Tensor, axis: int) -> Tensor:
    return _one("squeeze", x, axis=axis)


def concatenate(xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _one("concatenate", list(xs), axis=axis)


def stack(xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _one("stack", list(xs), axis=axis)


def pad(x: Tensor, pad_width: Sequence[tuple[int, int]]) -> Tensor:
    """With zeros."""
    return _one("pad", x, pad_width)


def take(x: Tensor, indices: Any, axis: int) -> Tensor:
    return _one("take", x, indices, axis=axis)


def with_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` as a result that hands a Keras mask on to the next layers."""
    return Tensor(x._tensor, None if mask is None else cast(mask, "bool")._tensor)


def kernel(function: Any, *operands: Tensor, shape: Sequence[Any], dtype: DTypeLike = "float32") -> Tensor:
    """Run the `numba.njit` function `function(*rows, result)` for each row of the batch.

    Operands with the batch axis come without it, and the others whole. `shape` is that of a row's result.
    """
    call, tensors = _traced.current_call(), _traced.unwrapped(operands)
    return Tensor(_traced.run_kernel(call, function, tensors, shape, _dtype_name(dtype)))
