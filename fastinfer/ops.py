"""What a function in `custom_objects` computes with, beside Python's operators.

It has every function of the table of operations, with the meaning of its namesake in `keras.ops`. Numbers,
open sizes and NumPy arrays may stand for tensors.
"""

from __future__ import annotations

import inspect as _inspect
import keyword as _keyword
import sys as _sys
from collections.abc import Callable, Sequence
from functools import cache as _cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastinfer.layers.code import traced as _traced
from fastinfer.layers.code.functions import CALLEES as _CALLEES
from fastinfer.layers.code.functions import REQUIRED as _REQUIRED
from fastinfer.layers.code.traced import Traced as Tensor
from fastinfer.layers.operations import table as _table

_NAMES = {name for name in _table.NAMES if name.isidentifier() and not _keyword.iskeyword(name)}
_GROUPS = ("image", "linalg", "nn", "numpy")  # as in `keras.ops.image.resize`. Here they are all one
_KERAS_PARAMETERS = {callee.operation: callee.parameters for callee in _CALLEES["ops"].values()}

__all__ = sorted({*_NAMES, "Tensor", "kernel", "with_mask"})


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name in _GROUPS:
        return _sys.modules[__name__]
    if name not in _NAMES:
        reason = _table.why_not(name)
        raise AttributeError(f"fastinfer.ops has no {name!r}" + (f": {reason}" if reason else ""))
    return _function(name)


@_cache
def _function(name: str) -> Callable[..., Any]:
    """It takes the parameters of Keras's function where those are listed, and otherwise the table's."""
    parameters = _KERAS_PARAMETERS.get(name, {})
    signature = _inspect.Signature([_parameter(*each) for each in parameters.items()])

    def function(*operands: Any, **settings: Any) -> Any:
        if parameters and not any(key.startswith("*") for key in parameters):
            bound = signature.bind(*operands, **{key: x for key, x in settings.items() if key in parameters})
            bound.apply_defaults()
            settings |= bound.arguments
            operands = tuple(settings.pop(key) for key, x in parameters.items() if x is _REQUIRED)
        if settings.get("dtype") is not None:
            settings["dtype"] = _dtype_name(settings["dtype"])
        return _traced.run(name, *operands, **_traced.unwrapped(settings))

    function.__name__ = function.__qualname__ = name
    return function


def _parameter(name: str, default: Any) -> _inspect.Parameter:
    kind = _inspect.Parameter
    return kind(
        name.lstrip("*"), kind.POSITIONAL_OR_KEYWORD, default=kind.empty if default is _REQUIRED else default
    )


def _dtype_name(dtype: DTypeLike) -> str:
    return dtype if isinstance(dtype, str) else np.dtype(dtype).name


# These take more than the table's do.


def cast(x: Any, dtype: DTypeLike) -> Any:
    return _traced.run("cast", x, dtype=_dtype_name(dtype))


def clip(x: Tensor, x_min: Any = None, x_max: Any = None) -> Any:
    if isinstance(x, Tensor) and x.dtype.startswith("float"):
        return _traced.run("clip", x, x_min, x_max)
    # These promote, so that a bound of 0.5 is not cut to an integer.
    x = x if x_max is None else _traced.run("minimum", x, x_max)
    return x if x_min is None else _traced.run("maximum", x, x_min)


def reshape(x: Tensor, shape: int | Sequence[Any]) -> Any:
    return _traced.run("reshape", x, [shape] if isinstance(shape, int) else list(shape))


def with_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` as a result that hands a Keras mask on to the next layers."""
    return Tensor(x._tensor, None if mask is None else cast(mask, "bool")._tensor)


def kernel(function: Any, *operands: Tensor, shape: Sequence[Any], dtype: DTypeLike = "float32") -> Tensor:
    """Run the `numba.njit` function `function(*rows, result)` for each row of the batch.

    Operands with the batch axis come without it, and the others whole. `shape` is that of a row's result.
    """
    call, tensors = _traced.current_call(), _traced.unwrapped(operands)
    return Tensor(_traced.run_kernel(call, function, tensors, shape, _dtype_name(dtype)))
