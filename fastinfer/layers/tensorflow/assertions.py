"""What a graph asserts, as checks that keep the rows of a batch apart where they can."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import toposort
from fastinfer.graph.tensor import Tensor


class Assertion(NamedTuple):
    condition: Tensor  # booleans, which must all be true
    message: str


def asserted(x: Tensor, assertions: Sequence[Assertion]) -> Tensor:
    """`x`, but the call raises an `InputError` unless the assertions hold."""
    for condition, message in assertions:
        for term in terms_of(condition):
            x = ops.check(x, ~_for_each_element(term), message)
    return x


def terms_of(conjunction: Tensor) -> list[Tensor]:
    both = p.Elementwise("and")
    return [x for x in toposort([conjunction], lambda x: x.op == both) if x.op != both]


def _for_each_element(condition: Tensor) -> Tensor:
    """all(x), max(x) < bound and bound < min(x) without their reduction. Anything else is kept."""
    if isinstance(condition.op, p.Elementwise) and condition.op.function in ("less", "less_equal"):
        if condition.rank:
            return condition
        low, high = condition.inputs
        elements = _before("max", low)
        operands = (low, _before("min", high)) if elements is low else (elements, high)
        return ops.elementwise(condition.op.function, *operands)
    x = _unreshaped(condition)
    if x.op == p.Elementwise("cast") and x.inputs[0].dtype == "uint8":
        return ops.cast(_before("min", x.inputs[0]), "bool")
    return condition


def _before(kind: str, x: Tensor) -> Tensor:
    reduced = _unreshaped(x)
    return reduced.inputs[0] if isinstance(reduced.op, p.Reduce) and reduced.op.kind == kind else x


def _unreshaped(x: Tensor) -> Tensor:
    while isinstance(x.op, p.Reshape):
        x = x.inputs[0]
    return x
