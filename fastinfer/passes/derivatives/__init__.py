"""From a graph to one that also gives its derivatives, in the same primitives.

A tangent is a small change of a tensor, and is pushed forward from the operands to the result. A cotangent is
the derivative of one number by a tensor, and is pulled back. Each has the shape of its tensor.

`rules.py` does both for one primitive, `sweeps.py` for a graph, and `mapping.py` for many directions at once.
"""

from fastinfer.passes.derivatives.graphs import watching, with_gradients, with_jacobians, without_annotations

__all__ = ["watching", "with_gradients", "with_jacobians", "without_annotations"]
