"""What a function in `custom_objects` computes with, beside Python's operators.

Each has the meaning of its namesake in NumPy or `keras.ops`. Numbers and NumPy arrays may stand for tensors,
as long as one operand is a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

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
clip, einsum, matmul, maximum, minimum = map(_plain, ("clip", "einsum", "matmul", "maximum", "minimum"))
where = _plain("where")
argmax, max, mean, min, sum = map(_reduction, ("argmax", "max", "mean", "min", "sum"))


def cast(x: Tensor, dtype: str) -> Tensor:
    return _one("cast", x, dtype=dtype)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return _one("softmax", x, axis=axis)


def cumsum(x: Tensor, axis: int) -> Tensor:
    return _one("cumsum", x, axis=axis)


def reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return _one("reshape", x, list(shape))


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
    return Tensor(x._call, x._tensor, None if mask is None else cast(mask, "bool")._tensor)


def kernel(function: Any, *operands: Tensor, shape: Sequence[Any], dtype: str = "float32") -> Tensor:
    """Run the `numba.njit` function `function(*rows, result)` for each row of the batch.

    Operands with the batch axis come without it, and the others whole. `shape` is that of a row's result.
    """
    call = _traced.call_of(operands)
    return Tensor(call, _traced.run_kernel(call, function, _traced.unwrapped(operands), shape, dtype))
