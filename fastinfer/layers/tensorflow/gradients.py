"""The nodes that leave a value as it is, but change its derivative."""

from __future__ import annotations

from typing import Any

from fastinfer.formats.tensorflow.graph import OWN_GRADIENT, Node
from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.fourier import Complex
from fastinfer.layers.tensorflow.kernels import place_of


def with_its_gradient(node: Node, y: Any) -> Any:
    """A result of a node that calls no function."""
    if node.op not in ("StopGradient", "PreventGradient") and OWN_GRADIENT not in node.attributes:
        return y
    if isinstance(y, Complex):
        return Complex(with_its_gradient(node, y.real), with_its_gradient(node, y.imag))
    if not isinstance(y, Tensor) or _is_silu(node, y):
        return y
    if OWN_GRADIENT in node.attributes:
        return ops.without_derivative(y, f"a custom_gradient ({place_of(node)})")
    if node.op == "PreventGradient":
        return ops.without_derivative(y, f"PreventGradient ({place_of(node)})")
    return ops.stop_gradient(y)


def _is_silu(node: Node, y: Tensor) -> bool:
    """`tf.nn.silu` is x sigmoid(beta x). Its custom gradient is the true one, and only saves memory."""
    if node.op != "IdentityN" or y.op != p.Elementwise("multiply"):
        return False
    x, gate = y.inputs
    if gate.op != p.Elementwise("sigmoid"):
        return False
    [logit] = gate.inputs
    return logit is x or (logit.op == p.Elementwise("multiply") and logit.inputs[1] is x)
