"""The pass of `precision="float64"`."""

from __future__ import annotations

from dataclasses import replace

from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.formula import COMPARISONS
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor


def widened(graph: Graph) -> Graph:
    """The graph with float64 wherever it has float32: in its inputs and its state too."""
    inputs = [replace(x, dtype=_wide(x.dtype)) for x in graph.inputs]

    def rule(x: Tensor, original: Tensor) -> Tensor:
        if _stays_narrow(original):
            operands = [
                old if old.is_static else ops.cast(new, old.dtype)
                for new, old in zip(x.inputs, original.inputs, strict=True)
            ]
            return ops.cast(x.with_inputs(operands), _wide(x.dtype))
        match x.op:
            case p.Input(index):
                return inputs[index]
            case p.Constant(array, unrounded):
                return ops.constant(array if unrounded is None else unrounded, _wide(x.dtype))
            case p.Elementwise("cast"):
                return ops.cast(x.inputs[0], _wide(x.dtype))
        return replace(x, dtype=_wide(x.dtype))

    return replace(graph.rebuild(rule), inputs=tuple(inputs))


def _stays_narrow(x: Tensor) -> bool:
    """Whether it goes by the dtypes that it was made for.

    That includes a test against a number such as a `mask_value` of 0.1, which float32 data must still meet.
    """
    is_test = isinstance(x.op, p.SearchSorted) or (
        isinstance(x.op, p.Elementwise) and x.op.function in COMPARISONS
    )
    constants = (y.op.array for y in x.inputs if isinstance(y.op, p.Constant) and y.dtype == "float32")
    is_rounded = is_test and any((each.astype(str).astype("float64") != each).any() for each in constants)
    return isinstance(x.op, p.Weight | p.Precompute | p.UserKernel) or is_rounded


def _wide(dtype: str) -> str:
    return "float64" if dtype == "float32" else dtype
