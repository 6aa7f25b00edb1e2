"""The rounding that quantization-aware training puts into a model."""

from __future__ import annotations

from fastinfer.formats.tensorflow.graph import Node
from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.tensorflow.kernels import kernel, place_of
from fastinfer.layers.tensorflow.scope import Scope


@kernel("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(scope: Scope, node: Node, x: Tensor, *bounds: Tensor) -> Tensor:
    """The range is first moved so that zero is one of its levels. An empty range gives zeros."""
    given = node.attributes
    low, high = bounds or (ops.constant(given.get(*each), x.dtype) for each in (("min", -6), ("max", 6)))
    bottom, top = int(given.get("narrow_range", False)), 2 ** min(given.get("num_bits", 8), 16) - 1
    step = (high - low) / (top - bottom)
    zero = ops.clip(_rounded(bottom - low / step), bottom, top)
    first, last = (bottom - zero) * step, (top - zero) * step
    y = _rounded((ops.clip(x, first, last) - first) * ((top - bottom) / (high - low))) * step + first
    y = ops.where(ops.equal(low, 0) & ops.equal(high, 0), 0, y)
    return ops.without_derivative(y, f"fake quantization ({place_of(node)})")


def _rounded(x: Tensor) -> Tensor:
    return ops.elementwise("floor", x + 0.5)
