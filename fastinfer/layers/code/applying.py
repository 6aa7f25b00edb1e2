"""Applies an entry of the table of operations on behalf of a layer that is code."""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import Any

from fastinfer.formats import Writer, map_structure
from fastinfer.layers.call import LayerCall, Masked
from fastinfer.layers.operations import table

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "mod",
    ast.Pow: "power",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.USub: "negative",
    ast.Invert: "invert",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
TENSORFLOW, KERAS_3 = Writer((2, 16, 0)), Writer((3, 16, 0))


def apply(call: LayerCall, rules: Writer, name: str, *operands: Any, **settings: Any) -> Any:
    """`rules` picks whose meaning holds where they differ: TensorFlow's, or that of `keras.ops`."""
    node = replace(call.layer, is_operation=rules.generation >= 3)
    found = table.find(name)
    assert found, name
    inner = LayerCall(call.walker, node, half=call.half, rules=rules)
    results = found.apply(inner, operands, settings)
    if name == "cast" and results.is_float:  # the way out of a half policy, and back into it
        call.half = inner.half if inner.half == call.policy else None
    return map_structure(lambda y: y.value if isinstance(y, Masked) else y, results)
