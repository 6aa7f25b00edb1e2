"""A formula as a Python function, which finishes one element and stores it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import DTYPES

_FROM_MATH = "sqrt exp expm1 log log1p tanh erf sin cos tan asin acos atan sinh cosh"
# A GPU lacks NumPy's roundings, and Python's go through an integer. Floats from {whole} up have no fraction.
_ROUNDED = "math.copysign({type}(SIZE), {0}) if abs({0}) < {whole} else {0}"
EXPRESSIONS = {
    "cast": "{0}",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "floor_divide": "{0} // {1}",
    "remainder": "{0} % {1}",
    "fmod": "math.fmod({0}, {1})",  # only in a GPU's formulas: the CPU's Numba lacks it
    "power": "{0} ** {1}",
    "maximum": "{1} if {0} < {1} or {1} != {1} else {0}",
    "minimum": "{1} if {0} > {1} or {1} != {1} else {0}",
    "negative": "-{0}",
    "abs": "abs({0})",
    "floor": _ROUNDED.replace("SIZE", "math.floor({0})"),
    "ceil": _ROUNDED.replace("SIZE", "math.ceil({0})"),
    "rint": _ROUNDED.replace("SIZE", "abs({0}) + {whole} - {whole}"),
    "sigmoid": "{type}(1) / ({type}(1) + math.exp(-{0}))",
    "atan2": "math.atan2({0}, {1})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_right": "{0} >> {1}",
    "where": "{1} if {0} else {2}",
} | {name: f"math.{name}({{0}})" for name in _FROM_MATH.split()}
# Numba tells LLVM that signed integers never overflow. Narrower ones are widened first, so only int64 can.
_WRAPPING = {
    "add": "np.uint64({0}) + np.uint64({1})",
    "subtract": "np.uint64({0}) - np.uint64({1})",
    "multiply": "np.uint64({0}) * np.uint64({1})",
    "negative": "np.uint64(0) - np.uint64({0})",
    "abs": "np.uint64(0) - np.uint64({0}) if {0} < 0 else np.uint64({0})",
    "floor_divide": "np.int64(np.uint64(0) - np.uint64({0})) if {1} == -1 else {0} // {1}",
}
_TYPES = {dtype: "np.bool_" if dtype == "bool" else f"np.{dtype}" for dtype in DTYPES}


def epilogue_function(op: p.Fused, own: Mapping[str, Any] | None = None) -> Callable[..., None]:
    """`epilogue(index, core, arrays)`, where `arrays` ends with the formula's operands and the result.

    `own` has a device's own versions of some functions of one operand, by name.
    The source is put together from the tables above and from counters. Nothing of a model file is in it:
    even the constants come through the namespace.
    """
    terms = op.formula.terms
    operands = sum(term.function == "operand" for term in terms)
    namespace: dict[str, Any] = {"math": math, "np": np, "__name__": __name__}
    lines = ["def epilogue(index, core, arrays):"]
    for i, term in enumerate(terms):
        if term.function == "constant":
            namespace[f"c{i}"] = np.array(term.value, term.dtype)[()]
            expression = f"c{i}"
        elif term.function == "operand":
            is_core = op.core is not None and term.value == 0
            expression = "core" if is_core else f"arrays[{int(term.value) - operands - 1}][index]"
        elif own and term.function in own:
            namespace[f"f{i}"] = own[term.function]
            expression = f"f{i}(t{term.arguments[0]})"
        else:
            names = (f"t{argument}" for argument in term.arguments)
            whole = "np.float32(2**23)" if term.dtype == "float32" else "np.float64(2**52)"
            table = EXPRESSIONS | _WRAPPING if term.dtype == "int64" else EXPRESSIONS
            text = table[term.function]
            if term.function in ("floor_divide", "remainder") and "int" in term.dtype:
                text = f"{{type}}({text}) if {{1}} else {{type}}(0)"  # not every compiler tests the divisor
            expression = text.format(*names, type=_TYPES[term.dtype], whole=whole)
        lines.append(f"    t{i} = {_TYPES[term.dtype]}({expression})")
    lines.append(f"    arrays[-1][index] = t{len(terms) - 1}")
    exec("\n".join(lines), namespace)
    epilogue: Callable[..., None] = namespace["epilogue"]
    return epilogue
