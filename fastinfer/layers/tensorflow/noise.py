"""Random operations. They stay random, with the same distribution but other numbers than TensorFlow's."""

from __future__ import annotations

import math
from typing import Any

from fastinfer.formats.tensorflow.graph import Node
from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.operations.sizes import as_sizes
from fastinfer.layers.tensorflow.kernels import kernel
from fastinfer.layers.tensorflow.scope import Scope
from fastinfer.layers.tensorflow.values import Changing, Refusal

_FIXED_SEED = "its seed is not new at each call, and TensorFlow's numbers for a seed are not reproduced"


@kernel("RandomUniform", "RandomStandardNormal")
def draw(scope: Scope, node: Node, shape: Tensor) -> Tensor:
    sizes = as_sizes(scope.call, shape)
    dtype = "float64" if node.attributes.get("dtype") == "float64" else "float32"

    def uniform() -> Tensor:
        return ops.cast(scope.call.uniform(sizes), dtype)

    if "Uniform" in node.op:
        return uniform()
    return ops.sqrt(-2 * ops.log(1 - uniform())) * ops.cos(2 * math.pi * uniform())  # Box and Muller's


@kernel(
    "StatelessRandomUniform", "StatelessRandomUniformV2", "StatelessRandomNormal", "StatelessRandomNormalV2"
)
def draw_seeded(scope: Scope, node: Node, shape: Tensor, seed: Any, *counter_and_algorithm: Any) -> Tensor:
    if not isinstance(seed, Changing):
        raise Refusal(_FIXED_SEED)
    if seed.has_seeded:
        raise Refusal("it shares its seed with another random operation")
    seed.has_seeded = True
    return draw(scope, node, shape)


@kernel("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg")
def key_and_counter(scope: Scope, node: Node, seed: Tensor) -> None:
    """A `Changing` seed passes through without coming here."""
    raise Refusal(_FIXED_SEED)


@kernel("StatelessRandomGetAlg")
def algorithm(scope: Scope, node: Node) -> Tensor:
    return ops.constant(1, "int32")  # Philox
