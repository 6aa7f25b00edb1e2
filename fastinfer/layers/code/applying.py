"""Applies an entry of the table of operations on behalf of a layer that is code."""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import Any

import numpy as np

from fastinfer.formats import Writer
from fastinfer.formats.writer import TENSORFLOW
from fastinfer.graph.dims import Symbolic
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations import table
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.util.nest import flatten, map_structure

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
    ast.BitXor: "xor",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.USub: "negative",
    ast.Invert: "invert",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_OPEN_SIZE = object()


class Untranslatable(Exception):
    """Says why a function is refused, in words that follow its text."""


def tensorflow_rules(call: LayerCall) -> Writer:
    return call.writer if not call.writer.has_keras_ops else TENSORFLOW


def apply(call: LayerCall, rules: Writer, name: str, *operands: Any, **settings: Any) -> Any:
    """`rules` picks whose meaning holds where they differ: TensorFlow's, or that of `keras.ops`."""
    node = replace(call.layer, is_operation=rules.has_keras_ops)
    found = table.find(name)
    if found is None:
        raise Untranslatable(f"the operation {name} is not implemented")
    inner = LayerCall(call.walker, node, half=call.half, rules=rules)
    results = found.apply(inner, operands, settings)
    if name == "cast" and getattr(
        results, "is_float", False
    ):  # the way out of a half policy, and back into it
        call.half = inner.half if inner.half == call.policy else None
    return map_structure(lambda y: y.value if isinstance(y, Masked) else y, results)


def known_shape(x: Tensor) -> tuple[object, ...]:
    """An open size is None or a number, by how Keras is called. So this one fails if it is used."""
    return tuple(_OPEN_SIZE if isinstance(size, Symbolic) else size for size in x.shape)


def require_known(values: Any) -> None:
    if any(x is _OPEN_SIZE for x in flatten(values)):
        raise Untranslatable(
            "it uses a size that is open, such as that of the batch or the length of a stream"
        )


def require_one_kind(operands: Any) -> None:
    leaves = flatten(operands)
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    has_float = any(
        isinstance(x, float) or (isinstance(x, np.ndarray) and x.dtype.kind == "f") for x in leaves
    )
    if tensors and has_float and not any(x.is_float for x in tensors):
        raise Untranslatable(
            "what a float beside a tensor of integers gives depends on the backend: cast it first"
        )
