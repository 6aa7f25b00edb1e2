"""Scalar functions, and the formulas that fusion builds from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fastinfer.util.record import Record

T = TypeVar("T")

# The meaning of each function. Operands share one dtype, but for the condition of "where".
# "cast" is the only function not listed: its result's dtype says what it does.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "floor_divide": np.floor_divide,  # of integers, and 0 for a divisor of 0
    "remainder": np.remainder,  # has the divisor's sign
    "power": np.power,
    "maximum": np.maximum,  # NaN wins, here and in "minimum"
    "minimum": np.minimum,
    "negative": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.asin,
    "acos": np.acos,
    "atan": np.atan,
    "atan2": np.atan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "and": np.bitwise_and,  # of booleans or integers, as are "or" and "xor"
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_right": np.right_shift,
    "where": np.where,
}
COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})


class Term(Record):
    """One line of a formula: a function of earlier lines, a "constant", or the "operand" number `value`."""

    function: str
    dtype: str
    arguments: tuple[int, ...] = ()
    value: float = 0


class Formula(Record):
    """Straight-line scalar code, whose result is its last term."""

    terms: tuple[Term, ...]

    @staticmethod
    def identity(dtype: str) -> Formula:
        return Formula((Term("operand", dtype),))

    @property
    def is_identity(self) -> bool:
        return len(self.terms) == 1 and self.terms[0].function == "operand"

    def evaluate(self, operands: Sequence[T], compute: Callable[[Term, list[T]], T]) -> T:
        """Computes the terms in any number type. `compute` gives the value of constants and functions."""
        values: list[T] = []
        for term in self.terms:
            if term.function == "operand":
                values.append(operands[int(term.value)])
            else:
                values.append(compute(term, [values[argument] for argument in term.arguments]))
        return values[-1]

    def __str__(self) -> str:
        return "+".join(term.function for term in self.terms if term.arguments)


def numpy_value(term: Term, arguments: Sequence[Any]) -> Any:
    if term.function == "constant":
        return np.array(term.value, term.dtype)
    result = arguments[0] if term.function == "cast" else FUNCTIONS[term.function](*arguments)
    return np.asarray(result).astype(term.dtype, copy=False)
