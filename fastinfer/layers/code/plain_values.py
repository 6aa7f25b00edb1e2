"""What a Lambda layer may compute without tensors: numbers, lists and small arrays, within bounds."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastinfer.graph.tensor import DTYPES
from fastinfer.layers.code.applying import Untranslatable, require_known

ON_NUMBERS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}
_LARGEST_INTEGER, _LARGEST_EXPONENT, _MOST_ITEMS = 1 << 63, 64, 1000


def bounded(value: Any) -> Any:
    """`value`, unless it is a list that could grow without end, or no real number."""
    pending, count = [value], 0
    while pending:
        item, count = pending.pop(), count + 1
        if count > _MOST_ITEMS or (isinstance(item, range) and len(item) > _MOST_ITEMS):
            raise Untranslatable("a list is too long")
        if isinstance(item, complex) or (isinstance(item, int) and abs(item) >= _LARGEST_INTEGER):
            raise Untranslatable("a number is out of range")
        if isinstance(item, list | tuple | dict):
            pending += item.values() if isinstance(item, dict) else item
    return (
        list(value) if isinstance(value, range) else value.item() if isinstance(value, np.generic) else value
    )


def operate(kind: type, *operands: Any) -> Any:
    match operands:
        case [tuple() | list() as first, tuple() | list() as second] if kind is ast.Add:
            return bounded(type(first)([*first, *second]))
        case [tuple() | list() as items, int(count)] | [int(count), tuple() | list() as items] if (
            kind is ast.Mult and len(items) * count <= _MOST_ITEMS
        ):
            return bounded(items * count)
    require_known(operands)
    if (
        kind not in ON_NUMBERS
        or not all(isinstance(x, int | float | np.ndarray) for x in operands)
        or (kind is ast.Pow and isinstance(operands[1], int) and abs(operands[1]) > _LARGEST_EXPONENT)
        or np.broadcast(*operands).size > max(_MOST_ITEMS, *map(np.size, operands))
    ):
        raise Untranslatable(f"the operator {kind.__name__} is not implemented for these operands")
    return bounded(ON_NUMBERS[kind](*operands))


def _numbers(value: Any) -> Any:
    """`value`, if it holds only numbers."""
    require_known(value)
    if isinstance(value, list | tuple):
        return type(value)(map(_numbers, value))
    if not isinstance(value, int | float | np.ndarray):
        raise Untranslatable("Python's and NumPy's functions are implemented for numbers, not for tensors")
    return value


def _of_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: function(*_numbers(arguments))


def _of_a_list(function: Callable[[Sequence[Any]], Any]) -> Callable[..., Any]:
    def checked(items: Any) -> Any:
        if not isinstance(items, list | tuple):
            raise Untranslatable("only a list can be counted or gone through")
        return function(items)

    return checked


def _array(value: Any, dtype: str | None = None) -> Any:
    if dtype not in (None, *DTYPES):
        raise Untranslatable(f"the dtype {dtype!r} is not implemented")
    return np.array(_numbers(value), dtype)


def _of_one(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda value: function(_numbers(value))  # a second argument would be NumPy's `out`


_REAL_FUNCTIONS = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh", "floor", "ceil")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"builtins.{each.__name__}": _of_numbers(each) for each in (min, max, range)},
    **{f"builtins.{each.__name__}": _of_one(each) for each in (abs, int, round)},
    "builtins.float": lambda x: float(x if isinstance(x, str) else _numbers(x)),
    "builtins.len": _of_a_list(len),
    "builtins.list": _of_a_list(list),
    "builtins.tuple": _of_a_list(tuple),
    "builtins.reversed": _of_a_list(lambda items: items[::-1]),
    "builtins.slice": slice,
    **{f"math.{name}": _of_one(getattr(math, name)) for name in _REAL_FUNCTIONS},
    **{f"numpy.{name}": _of_one(getattr(np, name)) for name in (*_REAL_FUNCTIONS, "abs", "square", "prod")},
    **{f"numpy.{name}": _of_one(getattr(np, name)) for name in ("float32", "float64", "int32", "int64")},
    "numpy.array": _array,
    "numpy.asarray": _array,
}
